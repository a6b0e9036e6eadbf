"""Runs a plan in commsat's own CUDA runtime, on PyTorch's tensors where they lie."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from commsat import _store
from commsat._native import Error, Program, RankPlan

_ALIGNMENT = 256
# In seconds. A socket counts the milliseconds of a wait in 32 bits.
_LONGEST_TIMEOUT = 2_000_000
_DTYPES = {
    "bool": torch.bool,
    "f8e4m3fn": torch.float8_e4m3fn,
    "f8e5m2": torch.float8_e5m2,
    "bf16": torch.bfloat16,
    **{f"f{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"i{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"u{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}

# How many plans each list of ranks has loaded, which gives each plan keys of its own.
_LOADED: Counter[tuple[int, ...]] = Counter()

# After an error the runtime may still launch kernels on a call's tensors, so they are never freed.
_ABANDONED: list[Tensor] = []

Types = Mapping[str, tuple[torch.dtype, list[int]]]


class Peers:
    """Passes the runtime's messages between the ranks, through the job's store."""

    _MESSAGE, _FAILURE = b"+", b"!"

    def __init__(self, ranks: Sequence[int], timeout: float) -> None:
        _LOADED[tuple(ranks)] += 1
        self.prefix = _store.key("cuda", hash(tuple(ranks)), _LOADED[tuple(ranks)])
        self.store = _store.store()
        self.ranks, self.timeout, self.round = ranks, timeout, 0

    def share(self, message: bytes) -> list[bytes]:
        """All ranks' messages, once each has given one."""
        keys = [self._key(self.round, rank) for rank in self.ranks]
        self._post(self._MESSAGE + message)
        try:
            self.store.wait(keys, timedelta(seconds=self.timeout))
        except RuntimeError:
            pairs = zip(self.ranks, keys, strict=True)
            if absent := [rank for rank, key in pairs if not self.store.check([key])]:
                raise Error(f"rank {absent[0]} did not arrive in {self.timeout:g} s") from None
        posted: list[bytes] = self.store.multi_get(keys)
        for rank, theirs in zip(self.ranks, posted, strict=True):
            if theirs.startswith(self._FAILURE):
                raise Error(f"rank {rank}: {theirs[1:].decode()}")
        # All have read the round before this one by now. Not every store can delete.
        with contextlib.suppress(RuntimeError):
            self.store.delete_key(self._key(self.round - 2, dist.get_rank()))
        return [theirs[1:] for theirs in posted]

    @contextlib.contextmanager
    def told_of_errors(self) -> Iterator[None]:
        """An error takes the place of this rank's next message."""
        try:
            yield
        except Error as error:
            self._post(self._FAILURE + str(error).encode())
            raise

    def _post(self, value: bytes) -> None:
        self.store.set(self._key(self.round, dist.get_rank()), value)
        self.round += 1

    def _key(self, round: int, rank: int) -> str:
        return f"{self.prefix}/{round}/{rank}"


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
        self._inputs, self._outputs = (
            {name: (_DTYPES[dtype], shape) for name, dtype, shape in tensors}
            for tensors in plan.tensors()
        )
        self._updated = plan.updated()
        self._stored = _stored(plan, self._inputs, self._device)

    @torch.no_grad()
    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        given = self._bind(args, kwargs)
        inputs = [_as_the_runtime_needs(given[name]) for name in self._inputs]
        outputs = {
            name: torch.empty(shape, dtype=dtype, device=self._device)
            for name, (dtype, shape) in self._outputs.items()
        }
        stream = torch.cuda.ExternalStream(self._loaded.stream(), self._device)
        stream.wait_stream(torch.cuda.current_stream(self._device))
        self._run([*inputs, *outputs.values()])
        for name in self._updated:
            given[name].copy_(outputs.pop(name))
        return tuple(outputs.values())

    def _run(self, tensors: list[Tensor]) -> None:
        try:
            with self._peers.told_of_errors():
                self._loaded.run([x.data_ptr() for x in tensors])
        except Error:
            _ABANDONED.extend(tensors)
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
    if x.is_contiguous() and x.data_ptr() % _ALIGNMENT == 0 and not x.is_neg():
        return x
    return x.clone(memory_format=torch.contiguous_format)
