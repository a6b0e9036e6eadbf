"""A cheap check that ranks which are said to hold the same tensor do."""

from __future__ import annotations

import hashlib

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import _disable_current_modes

_SAMPLED_ELEMENTS = 4096


def sample(x: Tensor) -> str:
    """A digest of the local shape and of some evenly spaced elements."""
    with _disable_current_modes():
        local = (x._local_tensor if isinstance(x, DTensor) else x).detach()
        # An odd stride visits every column when the rows' length is a power of two.
        some = local.reshape(-1)[:: local.numel() // _SAMPLED_ELEMENTS | 1].cpu()
        data = some.clone(memory_format=torch.contiguous_format).view(torch.uint8).tolist()
    return hashlib.sha256(str(list(local.shape)).encode() + bytes(data)).hexdigest()
