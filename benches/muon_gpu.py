#!/usr/bin/env python3
"""Time one rank's compute in an optimized Muon step beside PyTorch's hand-sharded version.

    benches/muon_gpu.py target/release/commsat [32768x1024 | 32768x1024=JOB ...]

Needs one GPU and PyTorch. Neither side communicates. Both replay a CUDA graph with the L2 cache
flushed, in alternating rounds so that both meet the same clocks.
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

RANKS = 8
STEPS = 5
A, B, C = 3.4445, -4.775, 2.0315
RUNS, ROUNDS = 20, 3
TARGET = 1.0


@dataclass(frozen=True)
class Muon:
    """Nesterov momentum on f32 row shards, Newton-Schulz in bf16, and the weight update."""

    rows: int
    columns: int

    @property
    def rate(self) -> float:
        return float(0.02 * (self.rows / self.columns) ** 0.5)

    def graph(self, *, sharded: bool) -> str:
        """Usually the step gathers, iterates on the whole, and keeps one shard of the result."""

        def total(part: str) -> str:
            return f'all_reduce({part}, op="sum", group=world)' if sharded else part

        start = "ahead" if sharded else "whole"
        own = f"x{STEPS}" if sharded else f"shard(x{STEPS}, dim=0, group=world)"
        shard = f"f32[{self.rows // RANKS}, {self.columns}]"
        lines = [
            f"commsat graph 1\nworld {RANKS}",
            *(f"input {name}: {shard}" for name in ("weight", "grad", "momentum")),
            "average = add(momentum, mul(sub(grad, momentum), 0.05))",
            "ahead = cast(add(grad, mul(sub(average, grad), 0.95)), dtype=bf16)",
            *([] if sharded else ["whole = all_gather(ahead, dim=0, group=world)"]),
            "squares = " + total(f"sum(pow(cast({start}, dtype=f32), 2), dims=[0, 1])"),
            f"x0 = div({start}, add(cast(sqrt(squares), dtype=bf16), 1e-7))",
        ]
        for i in range(STEPS):
            lines += [
                f"g{i} = " + total(f"matmul(transpose(x{i}, perm=[1, 0]), x{i})"),
                f"b{i} = addmm(g{i}, g{i}, g{i}, alpha={C}, beta={B})",
                f"x{i + 1} = addmm(x{i}, x{i}, b{i}, beta={A})",
            ]
        lines += [
            f"own = cast({own}, dtype=f32)",
            f"output sub(mul(weight, 0.998), mul(own, {self.rate})), average",
        ]
        return "\n".join(lines) + "\n"

    def sharded_step(self, weight: Tensor, grad: Tensor, momentum: Tensor) -> tuple[Tensor, Tensor]:
        average = torch.lerp(momentum, grad, 0.05)
        own = newton_schulz(torch.lerp(grad, average, 0.95).bfloat16())
        return torch.add(weight * 0.998, own, alpha=-self.rate), average


def newton_schulz(x: Tensor) -> Tensor:
    """On a shard of rows. The norm and each Gram matrix would be all-reduced."""
    x = x / (x.norm() + 1e-7)
    for _ in range(STEPS):
        gram = x.T @ x
        x = torch.addmm(x, x, torch.addmm(gram, gram, gram, beta=B, alpha=C), beta=A)
    return x


def timer(function: Callable[..., object], *inputs: Tensor) -> Callable[[], float]:
    """Captures the function, and returns one that measures its median time in microseconds."""
    with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
        for _ in range(2):
            function(*inputs)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function(*inputs)
    flush = torch.empty(256 << 20, dtype=torch.uint8, device="cuda")

    def mark() -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        event.record()
        return event

    def measure() -> float:
        time.sleep(1)  # A GPU that is still hot from the last contender runs at lower clocks.
        marks = []
        for _ in range(5 + RUNS):
            flush.zero_()
            start = mark()
            graph.replay()
            marks.append((start, mark(), inputs))
        torch.cuda.synchronize()
        return 1e3 * float(statistics.median(s.elapsed_time(e) for s, e, _ in marks[5:]))

    return measure


def peak_mib(function: Callable[..., object], *inputs: Tensor) -> float:
    """The most memory that a call holds, its inputs included and cuBLAS's workspace not."""
    function(*inputs)
    torch.cuda.reset_peak_memory_stats()
    others = torch.cuda.memory_allocated() - sum(x.nbytes for x in inputs)
    function(*inputs)
    return float((torch.cuda.max_memory_allocated() - others) / 2**20)


def compare(binary: Path, muon: Muon, job: list[str]) -> dict[str, float]:
    """Median microseconds of each contender, and the memory of the two steps."""
    shards = [torch.randn(muon.rows // RANKS, muon.columns, device="cuda") for _ in range(3)]
    step, iteration = timer(muon.sharded_step, *shards), timer(newton_schulz, shards[0].bfloat16())
    command = [str(binary), "bench", *job, "--backend", "cuda", "--compute-only", "--json"]
    rounds = []
    for _ in range(ROUNDS):
        times = {"step": step(), "iteration": iteration()}
        report = json.loads(subprocess.check_output([*command, "--runs", str(RUNS)]))
        rounds.append(times | {side: report[side]["median_us"] for side in ("original", "plan")})
    medians = {name: statistics.median(times[name] for times in rounds) for name in rounds[0]}
    ours, theirs = report["plan"]["arena_bytes"] / 2**20, peak_mib(muon.sharded_step, *shards)
    return medians | {"plan MiB": ours, "step MiB": theirs}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("binary", type=Path)
    parser.add_argument(
        "matrices",
        nargs="*",
        default=["32768x1024", "131072x512", "8192x2048", "14336x4096"],
        help=f"ROWSxCOLUMNS, with =JOB to use an exported {RANKS}-rank job of the same step",
    )
    parser.add_argument(
        "--sharded",
        action="store_true",
        help="time a plan written as PyTorch's version is, which leaves the optimizer out",
    )
    args = parser.parse_intermixed_args()

    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    print(f"Compute only, one rank of {RANKS}, median µs\n")
    columns = ["matrix", "commsat input", "commsat plan", "PyTorch step", "ratio"]
    columns += ["Newton-Schulz alone", "plan, MiB", "PyTorch, MiB"]
    print("|", " | ".join(columns), "|\n|" + " --- |" * len(columns))
    ratios = []
    for matrix in args.matrices:
        size, _, job = matrix.partition("=")
        muon = Muon(*map(int, size.split("x")))
        with tempfile.TemporaryDirectory() as folder:
            gathered, sharded = Path(folder) / "gathered.graph", Path(folder) / "sharded.graph"
            gathered.write_text(muon.graph(sharded=False))
            sharded.write_text(muon.graph(sharded=True))
            plan = ["--plan", str(sharded)] if args.sharded else []
            us = compare(args.binary.resolve(), muon, [job or str(gathered), *plan])
        ratios.append(us["plan"] / us["step"])
        print(
            f"| {size} | {us['original']:.0f} | {us['plan']:.0f} | {us['step']:.0f} "
            f"| {ratios[-1]:.2f} | {us['iteration']:.0f} "
            f"| {us['plan MiB']:.0f} | {us['step MiB']:.0f} |",
            flush=True,
        )
    return int(max(ratios) > TARGET)


if __name__ == "__main__":
    sys.exit(main())
