"""`commsat::collective`, which runs a small graph that starts with a peer kernel.

Like an NCCL communicator, the kernel is set up by the group's first call. If any rank cannot map
the others' memory, all run the graph with PyTorch's collectives instead.
"""

from __future__ import annotations

import functools
import json
import logging
import os
import socket
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from commsat._cuda import DTYPES
from commsat._native import Error, Operators, Program, RankPlan
from commsat._peers import Peers
from commsat._plan import Step, builder
from commsat._store import digest

from ._device import LIBRARY, aligned, launch, operators

_MOST_RANKS = 8

LIBRARY.define("collective(Tensor[] operands, str graph, str group_name) -> Tensor[]")


def _parsed(graph: str) -> Program:
    """The operator's argument has a semicolon for each line break."""
    return Program.parse(graph.replace(";", "\n"))


@functools.cache
def _types(graph: str) -> list[list[tuple[torch.dtype, list[int]]]]:
    """Of the inputs, and of the outputs."""
    program = _parsed(graph)
    sides = RankPlan(program, 0, program.world_size()).tensors()
    return [[(DTYPES[dtype], shape) for _, dtype, shape in side] for side in sides]


def _results(operands: Sequence[Tensor], graph: str, *_: object) -> list[Tensor]:
    inputs, outputs = _types(graph)
    if [(x.dtype, list(x.shape)) for x in operands] != inputs:
        raise Error(f"this commsat::collective takes {inputs}")
    return [operands[0].new_empty(shape, dtype=dtype) for dtype, shape in outputs]


def _collective(operands: Sequence[Tensor], graph: str, group_name: str) -> list[Tensor]:
    group = dist.distributed_c10d._resolve_process_group(group_name)
    return list(_load(graph, group, operands[0].device)(*operands))


class _Kernel:
    def __init__(self, loaded: Operators, number: int, graph: str, memory: Any) -> None:
        self._loaded, self._number, self._graph = loaded, number, graph
        self._memory, self._arenas = memory, memory[1].buffer_ptrs
        self._stream: Any = None

    def __call__(self, *operands: Tensor) -> list[Tensor]:
        results = _results(operands, self._graph)
        self._follow_earlier_calls(results[0].device)
        tensors = [*(aligned(x.contiguous()) for x in operands), *results]
        addresses = [x.data_ptr() for x in tensors]
        launch(self._loaded, self._number, results[0].get_device(), self._arenas, addresses)
        return results

    def _follow_earlier_calls(self, device: torch.device) -> None:
        """All calls share the mapped memory, so those on different streams must not overlap."""
        earlier, self._stream = self._stream, torch.cuda.current_stream(device)
        if earlier not in (None, self._stream):
            is_captured = torch.cuda.is_current_stream_capturing()
            with torch.cuda.stream(earlier):
                is_alike = torch.cuda.is_current_stream_capturing() == is_captured
            if is_alike:
                self._stream.wait_stream(earlier)


@functools.cache
def _load(graph: str, group: ProcessGroup, device: torch.device) -> Step | _Kernel:
    program, ranks = _parsed(graph), dist.get_process_group_ranks(group)
    try:
        if kernel := _kernel(program, graph, group, device):
            return kernel
        why = "its ranks cannot all map each other's memory"
    except _Unusable as error:
        why = str(error)
    if group.rank() == 0:
        logging.getLogger("commsat").warning("the ranks %s use no peer kernel: %s", ranks, why)
    build = builder(program.python(None), "<commsat collective>")
    step = build(device, ranks=ranks, groups=[group], kernels=False)
    return lambda *operands: tuple(x.contiguous() for x in step(*operands))


class _Unusable(Exception):
    """All ranks of a group have learned that one of them cannot run a kernel."""


def _kernel(
    program: Program, graph: str, group: ProcessGroup, device: torch.device
) -> _Kernel | None:
    import torch.distributed._symmetric_memory as symmetric

    if dist.get_backend(group) == "fake" or group.size() > _MOST_RANKS or device.type != "cuda":
        return None
    ranks, timeout = dist.get_process_group_ranks(group), _timeout(group, device)
    peers = Peers(ranks, timeout.total_seconds(), f"kernel {digest([graph, group.group_name])}")

    def together(step: Any) -> Any:
        """No rank goes on to a step in which it would wait for one that has failed."""
        try:
            outcome, failure = step(), ""
        except (Error, RuntimeError) as error:
            outcome, failure = None, f"rank {dist.get_rank()}: {error}"
        if failures := [x.decode() for x in peers.share(failure.encode()) if x]:
            raise _Unusable(failures[0])
        return outcome

    gpu = torch.cuda.get_device_properties(device)
    own = [socket.gethostname(), str(gpu.uuid), gpu.multi_processor_count]
    places = [json.loads(place) for place in peers.share(json.dumps(own).encode())]
    uuids = [uuid for _, uuid, _ in places]
    processors = min(count // uuids.count(uuid) for _, uuid, count in places)

    def load() -> tuple[Operators, int, Tensor]:
        loaded = operators(device.index)
        if loaded is None or any(host != own[0] for host, *_ in places):
            raise Error("it lacks commsat's kernels, or its peers are on other machines")
        is_shared = len(set(uuids)) < len(uuids)
        if is_shared and os.environ.get("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES") != "1":
            raise Error("it shares a GPU without TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES=1")
        if not all(loaded.can_signal(bytes.fromhex(uuid.replace("-", ""))) for uuid in uuids):
            raise Error("it has no NVLink to some peer's GPU, or cannot see that GPU")
        plan = RankPlan(program, group.rank(), group.size())
        number, size = loaded.collective(plan, ranks, processors, timeout)
        arena = symmetric.empty(size, dtype=torch.uint8, device=device).zero_()
        torch.cuda.current_stream().synchronize()
        return loaded, number, arena

    with torch.cuda.device(device):
        loaded, number, arena = together(load)
        mapping = together(lambda: symmetric.rendezvous(arena, group))
    return _Kernel(loaded, number, graph, (arena, mapping))


def _timeout(group: ProcessGroup, device: torch.device) -> timedelta:
    timeout: timedelta = group._get_backend(device).options._timeout
    return timeout


LIBRARY.impl("collective", _collective, "CompositeExplicitAutograd")
torch.library.register_fake("commsat::collective", _results, lib=LIBRARY)
