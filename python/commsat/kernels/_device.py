"""What all operators share: their library, each GPU's kernels, and the way to launch one."""

from __future__ import annotations

import functools
import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from commsat._native import Error, Operators

ALIGNMENT = 256
LIBRARY = torch.library.Library("commsat", "DEF")


def run_on(device: torch.device) -> bool:
    """Whether the operators can use commsat's kernels on this device."""
    if device.type != "cuda" or not torch.cuda.is_available():
        return False
    return (
        operators(torch.cuda.current_device() if device.index is None else device.index) is not None
    )


@functools.cache
def operators(index: int) -> Operators | None:
    try:
        with torch.cuda.device(index):
            return Operators(index)
    except Error as error:
        logging.getLogger("commsat").warning("commsat cannot use its own kernels: %s", error)
        return None


def launch(
    loaded: Operators, number: int, index: int, arenas: Sequence[int], tensors: Sequence[int]
) -> None:
    """`arenas` and `tensors` are addresses on the GPU of this `index`."""
    # Launching makes the tensors' GPU the current one, so the caller's is restored afterwards.
    previous = torch.cuda._exchange_device(index)
    try:
        stream = torch._C._cuda_getCurrentRawStream(index)
        loaded.launch(number, stream, arenas, tensors)
    finally:
        torch.cuda._maybe_exchange_device(previous)


def aligned(x: Tensor) -> Tensor:
    """A view may start anywhere, but a new tensor is aligned as the kernels need."""
    return x.clone() if x.data_ptr() % ALIGNMENT else x
