"""Time `commsat optimize` on one Muon matrix, beside the pass that Inductor has for the same job.

    python benches/optimize_time.py BINARY [JOB ...]

commsat is timed as a whole process, reading included. Inductor's pass is timed alone, on a graph
of the example's shape that is already in memory, and is skipped if PyTorch does not have it.
"""

from __future__ import annotations

import os
import runpy
import statistics
import subprocess
import sys
import time
from pathlib import Path

RUNS = 15
EXAMPLE = Path(__file__).resolve().parent.parent / "examples" / "muon"


def run_commsat(binary: str, job: str) -> tuple[float, float]:
    """Milliseconds of wall time, and the peak resident MB."""
    start = time.perf_counter()
    child = subprocess.Popen([binary, "optimize", job, "-o", os.devnull], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"optimize failed on {job}")
    return (time.perf_counter() - start) * 1e3, usage.ru_maxrss / 1e3


def time_inductor() -> tuple[float, int]:
    """Median milliseconds, and the gathers that the pass leaves."""
    import torch
    import torch.distributed as dist
    from torch._inductor.decomposition import select_decomp_table
    from torch._inductor.fx_passes.decomp_comms import decomp_gram_matrix_all_gather
    from torch.fx.experimental.proxy_tensor import make_fx

    example = runpy.run_path(str(EXAMPLE / "export.py"))
    ranks, store = example["RANKS"], example["FakeStore"]()
    dist.init_process_group("fake", rank=0, world_size=ranks, store=store)
    shards = [torch.empty(example["ROWS"] // ranks, example["COLUMNS"]) for _ in range(3)]
    times = []
    for _ in range(5):
        trace = make_fx(example["MuonStep"](), select_decomp_table(), tracing_mode="fake")
        module = trace(*shards)
        module.graph.eliminate_dead_code()
        start = time.perf_counter()
        module = decomp_gram_matrix_all_gather(module)
        times.append((time.perf_counter() - start) * 1e3)
    return statistics.median(times), sum("all_gather" in str(n.target) for n in module.graph.nodes)


def main() -> None:
    binary, *jobs = sys.argv[1:] or sys.exit(__doc__)
    # Before PyTorch is loaded, since a child starts with its parent's peak memory.
    for job in jobs or [str(EXAMPLE)]:
        times, sizes = zip(*(run_commsat(binary, job) for _ in range(RUNS)), strict=True)
        print(f"commsat, {job}: {statistics.median(times):.1f} ms, {max(sizes):.0f} MB")
    try:
        milliseconds, gathers = time_inductor()
    except ImportError as missing:
        print(f"Inductor's pass: skipped ({missing})")
    else:
        print(f"Inductor's pass alone: {milliseconds:.1f} ms, {gathers} all_gather left")


if __name__ == "__main__":
    main()
