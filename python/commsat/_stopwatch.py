"""Times kernels and collectives with all ranks of a live job working at once."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

KINDS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")
_RUNS = 15
_c10d = torch.ops._c10d_functional


class Stopwatch:
    """Every rank must make the same calls, and gets the same figures."""

    def __init__(self) -> None:
        self.on_gpu = "nccl" in dist.get_backend()
        self.device = torch.empty(0, device="cuda" if self.on_gpu else "cpu").device

    def gpu(self) -> dict[str, float]:
        """The table `[gpu]` of a cluster file."""
        large = self._zeros(1 << (28 if self.on_gpu else 24))
        launch_us = self._us(self._zeros(4).neg, repeats=100)
        properties = torch.cuda.get_device_properties(self.device) if self.on_gpu else None
        return {
            "processors": properties.multi_processor_count if properties else 1,
            "launch_us": launch_us,
            "matmul_start_us": launch_us,
            "memory_gb_per_s": 2 * large.nbytes / self._us(large.neg_) / 1e3,
            "tensor_tflops": self._tflops(torch.bfloat16),
            "scalar_tflops": self._tflops(torch.float32),
        }

    def collective_us(self, kind: str, size: int) -> float:
        x = self._zeros(size)
        return self._us(lambda: _c10d.wait_tensor(_launch(kind, x)), repeats=4)

    def interference(self, size: int) -> float:
        """The share of an all_reduce's time that it adds to products that outlast it."""
        x, matrix = (
            self._zeros(size),
            self._matrix(torch.bfloat16 if self.on_gpu else torch.float32),
        )
        alone_us = self.collective_us("all_reduce", size)
        count = math.ceil(2 * alone_us / self._us(lambda: matrix @ matrix))

        def compute() -> None:
            for _ in range(count):
                matrix @ matrix

        def overlapped() -> None:
            launched = _launch("all_reduce", x)
            compute()
            _c10d.wait_tensor(launched)

        return min(max((self._us(overlapped) - self._us(compute)) / alone_us, 0), 1)

    def _tflops(self, dtype: torch.dtype) -> float:
        matrix = self._matrix(dtype)
        return 2 * len(matrix) ** 3 / self._us(lambda: matrix @ matrix) / 1e6

    def _matrix(self, dtype: torch.dtype) -> Tensor:
        side = 4096 if self.on_gpu else 512
        # Of its own generator, so that the job's random numbers stay as they were.
        numbers = torch.randn(side, side, generator=torch.Generator())
        return numbers.to(self.device, dtype)

    def _zeros(self, size: int) -> Tensor:
        return torch.zeros(size // 4, dtype=torch.float32, device=self.device)

    def _us(self, work: Callable[[], object], repeats: int = 1) -> float:
        """Median microseconds on the slowest rank."""
        times = []
        dist.barrier()
        for _ in range(_RUNS + 1):
            start = time.perf_counter()
            for _ in range(repeats):
                work()
            if self.on_gpu:
                torch.cuda.synchronize()
            times.append((time.perf_counter() - start) * 1e6 / repeats)
        slowest = torch.tensor(statistics.median(times[1:]), device=self.device)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        return float(slowest)


def _launch(kind: str, x: Tensor) -> Tensor:
    world, group = dist.get_world_size(), dist.group.WORLD.group_name
    if kind == "all_reduce":
        return _c10d.all_reduce(x, "sum", group)
    if kind == "all_gather":
        return _c10d.all_gather_into_tensor(x[: len(x) // world], world, group)
    if kind == "reduce_scatter":
        return _c10d.reduce_scatter_tensor(x, "sum", world, group)
    splits = [len(x) // world] * world
    return _c10d.all_to_all_single(x, splits, splits, group)
