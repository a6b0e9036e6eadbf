"""`commsat::product`, which is `alpha * a @ b + beta * c` on 16-bit matrices or batches of them.

It computes only one triangle of a symmetric result where that is faster. Unlike `torch.addmm`, it
reads the addend in place, and can write the result by columns.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from commsat._native import Error, Operators

from ._device import LIBRARY, aligned, launch, operators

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


def _product(
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    alpha: float,
    beta: float,
    symmetric: bool,
    by_columns: bool,
) -> Tensor:
    out, loaded = _result(a, b, by_columns), operators(a.get_device())
    operands = [aligned(x) for x in (a, b, c) if x is not None]
    if loaded is None or any(x.dtype != a.dtype or x.device != a.device for x in operands):
        raise Error("commsat::product needs commsat's kernels, and operands of one dtype and GPU")
    # The kernel loads less if it sees that both factors are one tensor.
    tensors = {x.data_ptr(): x for x in (*operands, out)}
    places = list(tensors)
    layouts = tuple((places.index(x.data_ptr()), x.shape, x.stride()) for x in (*operands, out))
    number, size = _load(loaded, a.device, a.dtype, layouts, alpha, beta, symmetric)
    arena = a.new_empty(size, dtype=torch.uint8)
    launch(loaded, number, [arena.data_ptr()], list(tensors.values()))
    return out


@functools.cache
def _load(
    loaded: Operators,
    device: torch.device,
    dtype: torch.dtype,
    layouts: tuple[Layout, ...],
    alpha: float,
    beta: float,
    symmetric: bool,
) -> tuple[int, int]:
    a, b, *others = (shape for _, shape, _ in layouts)
    fits = len(a) in (2, 3) and a[:-2] == b[:-2] and a[-1:] == b[-2:-1] and len(set(others)) == 1
    if not fits or 0 in (*a, *b) or dtype not in (torch.bfloat16, torch.float16):
        shapes = [list(shape) for _, shape, _ in layouts[:-1]]
        raise Error(f"commsat::product cannot take {dtype} operands of the shapes {shapes}")
    batches = [(nth, (1, *shape)[-3:], (0, *strides)[-3:]) for nth, shape, strides in layouts]
    with torch.cuda.device(device):
        return loaded.product(dtype == torch.bfloat16, batches, (alpha, beta), symmetric)


LIBRARY.impl("product", _product, "CUDA")
torch.library.register_fake("commsat::product", _result, lib=LIBRARY)
