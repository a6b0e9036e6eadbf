"""What a rank runs on, as far as it can tell without timing anything."""

from __future__ import annotations

import os
import re
import socket
from typing import TypedDict

import torch
from torch.distributed import ProcessGroup

from commsat import kernels
from commsat._calibrate import library

# The names of GPUs on NVLink. Cards that go by "PCIe" or "NVL", and MIG slices, match none.
_PRESETS = {
    r"NVIDIA A100-SXM4-\d+GB": "a100-sxm",
    r"NVIDIA H100 (80GB HBM3|SXM.*)": "h100-sxm",
    r"NVIDIA H200": "h200-sxm",
    r"NVIDIA B200": "b200-sxm",
}


class Machine(TypedDict):
    processor: str
    library: str
    """What runs the collectives."""
    tf32: bool
    kernels: bool
    """Whether it can run commsat's own kernels."""
    preset: str | None
    """The preset that describes a node of such ranks, if one does."""


def host() -> str:
    """NCCL goes through the network between ranks that it is told have different hosts."""
    return os.environ.get("NCCL_HOSTID") or socket.gethostname()


def machine(group: ProcessGroup, device: torch.device) -> Machine:
    runs_collectives, has_kernels = library(group, device), kernels.run_on(device)
    if device.type != "cuda":
        vectors, threads = torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
        processor = f"{device.type} with {vectors} and {threads} threads"
        return Machine(
            processor=processor,
            library=runs_collectives,
            tf32=False,
            kernels=has_kernels,
            preset=None,
        )
    gpu = torch.cuda.get_device_properties(device)
    uses_nvlink = runs_collectives == "nccl" and os.environ.get("NCCL_P2P_DISABLE", "0") == "0"
    presets = (preset for name, preset in _PRESETS.items() if re.fullmatch(name, gpu.name))
    return Machine(
        processor=gpu.name,
        library=runs_collectives,
        tf32=gpu.major >= 8 and torch.backends.cuda.matmul.fp32_precision == "tf32",
        kernels=has_kernels,
        preset=next(presets, None) if uses_nvlink else None,
    )
