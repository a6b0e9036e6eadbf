"""Measures a live job, for machines that neither a preset nor nccl-tests describes."""

from __future__ import annotations

import functools
import socket
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from commsat._options import StrPath

_RUNS = 7
_SMALLEST_BYTES = 256


def calibrate(path: StrPath, *, largest_bytes: int = 16 << 20) -> Path:
    """Times this job's kernels and collectives, and writes a cluster file. Call it on every rank.

    The first rank of each machine writes `path`, and all write the same figures.
    """
    import torch
    import torch.distributed as dist

    on_gpu = "nccl" in dist.get_backend()
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    world, c10d = dist.get_world_size(), torch.ops._c10d_functional
    group, hosts = dist.group.WORLD.group_name, [""] * world
    dist.all_gather_object(hosts, socket.gethostname())

    def timed(work: Callable[[], Any], repeats: int = 1) -> float:
        """Median microseconds, on the slowest rank, with all ranks working at once."""
        times = []
        dist.barrier()
        for _ in range(_RUNS + 1):
            start = time.perf_counter()
            for _ in range(repeats):
                work()
            if on_gpu:
                torch.cuda.synchronize()
            times.append((time.perf_counter() - start) * 1e6 / repeats)
        slowest = torch.tensor(statistics.median(times[1:]), device=device)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        return float(slowest)

    def tflops(dtype: torch.dtype) -> float:
        side = 4096 if on_gpu else 512
        x = torch.randn(side, side, device=device).to(dtype)
        return 2 * side**3 / timed(lambda: x @ x) / 1e6

    def collective(kind: str, x: torch.Tensor) -> None:
        if kind == "all_reduce":
            launched = c10d.all_reduce(x, "sum", group)
        elif kind == "all_gather":
            launched = c10d.all_gather_into_tensor(x[: len(x) // world], world, group)
        elif kind == "reduce_scatter":
            launched = c10d.reduce_scatter_tensor(x, "sum", world, group)
        else:
            splits = [len(x) // world] * world
            launched = c10d.all_to_all_single(x, splits, splits, group)
        c10d.wait_tensor(launched)

    tiny, large = (
        torch.zeros(1, device=device),
        torch.zeros(1 << (26 if on_gpu else 22), device=device),
    )
    launch_us = timed(tiny.neg, repeats=100)
    gpu = {
        "processors": torch.cuda.get_device_properties(device).multi_processor_count
        if on_gpu
        else 1,
        "launch_us": launch_us,
        "matmul_start_us": launch_us,
        "memory_gb_per_s": 2 * large.nbytes / timed(large.neg_) / 1e3,
        "tensor_tflops": tflops(torch.bfloat16),
        "scalar_tflops": tflops(torch.float32),
    }
    sizes = [_SMALLEST_BYTES * world]
    while len(sizes) < 2 or sizes[-1] * 4 <= largest_bytes:
        sizes.append(sizes[-1] * 4)
    curves = {}
    for kind in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all"):
        calls = (functools.partial(collective, kind, tiny.new_zeros(size // 4)) for size in sizes)
        curves[kind] = [[size, timed(call, 4)] for size, call in zip(sizes, calls, strict=True)]

    path = Path(path)
    try:
        if hosts.index(hosts[dist.get_rank()]) == dist.get_rank():
            path.write_text(_cluster_file(gpu, curves, world, hosts.count(hosts[0])))
    finally:
        dist.barrier()
    return path


def _cluster_file(
    gpu: dict[str, float], curves: dict[str, list[list[float]]], world: int, per_node: int
) -> str:
    """The links price the groups that were not timed, as the ring that the gather suggests."""
    (_, latency_us), (size, largest_us) = curves["all_gather"][0], curves["all_gather"][-1]
    rate, hop = size * max(world - 1, 1) / world / largest_us / 1e3, latency_us / world
    by_protocol = f"{{ ll = {hop:.6g}, simple = {hop:.6g} }}"
    lines = ["version = 1", 'name = "calibrated"', f"gpus_per_node = {per_node}"]
    lines += [f"start_us = {by_protocol}", "", "[gpu]", *(f"{k} = {v:.6g}" for k, v in gpu.items())]
    for link in ("link", "network"):
        lines += ["", f"[{link}]", f"gb_per_s = {rate:.6g}", f"ll_gb_per_s = {rate:.6g}"]
        lines += [
            f"message_us = {hop:.6g}",
            f"ring_hop_us = {by_protocol}",
            f"tree_hop_us = {by_protocol}",
        ]
    for kind, points in curves.items():
        lines += ["", "[[measured]]", f'kind = "{kind}"', f"ranks = {world}"]
        lines += [
            f"nodes = {-(-world // per_node)}",
            f"points = {[[n, round(us, 1)] for n, us in points]}",
        ]
    return "\n".join(lines) + "\n"
