"""Times kernels and collectives with all ranks of a live job working at once."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

KINDS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast")

_FEWEST_RUNS, _MOST_RUNS = 3, 15
# A GPU runs this long between synchronizations, so that their cost does not count.
_BATCH_US = 1000
# On a CPU, a longer product would seldom escape being preempted.
_LONG_PRODUCT_US = 700
# glibc never reuses the pages of an allocation of over 32 MiB.
_NEW_PAGES_BYTES = 36 << 20

_c10d = torch.ops._c10d_functional


def scratch(device: torch.device, least_bytes: int = 0) -> Tensor:
    """The memory that a stopwatch works in. On a GPU it is far larger than the cache."""
    size = max(least_bytes, (16 if device.type == "cpu" else 256) << 20)
    return torch.zeros(size // 4, dtype=torch.float32, device=device)


class Stopwatch:
    """Every rank of `everyone` must make the same calls, and gets the same figures."""

    def __init__(self, everyone: ProcessGroup, memory: Tensor, seconds: float) -> None:
        """A figure takes about `seconds`, unless its work is too slow to be repeated in those."""
        self.everyone, self.memory, self.seconds = everyone, memory, seconds
        self.device = memory.device
        self.on_gpu = memory.device.type != "cpu"

    def is_hopper(self) -> bool:
        return bool(self.on_gpu and torch.cuda.get_device_capability(self.device) == (9, 0))

    def gpu(self) -> dict[str, float]:
        """The table `[gpu]` of a cluster file."""
        launch_us = self._least_us(self.memory[:4].neg, repeats=100)
        properties = torch.cuda.get_device_properties(self.device) if self.memory.is_cuda else None
        return {
            "processors": properties.multi_processor_count if properties else 1,
            "launch_us": launch_us,
            "matmul_start_us": launch_us,
            "memory_gb_per_s": self._memory_gb_per_s(),
            "tensor_tflops": self.tflops(torch.float16 if self.on_gpu else torch.bfloat16),
            "scalar_tflops": self.tflops(torch.float32),
        }

    def tflops(self, dtype: torch.dtype) -> float:
        side, _, time_us = self._long_product(dtype)
        return 2 * side**3 / time_us / 1e6

    def collective_us(self, kind: str, size: int, group: ProcessGroup) -> tuple[float, float]:
        """A quick time, which a busy machine hardly affects, and the median."""
        x = self.memory[: size // 4].zero_()
        times = self._times_us(lambda: _c10d.wait_tensor(_launch(kind, x, group)))
        quick, median = self.largest(times[len(times) // 4], times[(len(times) - 1) // 2])
        return quick, median

    def interference(self, size: int, alone_us: float) -> float:
        """The share of a gather's `alone_us` that it adds to products that outlast it."""
        _, product, product_us = self._long_product(torch.float16 if self.on_gpu else torch.float32)
        x, count = self.memory[-size // 4 :], math.ceil(1.25 * alone_us / product_us)

        def compute() -> None:
            for _ in range(count):
                product()

        def overlapped() -> None:
            launched = _launch("all_gather", x, self.everyone)
            compute()
            _c10d.wait_tensor(launched)

        lost_us = self._least_us(overlapped) - self._least_us(compute)
        if not self.on_gpu:
            # A busy machine blurs that difference, but it cannot exceed the gather's CPU time.
            start = time.process_time()
            for _ in range(_FEWEST_RUNS):
                _c10d.wait_tensor(_launch("all_gather", x, self.everyone))
            lost_us = min(
                lost_us, *self.largest((time.process_time() - start) * 1e6 / _FEWEST_RUNS)
            )
        return min(max(lost_us / alone_us, 0), 1)

    def largest(self, *figures: float) -> list[float]:
        """Each figure's maximum over the ranks."""
        shared = torch.tensor(figures, dtype=torch.float32, device=self.device)
        dist.all_reduce(shared, dist.ReduceOp.MAX, self.everyone)
        return list(shared.tolist())

    def _memory_gb_per_s(self) -> float:
        if self.on_gpu:
            size, work = int(self.memory.nbytes), self.memory.neg_
        else:
            # PyTorch does not cache a CPU's memory, so a kernel's result pays for its new pages.
            size = _NEW_PAGES_BYTES
            work = self.memory[: 1 << 20].expand(size >> 22, -1).neg
        return 2 * size / self._least_us(work) / 1e3

    def _long_product(self, dtype: torch.dtype) -> tuple[int, Callable[[], object], float]:
        """The side of a product that keeps the device busy, the product itself and its time."""
        # A CPU that emulates the dtype would need seconds for the largest.
        for side in (4096,) if self.on_gpu else (128, 256, 384, 512, 768, 1024):
            product = self._product(side, dtype)
            if (time_us := self._least_us(product)) > _LONG_PRODUCT_US:
                break
        return side, product, time_us

    def _product(self, side: int, dtype: torch.dtype) -> Callable[[], object]:
        matrix, result = self.memory.view(dtype)[: 2 * side**2].view(2, side, side)
        # The generator is a new one, so that the job's random numbers stay as they were.
        matrix.uniform_(-1, 1, generator=torch.Generator(self.device))
        return lambda: torch.mm(matrix, matrix, out=result)

    def _least_us(self, work: Callable[[], object], repeats: int = 1) -> float:
        return self.largest(self._times_us(work, repeats)[0])[0]

    def _times_us(self, work: Callable[[], object], repeats: int = 1) -> list[float]:
        """This rank's times, in rising order."""
        # NCCL connects the ranks at a collective's first use, which says nothing of the later ones.
        first_us = min(self._time_us(work, 1) for _ in range(1 + self.on_gpu))
        (first_us,) = self.largest(first_us)
        if self.on_gpu:
            repeats = max(repeats, math.ceil(_BATCH_US / first_us))
        runs = int(self.seconds * 1e6 / (first_us * repeats))
        runs = min(max(runs, _FEWEST_RUNS), _MOST_RUNS)
        return sorted(self._time_us(work, repeats) for _ in range(runs))

    def _time_us(self, work: Callable[[], object], repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        if self.on_gpu:
            # Other streams may hold a receive that ends only after the job has gone on.
            torch.accelerator.current_stream(self.device).synchronize()
        return (time.perf_counter() - start) * 1e6 / repeats


def _launch(kind: str, x: Tensor, group: ProcessGroup) -> Tensor:
    """`x` has the size of the whole tensor. Inductor, too, reduces and broadcasts in place."""
    ranks, name = group.size(), group.group_name
    if kind == "all_reduce":
        return _c10d.all_reduce_(x, "sum", name)
    if kind == "broadcast":
        return _c10d.broadcast_(x, 0, name)
    if kind == "all_gather":
        return _c10d.all_gather_into_tensor(x[: len(x) // ranks], ranks, name)
    if kind == "reduce_scatter":
        return _c10d.reduce_scatter_tensor(x, "sum", ranks, name)
    splits = [len(x) // ranks] * ranks
    return _c10d.all_to_all_single(x, splits, splits, name)
