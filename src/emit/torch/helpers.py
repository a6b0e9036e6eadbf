"""What emitted plans call. A plan gets a copy of each definition that it needs."""

from __future__ import annotations

import importlib.util
import json
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

_c10d = torch.ops._c10d_functional


def _rank(world_size: int, ranks: Sequence[int] | None) -> int:
    """This process's rank in the plan."""
    ranks = range(dist.get_world_size()) if ranks is None else ranks
    if len(ranks) != world_size:
        raise ValueError(f"the plan is for {world_size} ranks, but the job has {len(ranks)}")
    return ranks.index(dist.get_rank())


def _device(given: torch.device | str | None) -> torch.device:
    if given is None and "nccl" in dist.get_backend():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device(given or "cpu")


def _takes(
    inputs: Mapping[str, tuple[torch.dtype, list[int | None]] | None],
    stored: Mapping[str, Tensor] | None = None,
    unused: Sequence[str] = (),
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Binds arguments to the inputs, and checks them: a plan holds only for its own types."""
    defaults = {**dict.fromkeys(unused), **(stored or {})}
    positions = [name for name in inputs if name not in defaults]

    def decorate(body: Callable[..., Any]) -> Callable[..., Any]:
        def step(*args: Any, **kwargs: Any) -> Any:
            given = {**defaults, **dict(zip(positions, args, strict=False)), **kwargs}
            repeated = kwargs.keys() & positions[: len(args)]
            if len(args) > len(positions) or repeated or given.keys() != inputs.keys():
                got = f"{len(args)} by position and {list(kwargs)} by name"
                raise TypeError(f"the plan takes {positions}, but got {got}")
            for name, wanted in inputs.items():
                if wanted is not None:
                    _check(name, given[name], *wanted)
                # A collective of the caller's may still be writing it. Subclasses see to that.
                if type(given[name]) is Tensor:
                    _c10d.wait_tensor(given[name])
            with torch.no_grad(), torch._C._DisableAutocast():
                return body(*(given[name] for name in inputs))

        return step

    return decorate


def _check(name: str, x: object, dtype: torch.dtype, shape: list[int | None]) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"input `{name}` must be a tensor, not {type(x).__name__}")
    fits = (size is None or size == own for size, own in zip(shape, x.shape, strict=True))
    if x.dtype != dtype or x.ndim != len(shape) or not all(fits):
        raise ValueError(f"input `{name}` must be {dtype} {shape}, not {x.dtype} {list(x.shape)}")


class _Refused(ValueError):
    """A call whose results would not be those of the original program."""


def _check_overlap(inputs: Mapping[str, Any], updated: Sequence[str]) -> None:
    """A graph has values, so it cannot pass a write on to another input in the same memory."""
    if torch.compiler.is_dynamo_compiling():
        return
    tensors = {name: x for name, x in inputs.items() if isinstance(x, Tensor) and x.numel()}
    # A tensor that is being traced has no address.
    if any(isinstance(x, torch._subclasses.FakeTensor) for x in tensors.values()):
        return
    earlier: list[tuple[int, str]] = []
    for start, end, name in sorted((*_extent(x), name) for name, x in tensors.items()):
        earlier = [(reach, other) for reach, other in earlier if reach > start > 0]
        for _, other in earlier:
            if (name in updated or other in updated) and _overlap(tensors[other], tensors[name]):
                raise _Refused(
                    f"the inputs `{other}` and `{name}` share memory, and the plan writes one of "
                    "them; pass only the tensor that holds both, and take the views in the step"
                )
        earlier.append((end, name))


def _extent(x: Tensor) -> tuple[int, int]:
    """The address of the first byte, and the one after the last."""
    start, size = x.data_ptr(), x.numel()
    if not x.is_contiguous():
        size = 1 + sum((n - 1) * stride for n, stride in zip(x.shape, x.stride(), strict=True))
    return start, start + size * x.element_size()


def _overlap(first: Tensor, second: Tensor) -> bool:
    """Tensors whose extents overlap may still interleave, as the columns of a matrix do."""
    if first.device != second.device or (first.is_contiguous() and second.is_contiguous()):
        return bool(first.device == second.device)
    start, end = first.data_ptr(), max(_extent(first)[1], _extent(second)[1])
    unit = math.gcd(first.element_size(), second.element_size(), second.data_ptr() - start)
    taken = torch.zeros((end - start) // unit, dtype=torch.bool, device="cpu")

    def cells(x: Tensor) -> Tensor:
        width, offset = x.element_size() // unit, (x.data_ptr() - start) // unit
        return taken.as_strided([*x.shape, width], [*(n * width for n in x.stride()), 1], offset)

    cells(first).fill_(True)
    return bool(cells(second).any())


def _check_reads(function: Any, read: Sequence[int | str]) -> None:
    """The graph takes these arguments of a custom operator, by position or name, as only read."""
    if torch.compiler.is_dynamo_compiling():
        return
    schema = getattr(function, "default", function)._schema
    for position, argument in enumerate(schema.arguments):
        if argument.is_write and (position in read or argument.name in read):
            raise _Refused(
                f"`{schema.name}` writes `{argument.name}`, which its graph did not record; use "
                f'`commsat.capture`, or add `"schemas": ["{schema}"]` to job.json'
            )


def _finish(
    inputs: Sequence[Any], updates: Sequence[tuple[Tensor, Tensor]], outputs: Sequence[Any]
) -> tuple[Any, ...]:
    """Writes the updates, and returns the outputs, each in memory of its own."""
    held = {_storage(x) for x in inputs if isinstance(x, Tensor)}
    overwritten = {_storage(target) for target, _ in updates}

    def own(x: Tensor) -> Tensor:
        is_expanded = type(x) is Tensor and 0 in x.stride()
        x = x.clone() if is_expanded or _storage(x) in held else x
        held.add(_storage(x))
        return x

    results = tuple(own(x) if isinstance(x, Tensor) else x for x in outputs)
    values = [x.clone() if _storage(x) in overwritten else x for _, x in updates]
    for (target, _), value in zip(updates, values, strict=True):
        target.copy_(value)
    return results


def _storage(x: Tensor) -> int:
    """Dynamo cannot tell storages apart, so under it all tensors count as sharing one."""
    return 0 if torch.compiler.is_dynamo_compiling() else int(x.untyped_storage()._cdata)


def _stored(
    file: str, rank: int, dtypes: Mapping[str, torch.dtype], device: torch.device
) -> dict[str, Tensor]:
    """This rank's tensors in the safetensors file beside this one."""
    tensors = {}
    with Path(__file__).with_name(file).open("rb") as weights:
        length = int.from_bytes(weights.read(8), "little")
        header = json.loads(weights.read(length))
        for name, dtype in dtypes.items():
            entry = header[f"rank{rank}/{name}"]
            start, end = entry["data_offsets"]
            weights.seek(8 + length + start)
            data = bytearray(weights.read(end - start))
            flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
            tensors[name] = flat.reshape(entry["shape"]).to(device)
    return tensors


class _Group(NamedTuple):
    """This rank's part of a group. `order` has each member's rank in the process group."""

    name: str
    size: int
    order: list[int]
    position: int


def _group(
    parts: Sequence[Sequence[int]],
    ranks: Sequence[int] | None,
    known: Sequence[dist.ProcessGroup] | None,
) -> _Group:
    own = _Group("", 1, [0], 0)
    world: Any = dist.group.WORLD
    for part in parts:
        members = [rank if ranks is None else ranks[rank] for rank in part]
        pool = (world,) if known is None else (*known, world)
        group = next((g for g in pool if {*dist.get_process_group_ranks(g)} == {*members}), None)
        # Every rank must take part in making every group.
        if group is None and known is None:
            group = dist.new_group(sorted(members))
        if dist.get_rank() in members:
            if group is None:
                raise ValueError(f"the plan needs a process group of the ranks {members}")
            order = [dist.get_group_rank(group, rank) for rank in members]
            own = _Group(group.group_name, len(members), order, members.index(dist.get_rank()))
    return own


class _Pending(NamedTuple):
    """A collective in flight, and what makes the result from what it delivers."""

    launched: Tensor
    finish: Callable[[Tensor], Tensor] | None

    def wait(self) -> Tensor:
        return self.finish(_c10d.wait_tensor(self.launched)) if self.finish else self.launched


def _to_wire(x: Tensor) -> Tensor:
    """Sends as bytes what gloo or NCCL has no type for."""
    return x.contiguous() if x.dtype in _WIRE else x.contiguous().unsqueeze(-1).view(torch.uint8)


def _from_wire(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if dtype in _WIRE else x.view(dtype).squeeze(-1)


_WIRE = {
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
    *(torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool),
}


def _scattered(x: Tensor, dim: int, group: _Group) -> Tensor:
    """The equal shares of `dim`, end to end along dimension 0, in the process group's order."""
    if group.order == sorted(group.order):
        if dim == 0:
            return x
        shares = x.unflatten(dim, (group.size, x.shape[dim] // group.size))
        return shares.movedim(dim, 0).flatten(0, 1)
    pieces = x.tensor_split(group.size, dim)
    return torch.cat([pieces[group.order.index(slot)] for slot in range(group.size)])


def _joined(x: Tensor, dim: int, group: _Group, sizes: Sequence[int] | None = None) -> Tensor:
    """Undoes `_scattered`, and trims each share to its size."""
    if group.order == sorted(group.order) and sizes is None:
        if dim == 0:
            return x
        parts = x.unflatten(0, (group.size, x.shape[0] // group.size))
        return parts.movedim(0, dim).flatten(dim, dim + 1)
    slots = x.tensor_split(group.size)
    shares = [slots[slot] for slot in group.order]
    if sizes is not None:
        shares = [share.narrow(dim, 0, size) for share, size in zip(shares, sizes, strict=True)]
    return torch.cat(shares, dim)


def _all_gather(x: Tensor, dim: int, group: _Group, sizes: Sequence[int] | None = None) -> _Pending:
    if group.size == 1:
        return _Pending(x, None)
    if sizes is not None:
        x = _pad(x, dim, 0, max(sizes) - x.shape[dim], 0)
    dtype = x.dtype
    launched = _c10d.all_gather_into_tensor(_to_wire(x), group.size, group.name)
    return _Pending(launched, lambda y: _joined(_from_wire(y, dtype), dim, group, sizes))


def _reducible(x: Tensor, op: str) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """`x` in a form that gloo and NCCL reduce rightly, and the way back."""
    dtype = x.dtype
    if x.is_floating_point() and op in ("max", "min"):
        # Their maximum may lose a NaN, so they get integers that are ordered like the floats.
        real, whole = (dtype, torch.int64) if dtype.itemsize == 8 else (torch.float32, torch.int32)
        limits, x = torch.iinfo(whole), x.to(real).contiguous()

        def mirrored(bits: Tensor) -> Tensor:
            return torch.where(bits < 0, bits ^ limits.max, bits)

        keys = torch.where(x.isnan(), getattr(limits, op), mirrored(x.view(whole)))
        return keys, lambda y: mirrored(y).view(real).to(dtype)
    if dtype == torch.uint64 and op in ("max", "min"):
        sign = torch.iinfo(torch.int64).min
        return x.contiguous().view(torch.int64) ^ sign, lambda y: (y ^ sign).view(dtype)
    if dtype not in _WIRE or (dtype == torch.bool and op in _BITWISE):
        x = x.to(torch.float32 if x.is_floating_point() else torch.int64)
    return x.contiguous(), lambda y: y.to(dtype)


def _all_reduce(x: Tensor, op: str, group: _Group) -> _Pending:
    if group.size == 1:
        return _Pending(x, None)
    x, finish = _reducible(x, op)
    if op in _BITWISE and not x.is_cpu:
        parts = _c10d.all_gather_into_tensor(x.unsqueeze(0), group.size, group.name)
        return _Pending(parts, lambda y: finish(_folded(y, op)))
    return _Pending(_c10d.all_reduce(x, op, group.name), finish)


def _reduce_scatter(x: Tensor, op: str, dim: int, group: _Group) -> _Pending:
    if group.size == 1:
        return _Pending(x, None)
    x, finish = _reducible(_scattered(x, dim, group), op)
    if op in _BITWISE and not x.is_cpu:
        x, ones = x.unflatten(0, (group.size, len(x) // group.size)), [1] * group.size
        parts = _c10d.all_to_all_single(x, ones, ones, group.name)
        return _Pending(parts, lambda y: finish(_folded(y, op)))
    return _Pending(_c10d.reduce_scatter_tensor(x, op, group.size, group.name), finish)


_BITWISE = {"band": torch.bitwise_and, "bor": torch.bitwise_or, "bxor": torch.bitwise_xor}


def _folded(parts: Tensor, op: str) -> Tensor:
    """NCCL has no bitwise reductions, so it only brings the parts."""
    total, *others = parts.unbind()
    for part in others:
        total = _BITWISE[op](total, part)
    return total


def _all_to_all(x: Tensor, split_dim: int, concat_dim: int, group: _Group) -> _Pending:
    if group.size == 1:
        return _Pending(x, None)
    x, dtype = _scattered(x, split_dim, group), x.dtype
    rows = [x.shape[0] // group.size] * group.size
    launched = _c10d.all_to_all_single(_to_wire(x), rows, rows, group.name)
    return _Pending(launched, lambda y: _joined(_from_wire(y, dtype), concat_dim, group))


def _all_to_all_by_columns(x: Tensor, split_dim: int, concat_dim: int, group: _Group) -> _Pending:
    """Sends the transposes of its matrices, which needs no copy if their columns are contiguous."""
    turned = [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2]
    launched, finish = _all_to_all(x.mT, turned[split_dim], turned[concat_dim], group)
    return _Pending(launched, lambda y: finish(y).mT) if finish else _Pending(x, None)


def _all_to_all_v(x: Tensor, send: list[int], receive: list[int], group: _Group) -> _Pending:
    if group.size == 1:
        return _Pending(x, None)

    def reordered(y: Tensor, rows: list[int], order: list[int]) -> Tensor:
        if order == sorted(order):
            return y
        pieces = y.split_with_sizes(rows)
        return torch.cat([pieces[index] for index in order])

    members, dtype = [group.order.index(slot) for slot in range(group.size)], x.dtype
    x = _to_wire(reordered(x, send, members))
    send, receive = [send[m] for m in members], [receive[m] for m in members]
    launched = _c10d.all_to_all_single(x, receive, send, group.name)
    return _Pending(launched, lambda y: reordered(_from_wire(y, dtype), receive, group.order))


def _all_to_all_vdev(
    x: Tensor,
    send: Tensor,
    receive: Tensor,
    capacity: int,
    padded: bool,
    most: tuple[int, int],
    group: _Group,
) -> _Pending:
    """Two exchanges of fixed size, given the `most` rows and capacity of any rank.

    Row i travels by way of the rank at position i % size. So each rank forwards an equal share of
    what any other receives, however skewed the splits are.
    """
    size, own = group.size, group.position
    tables = _all_gather(send.unsqueeze(0), 0, group).wait()
    divides = send.sum() <= len(x) if padded else send.sum() == len(x)
    torch._assert_async(divides & (send >= 0).all(), f"the splits do not divide {len(x)} rows")
    torch._assert_async((tables[:, own] == receive).all(), "two ranks disagree on their splits")
    torch._assert_async(
        receive.sum() <= capacity, f"more rows arrive than the capacity, {capacity}"
    )

    share, slots = most[0] // size + 1, most[1] // size + size
    dealt = _pad(x, 0, 0, share * size - len(x), 0).unflatten(0, (share, size)).transpose(0, 1)
    held = _all_to_all(dealt, 0, 0, group).wait().flatten(0, 1)

    # These are indexed by the forwarder, the target and the source.
    ends, via = tables.cumsum(1).T, torch.arange(size, device=x.device).view(-1, 1, 1)
    starts = ends - tables.T
    first, last = ((rows - via + size - 1) // size for rows in (starts, ends))
    filled = (last - first).cumsum(2)
    shift = last - filled

    slot = torch.arange(slots, device=x.device).repeat(size, 1)
    source = torch.searchsorted(filled[own].contiguous(), slot, right=True).clamp(max=size - 1)
    taken = (source * share + shift[own].gather(1, source) + slot).clamp(0, len(held) - 1)
    arrived = _all_to_all(held[taken], 0, 0, group).wait().flatten(0, 1)

    place, totals = torch.arange(capacity, device=x.device), tables[:, own].cumsum(0)
    source = torch.searchsorted(totals, place, right=True).clamp(max=size - 1)
    row = place - totals[source] + ends[own][source]
    taken = row % size * slots + row // size - shift[:, own][row % size, source]
    rows = arrived[taken.clamp(0, len(arrived) - 1)]
    is_sent = (place < totals[-1]).view(-1, *[1] * (x.ndim - 1))
    return _Pending(torch.where(is_sent, rows, rows.new_zeros([])), None)


def _has_kernels(device: torch.device) -> bool:
    """Whether commsat is installed, and its operators run on `device`."""
    if not all(map(importlib.util.find_spec, ["commsat", "commsat.kernels"])):
        return False
    return bool(importlib.import_module("commsat.kernels").run_on(device))


def _peer_kernel(group: _Group, kernels: bool, graph: str) -> Callable[..., Any]:
    """Replaces a function by commsat's operator, which runs `graph` to the same results."""

    def run(*operands: Tensor) -> Any:
        return torch.ops.commsat.collective(operands, graph, group.name)

    is_used = kernels and group.size > 1 and group.order == sorted(group.order)
    return lambda statements: run if is_used else statements


def _product(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    symmetric: bool,
    kernels: bool,
) -> Any:
    if kernels:
        # The result lies as the operand of its size does, so an iteration keeps one layout.
        alike = [x for x in (c, a, b) if x is not None and x.shape == (*a.shape[:-1], b.shape[-1])]
        by_columns = not symmetric and bool(alike) and alike[0].stride(-2) < alike[0].stride(-1)
        return torch.ops.commsat.product(a, b, c, alpha, beta, symmetric, by_columns)
    if c is None:
        return torch.mm(a, b) if a.ndim == 2 else torch.bmm(a, b)
    return (torch.addmm if a.ndim == 2 else torch.baddbmm)(c, a, b, alpha=alpha, beta=beta)


def _side_by_side(*tensors: Tensor) -> Sequence[Tensor]:
    """The same tensors. Inductor computes the operands of a `_foreach_` call in one kernel."""
    is_traced = torch.compiler.is_compiling() or type(tensors[0]) is not Tensor
    return torch._foreach_mul(tensors, 1) if is_traced and tensors[0].is_cuda else tensors


def _broadcast(x: Tensor, root: int, group: _Group) -> _Pending:
    if group.size == 1:
        return _Pending(x, None)
    launched, dtype = _c10d.broadcast(_to_wire(x), group.order[root], group.name), x.dtype
    return _Pending(launched, lambda y: _from_wire(y, dtype))


def _permute(x: Tensor, source: int, target: int, group: _Group) -> _Pending:
    """`source` and `target` are positions in the group, or -1 for none."""
    if group.size == 1:
        return _Pending(x if source == 0 else torch.zeros_like(x), None)
    receive, send = ([int(own == at) for own in range(group.size)] for at in (source, target))
    launched, finish = _all_to_all_v(x.unsqueeze(0)[: sum(send)], send, receive, group)
    shape = x.shape

    def arrived(y: Tensor) -> Tensor:
        return _pad(finish(y) if finish else y, 0, 0, 1 - sum(receive), 0).view(shape)

    return _Pending(launched, arrived)


def _pad(x: Tensor, dim: int, before: int, after: int, value: float) -> Tensor:
    return torch.constant_pad_nd(x, [0, 0] * (x.ndim - 1 - dim) + [before, after], value)


def _never_empty(x: Tensor, dims: list[int], op: str) -> Tensor:
    """`x` lengthened by the identity of `op`, since PyTorch has no extreme of no elements."""
    low, high = (-math.inf, math.inf) if x.is_floating_point() else (False, True)
    if not x.is_floating_point() and x.dtype != torch.bool:
        low, high = torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max
    for dim in dims:
        shape = (*x.shape[:dim], 1, *x.shape[dim + 1 :])
        x = torch.cat([x, x.new_full(shape, low if op == "amax" else high)], dim)
    return x


def _batched_addmm(c: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*batch, a.shape[-2], b.shape[-1])
    c, a, b = (x.expand(*batch, *x.shape[-2:]).flatten(0, -3) for x in (c.expand(shape), a, b))
    return torch.baddbmm(c, a, b, beta=beta, alpha=alpha).reshape(shape)


def _wide_matmul(a: Tensor, b: Tensor) -> Tensor:
    """A product that is left in f32. PyTorch does that at 16-bit speed only on CUDA, and has no
    derivative for it."""
    needs_grad = torch.is_grad_enabled() and (a.requires_grad or b.requires_grad)
    if not a.is_cuda or a.dtype == torch.float32 or needs_grad:
        return a.float() @ b.float()
    if b.ndim == 2:
        rows = torch.mm(a.flatten(0, -2), b, out_dtype=torch.float32)
        return rows.unflatten(0, a.shape[:-1])
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (x.expand(*batch, *x.shape[-2:]).flatten(0, -3) for x in (a, b))
    return torch.bmm(a, b, out_dtype=torch.float32).unflatten(0, batch)


def _from_start(index: Tensor, size: int) -> Tensor:
    """Indices in which none counts from the end."""
    index = index.long()
    return torch.where(index < 0, index + size, index)


def _dense_rows(x: Tensor) -> Tensor:
    return x if x.ndim == 0 or x.stride(-1) == 1 else x.contiguous()


def _fma(a: Tensor, b: Tensor, c: Tensor) -> Any:
    """Inductor defines this operator, so it exists only where Inductor has been imported."""
    return torch.ops.prims.fma(a, b, c) if hasattr(torch.ops.prims, "fma") else a * b + c


def _as_complex(x: Tensor) -> Tensor:
    return torch.complex(x[..., 0], x[..., 1])


def _as_real(x: Tensor) -> Tensor:
    return torch.view_as_real(x.resolve_conj())


def _cond(
    predicate: Any, then: Callable[..., Any], otherwise: Callable[..., Any], operands: list[Any]
) -> Any:
    return (then if predicate else otherwise)(*operands)


def _item(x: Tensor) -> int:
    return int(x.item())


def _kept(number: int, name: str, operands: Sequence[Tensor]) -> Any:
    """The backend replaces this function, and `_item`, while it traces a plan."""
    raise _Refused(f"only the compiled graph that this plan was made for can compute `{name}`")


def _div(a: int, b: int) -> int:
    return a // b


def _mod(a: int, b: int) -> int:
    return a % b
