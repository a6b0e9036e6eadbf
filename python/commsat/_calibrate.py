"""Measures a live job, for machines that neither a preset nor nccl-tests describes."""

from __future__ import annotations

import socket
from pathlib import Path

from commsat._options import StrPath

_SMALLEST_BYTES = 256


def calibrate(path: StrPath, *, largest_bytes: int = 16 << 20) -> Path:
    """Times this job's kernels and collectives, and writes a cluster file. Call it on every rank.

    The first rank of each machine writes `path`, and all write the same figures.
    """
    import torch.distributed as dist

    from commsat._stopwatch import KINDS, Stopwatch

    world = dist.get_world_size()
    hosts = [""] * world
    dist.all_gather_object(hosts, socket.gethostname())
    sizes = [_SMALLEST_BYTES * world]
    while len(sizes) < 2 or sizes[-1] * 4 <= largest_bytes:
        sizes.append(sizes[-1] * 4)

    watch = Stopwatch()
    curves = {kind: [[size, watch.collective_us(kind, size)] for size in sizes] for kind in KINDS}
    per_node = hosts.count(hosts[0])
    text = _cluster_file(watch.gpu(), watch.interference(sizes[-1]), curves, world, per_node)

    path = Path(path)
    try:
        if hosts.index(hosts[dist.get_rank()]) == dist.get_rank():
            path.write_text(text)
    finally:
        dist.barrier()
    return path


def _cluster_file(
    gpu: dict[str, float],
    interference: float,
    curves: dict[str, list[list[float]]],
    world: int,
    per_node: int,
) -> str:
    """The links price the groups that were not timed, as the ring that the gather suggests."""
    (_, latency_us), (size, largest_us) = curves["all_gather"][0], curves["all_gather"][-1]
    rate, hop = size * max(world - 1, 1) / world / largest_us / 1e3, latency_us / world
    by_protocol = f"{{ ll = {hop:.6g}, simple = {hop:.6g} }}"
    lines = ["version = 1", 'name = "calibrated"', f"gpus_per_node = {per_node}"]
    lines += [f"interference = {interference:.2f}"]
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
