"""Runs a plan in commsat's own CUDA runtime, on PyTorch's tensors where they lie."""

from __future__ import annotations

import contextlib
import logging
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from commsat._native import Error, Program, RankPlan
from commsat._peers import Peers
from commsat._plan import helper

_ALIGNMENT = 256
# In seconds. A socket counts the milliseconds of a wait in 32 bits.
_LONGEST_TIMEOUT = 2_000_000
DTYPES = {
    "bool": torch.bool,
    "f8e4m3fn": torch.float8_e4m3fn,
    "f8e5m2": torch.float8_e5m2,
    "bf16": torch.bfloat16,
    **{f"f{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"c{bits}": getattr(torch, f"complex{bits}") for bits in (64, 128)},
    **{f"i{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"u{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}

# After an error the runtime may still launch kernels on a call's tensors, so they are never freed.
_ABANDONED: list[Tensor] = []

Types = Mapping[str, tuple[torch.dtype, list[int]]]


class CudaStep:
    """Takes and returns what the step of emitted Python does."""

    def __init__(
        self,
        program: Program,
        device: torch.device | str | None,
        ranks: Sequence[int] | None,
        timeout: float,
    ) -> None:
        ranks = range(dist.get_world_size()) if ranks is None else ranks
        timeout = min(timeout, _LONGEST_TIMEOUT)
        self._peers = Peers(ranks, timeout)
        with self._peers.told_of_errors():
            plan = RankPlan(program, ranks.index(dist.get_rank()), len(ranks))
            self._device = _gpu(device)
            self._loaded = plan.load(self._device.index, timeout, self._peers.share)
        # Unloading can wait for other ranks, so it must not happen while this thread holds the GIL.
        self._unload = weakref.finalize(self, self._loaded.unload)
        with self._unloaded_on_error():
            for note in self._loaded.ready():
                logging.getLogger("commsat").warning(note)
        self._inputs, self._outputs = (
            {name: (DTYPES[dtype], shape) for name, dtype, shape in tensors}
            for tensors in plan.tensors()
        )
        self._updated, self._check_overlap = plan.updated(), helper("_check_overlap")
        self._stored = _stored(plan, self._inputs, self._device)

    @torch.no_grad()
    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        given = self._bind(args, kwargs)
        if self._updated:
            self._check_overlap(given, self._updated)
        inputs = [_as_the_runtime_needs(given[name]) for name in self._inputs]
        outputs = {
            name: torch.empty(shape, dtype=dtype, device=self._device)
            for name, (dtype, shape) in self._outputs.items()
        }
        if not self._unload.alive:
            raise Error("the plan has failed before, and must be loaded again")
        # PyTorch's collectives run on streams of their own, and NCCL can deadlock if the kernels of
        # two communicators are under way at once.
        torch.cuda.synchronize(self._device)
        self._run([*inputs, *outputs.values()])
        for name in self._updated:
            given[name].copy_(outputs.pop(name))
        return tuple(outputs.values())

    def _run(self, tensors: list[Tensor]) -> None:
        try:
            with self._unloaded_on_error():
                self._loaded.run([x.data_ptr() for x in tensors])
        except Error:
            _ABANDONED.extend(tensors)
            raise

    @contextlib.contextmanager
    def _unloaded_on_error(self) -> Iterator[None]:
        """The other ranks hear of the error first, since unloading can wait for them."""
        try:
            with self._peers.told_of_errors():
                yield
        except Error:
            self._unload()
            raise

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Tensor]:
        positions = [name for name in self._inputs if name not in self._stored]
        given = {**self._stored, **dict(zip(positions, args, strict=False)), **kwargs}
        repeated = kwargs.keys() & positions[: len(args)]
        if len(args) > len(positions) or repeated or given.keys() != self._inputs.keys():
            got = f"{len(args)} by position and {list(kwargs)} by name"
            raise TypeError(f"the plan takes {positions}, but got {got}")
        given |= {name: x.wait() for name, x in given.items() if type(x) is AsyncCollectiveTensor}
        for name, x in given.items():
            if type(x) not in (Tensor, torch.nn.Parameter):
                raise TypeError(f"input `{name}` must be a plain tensor, not {type(x).__name__}")
            wanted, own = (*self._inputs[name], self._device), (x.dtype, list(x.shape), x.device)
            if own != wanted:
                raise ValueError(
                    "input `{}` must be {} {} on {}, not {} {} on {}".format(name, *wanted, *own)
                )
        return given


def _gpu(given: torch.device | str | None) -> torch.device:
    device = torch.device(given or "cuda")
    if device.type != "cuda" or not torch.cuda.is_available():
        raise Error(f"the CUDA runtime needs a GPU, but PyTorch has none as `{device}`")
    return torch.empty(0, device=device).device


def _stored(plan: RankPlan, inputs: Types, device: torch.device) -> dict[str, Tensor]:
    tensors = {}
    for name, (dtype, shape) in inputs.items():
        if (data := plan.stored(name)) is not None:
            flat = torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0)
            tensors[name] = flat.reshape(shape).to(device, dtype)
    return tensors


def _as_the_runtime_needs(x: Tensor) -> Tensor:
    """Complete, row-major and aligned, as any tensor is that an operator has just made."""
    torch.ops._c10d_functional.wait_tensor(x)
    if x.is_contiguous() and x.data_ptr() % _ALIGNMENT == 0 and not (x.is_neg() or x.is_conj()):
        return x
    return x.clone(memory_format=torch.contiguous_format)
