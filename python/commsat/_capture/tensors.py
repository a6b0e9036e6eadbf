"""A plan sees only local tensors. These go between them and the tensors of a step."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor


def local(x: Tensor) -> Tensor:
    x = x.to_local() if isinstance(x, DTensor) else x
    return x.wait() if isinstance(x, AsyncCollectiveTensor) else x


def like(model: Tensor, x: Tensor) -> Tensor:
    """The local tensor `x`, placed as `model` is."""
    if not isinstance(model, DTensor):
        return x
    return DTensor.from_local(
        x, model.device_mesh, model.placements, shape=model.shape, stride=model.stride()
    )


def kind(x: Tensor) -> tuple[object, ...]:
    """What a plan takes for granted of a tensor."""
    placed = (x.device_mesh, x.placements) if isinstance(x, DTensor) else ()
    return x.dtype, tuple(x.shape), *placed


def is_supported(x: Tensor) -> bool:
    is_known = type(x) in (Tensor, torch.nn.Parameter, DTensor, AsyncCollectiveTensor)
    return is_known and x.layout == torch.strided


def storage(x: Tensor) -> int:
    return int(local(x).untyped_storage()._cdata)
