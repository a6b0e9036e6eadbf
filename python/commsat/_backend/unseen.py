"""Tells a job whose collectives run in hooks, outside the compiled code, how to bring them in."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.fsdp import FSDPModule
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from .offer import log


def warn_if_hooks_communicate(inputs: Sequence[Any]) -> None:
    """For a graph with these inputs and no collectives. It gives each piece of advice once."""
    if DistributedDataParallel._get_active_ddp_module():
        _warn(
            "DistributedDataParallel reduces the gradients in hooks",
            "Replace it with commsat.fully_shard on a mesh of shape (ranks, 1).",
        )
    elif (module := _gatherer(inputs)) is None:
        return
    elif "_commsat_unit" in vars(module):
        _warn(
            "a module that commsat.fully_shard has sharded is not compiled whole, so FSDP2 runs it",
            "Compile the sharded module or its caller, and remove the graph breaks in its "
            "forward. TORCH_LOGS=graph_breaks lists them.",
        )
    else:
        _warn(
            "FSDP2 gathers the weights and reduces the gradients in hooks",
            "Call commsat.fully_shard in place of torch.distributed.fsdp.fully_shard. "
            "It takes the same arguments.",
        )


def _gatherer(inputs: Sequence[Any]) -> Module | None:
    """The innermost module whose hooks have gathered one of the inputs."""
    given = set(map(id, inputs))
    for module in list(_module_state_mapping):
        if isinstance(module, FSDPModule):
            is_running = module._get_fsdp_state()._training_state.name == "FORWARD"
            if is_running and not given.isdisjoint(map(id, module.parameters())):
                return module
    return None


@functools.cache
def _warn(cause: str, remedy: str) -> None:
    log.warning("commsat sees no collectives in the compiled code: %s. %s", cause, remedy)
