"""Measures a live job, for machines that neither a preset nor nccl-tests describes."""

from __future__ import annotations

import itertools
import math
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from commsat._options import StrPath

if TYPE_CHECKING:
    import torch
    from torch.distributed import ProcessGroup

    from commsat._stopwatch import Stopwatch

SMALLEST_SHARE = 256
"""The bytes for each rank in the smallest collective that is timed."""

_SECONDS_FOR_A_FIGURE = 0.25
# Ranks in step, as they are here, never wait for each other. In a job they do, which overlap hides.
_MOST_INTERFERENCE = 0.9

Curve = list[tuple[int, float]]
"""Bytes and microseconds, in rising order."""


def calibrate(path: StrPath, *, largest_bytes: int = 16 << 20) -> Path:
    """Times this job's kernels and collectives, and writes a cluster file. Call it on every rank.

    The first rank of each machine writes `path`, and all write the same figures.
    """
    import torch.distributed as dist

    from commsat._plan import helper
    from commsat._stopwatch import Stopwatch, scratch

    world = dist.get_world_size()
    hosts = [""] * world
    dist.all_gather_object(hosts, socket.gethostname())
    per_node = ranks_per_node(hosts)
    node = [dist.new_subgroups(per_node)[0]] if 1 < per_node < world else []
    sizes = [SMALLEST_SHARE * world]
    while len(sizes) < 2 or sizes[-1] * 4 <= largest_bytes:
        sizes.append(sizes[-1] * 4)

    memory = scratch(helper("_device")(None), sizes[-1])
    watch = Stopwatch(dist.group.WORLD, memory, _SECONDS_FOR_A_FIGURE)
    text = cluster_file(watch, per_node, dict.fromkeys([*node, dist.group.WORLD], sizes))

    path = Path(path)
    try:
        if hosts.index(hosts[dist.get_rank()]) == dist.get_rank():
            path.write_text(text)
    finally:
        dist.barrier()
    for group in node:
        dist.destroy_process_group(group)
    return path


def ranks_per_node(hosts: Sequence[str]) -> int:
    """A cluster's nodes are alike and filled in order, so an irregular job gets smaller ones."""
    return math.gcd(*(len(list(run)) for _, run in itertools.groupby(hosts)))


def library(group: ProcessGroup, device: torch.device) -> str:
    """What runs the group's collectives on `device`, such as `nccl`."""
    import torch.distributed as dist

    pairs = (pair.partition(":") for pair in dist.get_backend_config(group).split(","))
    return next((name for kind, _, name in pairs if kind == device.type), "")


def cluster_file(
    watch: Stopwatch, per_node: int, sizes: Mapping[ProcessGroup, Sequence[int]]
) -> str:
    """Times each group at its `sizes`: this rank's node if that is a part, and then all ranks."""
    from commsat._stopwatch import KINDS

    curves = {
        (kind, group.size()): _curve(watch, kind, group, each)
        for group, each in sizes.items()
        for kind in KINDS
    }
    world = watch.everyone.size()
    gather = curves["all_gather", world]
    interference = min(watch.interference(*gather[-1]), _MOST_INTERFERENCE)
    link, network = _links(curves.get(("all_gather", per_node)), gather, per_node, world)

    lines = ["version = 1", 'name = "calibrated"', f"gpus_per_node = {per_node}"]
    lines += [f"interference = {interference:.2f}", f"start_us = {_by_protocol(link.hop_us)}"]
    lines += ['library = "gloo"'] * (library(watch.everyone, watch.device) == "gloo")
    lines += ["", "[gpu]", *(f"{name} = {figure:.6g}" for name, figure in watch.gpu().items())]
    lines += ["symmetric_kernel = true"] * watch.is_hopper()
    for name, (rate, hop_us) in {"link": link, "network": network}.items():
        lines += ["", f"[{name}]", f"gb_per_s = {rate:.6g}", f"ll_gb_per_s = {rate:.6g}"]
        lines += [f"message_us = {link.hop_us:.6g}"]
        lines += [f"{way}_hop_us = {_by_protocol(hop_us)}" for way in ("ring", "tree")]
    for (kind, ranks), curve in curves.items():
        lines += ["", "[[measured]]", f'kind = "{kind}"', f"ranks = {ranks}"]
        lines += [f"nodes = {ranks // per_node}"]
        lines += [f"points = {[[size, round(time_us, 1)] for size, time_us in curve]}"]
    return "\n".join(lines) + "\n"


def _curve(watch: Stopwatch, kind: str, group: ProcessGroup, sizes: Sequence[int]) -> Curve:
    """The largest goes first, to use up the burst that a wire of limited rate allows."""
    timed = {size: watch.collective_us(kind, size, group) for size in reversed(sizes)}
    latency_us = timed[sizes[0]][0]
    curve = [(sizes[-1], timed[sizes[-1]][1])]
    for size in sizes[-2::-1]:
        (quick_us, median_us), (larger, larger_us) = timed[size], curve[0]
        # Such a wire also hides the latency, which would make it seem free to cut a message up.
        share = (size - sizes[0]) / (larger - sizes[0])
        least_us = min(latency_us + share * (larger_us - latency_us), latency_us + median_us)
        curve.insert(0, (size, min(max(quick_us, least_us), larger_us)))
    return curve


class _Link(NamedTuple):
    gb_per_s: float
    hop_us: float


def _links(within: Curve | None, across: Curve, per_node: int, world: int) -> tuple[_Link, _Link]:
    """The link and the network that the gathers suggest, for the groups that were not timed."""
    ring = _ring(across, world)
    if within is None or per_node == world:
        return ring, ring
    link, nodes = _ring(within, per_node), world // per_node
    crossings_us = across[0][1] - (world - nodes + 1) * link.hop_us
    return link, _Link(ring.gb_per_s / per_node, max(crossings_us / (nodes - 1), link.hop_us))


def _ring(gather: Curve, ranks: int) -> _Link:
    """A gather takes a start, a hop for each other rank, and the time of their bytes."""
    (_, latency_us), (size, largest_us) = gather[0], gather[-1]
    transfer_us = max(largest_us - latency_us, largest_us / 4)
    return _Link(size * max(ranks - 1, 1) / ranks / transfer_us / 1e3, latency_us / ranks)


def _by_protocol(time_us: float) -> str:
    return f"{{ ll = {time_us:.6g}, simple = {time_us:.6g} }}"
