"""Optimize Muon steps with commsat and with the pass that Inductor has for them.

    python benches/beside_inductor.py BINARY [FOLDER]

Prints the gain that commsat's cost model predicts for each one's plan, and how long each takes.
commsat is timed as a whole process, reading included, and the pass alone, on a graph in memory.
Needs PyTorch 2.16 but no GPU. The traced jobs are kept in FOLDER, if one is given.
"""

from __future__ import annotations

import gzip
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from measure import measure

Shapes = list[tuple[int, int]]
LLAMA_LAYER = [(4096, 4096), (1024, 4096), (1024, 4096), (4096, 4096)]
LLAMA_LAYER += [(14336, 4096), (14336, 4096), (4096, 14336)]
CASES: dict[str, Shapes] = {
    "32768 × 1024": [(32768, 1024)],
    "14336 × 4096": [(14336, 4096)],
    "8192 × 2048": [(8192, 2048)],
    "Llama-3-8B": LLAMA_LAYER * 32,
}
CLUSTERS = [("h100-sxm", 8), ("a100-sxm", 8), ("h100-sxm", 64), ("a100-sxm", 64)]
# The other ranks are inferred from these.
TRACED = (0, 1)


def trace(shapes: Shapes, ranks: int, rank: int, folder: Path) -> float:
    """Dumps a rank's graph before and after the pass, and returns the pass's milliseconds."""
    import torch
    import torch.distributed as dist
    import torch.distributed._functional_collectives as fc
    from torch._inductor.decomposition import select_decomp_table
    from torch._inductor.fx_passes.decomp_comms import decomp_gram_matrix_all_gather
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.optim._muon import _zeropower_via_newtonschulz
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def step(*state: torch.Tensor) -> list[torch.Tensor]:
        results = []
        for weight, grad, momentum in zip(state[::3], state[1::3], state[2::3], strict=True):
            momentum = momentum.lerp(grad, 0.05)
            whole = fc.all_gather_single(grad.lerp(momentum, 0.95).bfloat16(), 0, "0")
            whole = _zeropower_via_newtonschulz(whole, (3.4445, -4.775, 2.0315), 5, 1e-7)
            results += [(weight * 0.998).add(whole.chunk(ranks)[rank], alpha=-0.02), momentum]
        return results

    def dump(module: torch.fx.GraphModule, side: str) -> None:
        module.graph.eliminate_dead_code()
        text = module.print_readable(print_output=False)
        (folder / side / f"rank{rank}.txt.gz").write_bytes(gzip.compress(text.encode()))

    dist.init_process_group("fake", rank=rank, world_size=ranks, store=FakeStore())
    state = [torch.empty(m // ranks, n, device="meta") for m, n in shapes for _ in range(3)]
    module = make_fx(step, select_decomp_table(), tracing_mode="fake")(*state)
    dump(module, "input")
    start = time.perf_counter()
    module = decomp_gram_matrix_all_gather(module)
    milliseconds = (time.perf_counter() - start) * 1e3
    dump(module, "inductor")
    dist.destroy_process_group()
    return milliseconds


def write_jobs(shapes: Shapes, ranks: int, folder: Path) -> None:
    graphs = {str(rank): f"rank{rank}.txt.gz" for rank in TRACED}
    job = {"world_size": ranks, "graphs": graphs, "groups": {"0": list(range(ranks))}}
    for side in ("input", "inductor"):
        (folder / side).mkdir(parents=True, exist_ok=True)
        (folder / side / "job.json").write_text(json.dumps(job))
    # In another process, since commsat's would start with the peak memory of this one.
    with ProcessPoolExecutor(1) as pool:
        times = [pool.submit(trace, shapes, ranks, rank, folder).result() for rank in TRACED]
    (folder / "pass_ms").write_text(str(min(times)))


def report(binary: str, job: Path, cluster: str, *options: str) -> Any:
    with tempfile.NamedTemporaryFile() as file:
        command = [binary, "optimize", str(job), "--cluster", cluster, "--report", file.name]
        subprocess.run([*command, *options], check=True, stdout=subprocess.DEVNULL)
        return json.loads(Path(file.name).read_text())


def gains(binary: str, folder: Path, cluster: str) -> str:
    ours = report(binary, folder / "input", cluster)
    bold = report(binary, folder / "input", cluster, "--numerics", "aggressive")
    theirs = report(binary, folder / "inductor", cluster, "--no-default-rules")
    sides = [theirs["before"], theirs["after"], ours["after"], bold["after"]]
    before = ours["before"]["time_us"]
    speedups = " | ".join(f"{before / side['time_us']:.2f}" for side in sides)
    return f"{before / 1e3:.2f} | {speedups}"


def main(binary: str, root: Path) -> None:
    def job(case: str, ranks: int) -> Path:
        folder = root / f"{case.replace(' × ', 'x')}_{ranks}"
        if not (folder / "pass_ms").exists():
            write_jobs(CASES[case], ranks, folder)
        return folder

    print("| matrices | cluster | input, ms | Inductor | scheduled | commsat | aggressive |")
    for case in CASES:
        for cluster, ranks in CLUSTERS:
            row = gains(binary, job(case, ranks), cluster)
            print(f"| {case} | {ranks} × `{cluster}` | {row} |", flush=True)
    print("\n| matrices | commsat | Inductor's pass alone |")
    for case in CASES:
        theirs = float((job(case, 8) / "pass_ms").read_text())
        print(f"| {case} | {measure(binary, job(case, 8) / 'input')} | {theirs:.0f} ms |")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], Path([*sys.argv[2:], scratch][0]))
