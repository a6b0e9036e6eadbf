"""`commsat.fully_shard`: FSDP2, with its collectives in the compiled graph.

FSDP2 itself shards the parameters, so placements and checkpoints are its own, and it runs a module
that is called eagerly. Where Dynamo traces the call, functional collectives replace its hooks.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.nn import Module

Sharded = TypeVar("Sharded", bound="Module | Sequence[Module]")

IS_COMPARED = ContextVar("IS_COMPARED", default=False)
"""Whether the backend that is compiling makes sure that the ranks' collectives match."""


def fully_shard(module: Sharded, *, mesh: DeviceMesh | None = None, **options: Any) -> Sharded:
    """Stands in for `torch.distributed.fsdp.fully_shard`, and takes the same arguments.

    Parameters, gradients and `state_dict` are the same, but under `torch.compile` the gathers and
    the reductions are in the graph, where commsat can plan them. Returns `module`.
    """
    from .shard import shard

    shard(module, mesh=mesh, **options)
    return module
