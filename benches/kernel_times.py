"""Time single kernels on one GPU, as CSV: the data that the compute model is fitted to.

Each figure is the median, per kernel, of CUDA graph replays that run the kernel on several sets of
random operands in turn, so that the cache holds little of what it reads.
"""

from __future__ import annotations

import random
import statistics
from collections.abc import Callable
from functools import partial

import torch

Shape = tuple[int, ...]
SIZES = [64, 128, 256, 384, 512, 768, 1024, 1536, 1792, 2048, 3072, 4096, 5120, 8192, 14336, 32768]
DTYPES = {"bf16": torch.bfloat16, "f32": torch.float32}


def time_us(kernel: Callable[..., object], shapes: list[Shape], dtype: torch.dtype) -> float:
    elements = sum(torch.Size(shape).numel() for shape in shapes)
    copies = max(2, min(16, 100_000_000 // elements))
    sets = [[torch.randn(s, dtype=dtype, device="cuda") for s in shapes] for _ in range(copies)]
    kernel(*sets[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for operands in sets:
            kernel(*operands)
    times = []
    for _ in range(7):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / copies)
    return float(statistics.median(times))


def main() -> None:
    print(f"# {torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    print("kernel,dtype,batch,m,n,k,time_us")
    draw = random.Random(0)
    for name, count, most_flops in (("bf16", 120, 2e12), ("f32", 40, 2e11)):
        while count:
            batch, (m, n, k) = draw.choice([1, 1, 1, 1, 4, 16]), draw.choices(SIZES, k=3)
            m = draw.choice([1, 8, 16, 32]) if draw.random() < 0.1 else m
            if 2 * batch * m * n * k <= most_flops and batch * max(m * n, m * k, k * n) < 1e9:
                shapes: list[Shape] = [(batch, m, k), (batch, k, n)]
                time = time_us(torch.matmul, shapes, DTYPES[name])
                print(f"matmul,{name},{batch},{m},{n},{k},{time:.2f}", flush=True)
                count -= 1
    kernels: dict[str, tuple[Callable[..., object], int]] = {
        "add": (torch.add, 2),
        "exp": (torch.exp, 1),
        "sum": (partial(torch.sum, dim=1), 1),
    }
    for kind, (kernel, operands) in kernels.items():
        for name, dtype in DTYPES.items():
            for rows in (1, 16, 128, 512, 2048, 8192, 32768):
                time = time_us(kernel, [(rows, 4096)] * operands, dtype)
                print(f"{kind},{name},1,{rows},4096,1,{time:.2f}", flush=True)


if __name__ == "__main__":
    main()
