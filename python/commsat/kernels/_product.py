"""`commsat::product`, which is `alpha * a @ b + beta * c` on 16-bit matrices or batches of them.

It computes only one triangle of a symmetric result where that is faster. Unlike `torch.addmm`, it
reads the addend in place, and can write the result by columns.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from commsat._native import Error, Operators

from ._device import ALIGNMENT, LIBRARY, aligned, launch, operators

Layout = tuple[int, tuple[int, ...], tuple[int, ...]]
"""Which of a call's tensors holds a batch of matrices, and the batch's sizes and strides."""

# If asked for exact strides, Inductor would compute an operand anew each time that it is passed.
LIBRARY.define(
    "product(Tensor a, Tensor b, Tensor? c, float alpha, float beta, bool symmetric,"
    " bool by_columns) -> Tensor",
    tags=[torch.Tag.flexible_layout],
)


def _result(a: Tensor, b: Tensor, *others: object) -> Tensor:
    """The last of the other arguments is `by_columns`."""
    shape = (*a.shape[:-1], b.shape[-1])
    if others[-1]:
        return a.new_empty_strided(shape, (shape[-2] * shape[-1], 1, shape[-2])[-len(shape) :])
    return a.new_empty(shape)


def _product(a: Tensor, b: Tensor, c: Tensor | None, *settings: Any) -> Tensor:
    operands = (a, b) if c is None else (a, b, c)
    addresses = [x.data_ptr() for x in operands]
    if any(address % ALIGNMENT for address in addresses):
        return _product(aligned(a), aligned(b), c if c is None else aligned(c), *settings)
    # The kernel loads less if it sees that both factors are one tensor.
    distinct = list(dict.fromkeys(addresses))
    layouts = [
        (distinct.index(at), x.shape, x.stride()) for at, x in zip(addresses, operands, strict=True)
    ]
    kinds = frozenset((x.dtype, x.get_device()) for x in operands)
    call = _load(kinds, tuple(layouts), *settings)
    out = a.new_empty_strided(call.shape, call.strides)
    arena = a.new_empty(call.arena_bytes, dtype=torch.uint8) if call.arena_bytes else out
    launch(call.loaded, call.number, call.device, [arena.data_ptr()], [*distinct, out.data_ptr()])
    return out


class _Call(NamedTuple):
    """What is worked out only once, since a small product takes the host longer than the GPU."""

    loaded: Operators
    number: int
    device: int
    arena_bytes: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@functools.cache
def _load(
    kinds: frozenset[tuple[torch.dtype, int]],
    layouts: tuple[Layout, ...],
    alpha: float,
    beta: float,
    symmetric: bool,
    by_columns: bool,
) -> _Call:
    (dtype, index), *other_kinds = kinds
    if other_kinds or (loaded := operators(index)) is None:
        raise Error("commsat::product needs commsat's kernels, and operands of one dtype and GPU")
    a, b, *addend = (shape for _, shape, _ in layouts)
    fits = len(a) in (2, 3) and a[:-2] == b[:-2] and a[-1:] == b[-2:-1]
    fits = fits and addend in ([], [(*a[:-1], b[-1])]) and 0 not in (*a, *b)
    if not fits or dtype not in (torch.bfloat16, torch.float16):
        shapes = [list(shape) for _, shape, _ in layouts]
        raise Error(f"commsat::product cannot take {dtype} operands of the shapes {shapes}")
    out = _result(torch.empty(a, device="meta"), torch.empty(b, device="meta"), by_columns)
    layouts += ((1 + max(nth for nth, _, _ in layouts), out.shape, out.stride()),)
    batches = [(nth, (1, *shape)[-3:], (0, *strides)[-3:]) for nth, shape, strides in layouts]
    with torch.cuda.device(index):
        number, size = loaded.product(dtype == torch.bfloat16, batches, (alpha, beta), symmetric)
    return _Call(loaded, number, index, size, out.shape, out.stride())


LIBRARY.impl("product", _product, "CUDA")
torch.library.register_fake("commsat::product", _result, lib=LIBRARY)
