"""Gives a value that a plan has computed the place in memory that the original value had."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.multiprocessing.reductions import StorageWeakRef

from commsat._native import Error

from . import nodes


def is_apart(x: Tensor, original: Tensor, held: set[StorageWeakRef | None]) -> bool:
    """Whether `x` is in none of `held`, and either fills its memory or lies in it as before."""
    # PyTorch 2.11 cannot trace arithmetic on the symbolic size of a storage.
    with disable_proxy_modes_tracing():
        ours, theirs = ((y.untyped_storage().nbytes(), y.storage_offset()) for y in (x, original))
        places = ((x.numel() * x.element_size(), 0), theirs)
        is_placed = any(statically_known_true(sym_eq(ours, place)) for place in places)
    return is_placed and nodes.storage(x) not in held


def own(x: Tensor, original: Tensor, held: set[StorageWeakRef | None]) -> Tensor:
    """`x` with the strides of `original`, and if it is not apart, as a copy that Inductor keeps."""
    must_copy = not is_apart(x, original, held)
    x = with_strides(x, original, must_copy)
    # Inductor may drop a clone, but not the reversal of no dimensions.
    return torch.ops.prims.rev(x, []) if must_copy else x


def stored(x: Tensor) -> Tensor:
    """Makes Inductor store all of `x`, where it might compute only a view that is taken of it."""
    return x.as_strided(x.shape, x.stride())


def has_strides(x: Tensor, original: Tensor) -> bool:
    """The stride of a dimension with one element or none reaches nothing."""
    dims = zip(x.shape, x.stride(), original.stride(), strict=True)
    return all(statically_known_true(n <= 1) or statically_known_true(a == b) for n, a, b in dims)


def with_strides(x: Tensor, original: Tensor, must_copy: bool = False) -> Tensor:
    """`x` with the strides of `original`, or densely in their order."""
    if x.dtype != original.dtype or not bool(sym_eq(tuple(x.shape), tuple(original.shape))):
        got, wanted = (f"{y.dtype} {list(y.shape)}" for y in (x, original))
        cause = "if it calls a declared operator, try that with `commsat.check_operator`"
        raise Error(f"the plan gives {got}, not {wanted}; {cause}")
    if must_copy or not has_strides(x, original):
        order = original.dim_order()
        x = x.permute(order).clone(memory_format=torch.contiguous_format)
        x = x.permute([order.index(dim) for dim in range(x.ndim)])
    return x
