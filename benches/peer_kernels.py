#!/usr/bin/env python3
"""Check the kernels that read their peers' memory against PyTorch, and time them beside it.

    benches/peer_kernels.py target/release/commsat [streams] [processes] [norm] [exchange]

The first two are the checks, with the ranks as streams of one process or as processes.

Needs one GPU and PyTorch. The peers' memory is on that GPU too, so no time here is of a wire.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from gpu_timer import timer
from safetensors.torch import load_file, save_file
from torch import Tensor

RANKS = 8
EPS = 1e-5
LIMITS = {"i8": 127, "f8e4m3fn": 448}

Named = dict[str, Tensor]


@dataclass(frozen=True)
class Norm:
    """all_reduce, residual, RMSNorm and bias, and then perhaps smoothing and quantization."""

    tokens: int
    quantized: str | None
    width: int = 8192

    def graph(self, *, stepping: bool = False) -> str:
        """When stepping, each run changes its input and adds its results to running totals."""
        shape, limit = f"[{self.tokens}, {self.width}]", LIMITS.get(self.quantized or "")
        lines = [
            f"commsat graph 1\nworld {RANKS}",
            f"input x: bf16{shape}\ninput residual: bf16{shape}",
            *(f"input {name}: bf16[{self.width}]" for name in ("weight", "bias")),
            f"input smooth: f32[{self.width}]",
            'h = add(all_reduce(x, op="sum", group=world, shots=2), residual)',
            "wide = cast(h, dtype=f32)",
            f"inverse = rsqrt(add(div(sum(mul(wide, wide), dims=[1]), {self.width}), {EPS}))",
            "normed = add(mul(cast(mul(wide, inverse), dtype=bf16), weight), bias)",
        ]
        if limit:
            scaled = "round(div(y, scale))" if self.quantized == "i8" else "div(y, scale)"
            lines += [
                "y = mul(cast(normed, dtype=f32), smooth)",
                f"scale = div(amax(abs(y), dims=[1]), {limit})",
                f"q = cast({scaled}, dtype={self.quantized})\noutput h, q, scale",
            ]
        else:
            lines += ["output h, normed"]
        if stepping:
            value = "mul(cast(q, dtype=f32), scale)" if limit else "cast(normed, dtype=f32)"
            head, tail = "slice(x, dim=1, start=0, end=3)", f"start=3, end={self.width}"
            lines += [
                f"input sums: f32{shape}\ninput values: f32{shape}",
                f"update sums = add(sums, wide)\nupdate values = add(values, {value})",
                f"update x = concat(slice(x, dim=1, {tail}), neg({head}), dim=1)",
            ]
        return "\n".join(lines) + "\n"

    def inputs(self, device: str) -> list[Tensor]:
        """All ranks' `x`, the residual, weight, bias and smoothing scale."""
        shapes = [(RANKS, self.tokens, self.width), (self.tokens, self.width), *[(self.width,)] * 2]
        narrow = [torch.randn(shape, device=device).bfloat16() for shape in shapes]
        return [*narrow, torch.rand(self.width, device=device)]

    def tail(self, total: Tensor, residual: Tensor, *weights: Tensor) -> list[Tensor]:
        weight, bias, smooth = weights
        h = total.bfloat16() + residual
        wide = h.float()
        inverse = torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + EPS)
        normed = (wide * inverse).bfloat16() * weight + bias
        if not self.quantized:
            return [h, normed]
        y = normed.float() * smooth
        scale = y.abs().amax(-1, keepdim=True) / LIMITS[self.quantized]
        if self.quantized == "i8":
            return [h, (y / scale).round().to(torch.int8), scale]
        return [h, (y / scale).to(torch.float8_e4m3fn), scale]

    def whole(self, xs: Tensor, *others: Tensor) -> list[Tensor]:
        return self.tail(xs.float().sum(0), *others)

    def totals(self, steps: int, xs: Tensor, *others: Tensor) -> tuple[Tensor, Tensor]:
        """Of the new residual and of the dequantized output, over all steps."""
        sums, values = torch.zeros(2, self.tokens, self.width, device=xs.device)
        for _ in range(steps):
            in_rank_order = sum(xs[1:].float(), xs[0].float())
            h, out, *scale = self.tail(in_rank_order, *others)
            sums, values = sums + h, values + out.float() * (scale[0] if scale else 1)
            xs = torch.cat([xs[..., 3:], -xs[..., :3]], -1)
        return sums, values


def run(binary: str, graph: str, inputs: list[Named], options: list[str]) -> list[Named]:
    """Each rank's outputs."""
    with tempfile.TemporaryDirectory() as name:
        folder, files = Path(name), [f"rank{rank}.safetensors" for rank in range(len(inputs))]
        (folder / "job.graph").write_text(graph)
        for file, tensors in zip(files, inputs, strict=True):
            save_file(tensors, folder / file)
        command = [binary, "run", "job.graph", "--inputs", ".", "--outputs", "out"]
        subprocess.run([*command, "--backend", "cuda", *options], cwd=folder, check=True)
        return [load_file(folder / "out" / file) for file in files]


def check_norm(binary: str, norm: Norm, shots: int, steps: int, options: list[str]) -> bool:
    """The residual must have PyTorch's bits, and all ranks the same bits of everything."""
    inputs = norm.inputs("cuda")
    sums, values = (total.cpu() for total in norm.totals(steps, *inputs))
    graph = norm.graph(stepping=True).replace("shots=2", f"shots={shots}")
    shared = dict(zip(("residual", "weight", "bias", "smooth"), inputs[1:], strict=True))
    shared |= {"sums": torch.zeros_like(sums), "values": torch.zeros_like(values)}
    ranks = run(
        binary, graph, [shared | {"x": x} for x in inputs[0]], [f"--steps={steps}", *options]
    )
    same = all(
        torch.equal(rank[key], ranks[0][key]) for rank in ranks for key in ("sums", "values")
    )
    exact = torch.equal(ranks[0]["sums"], sums)
    # In the worst row, against the length of one step's row, so that a single stale step shows.
    error = float((ranks[0]["values"] - values).norm(dim=1).max() / norm.width**0.5)
    cells = [norm.quantized or "bf16", shots, steps, " ".join(options), same, exact, f"{error:.1e}"]
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    return same and exact and error < 0.1


def check_exchange(binary: str, ranks: int, options: list[str]) -> bool:
    """Rows go to random ranks, and each rank sends none to one of them."""
    rows, capacity = 256, 256 * ranks
    graph = f"""commsat graph 1
world {ranks}
input x: bf16[{rows}, 7168]
input send: i64[{ranks}]
receive = all_to_all(send, split_dim=0, concat_dim=0, group=world, shots=1)
output receive, all_to_all_vdev(x, send, receive, capacity={capacity}, group=world)
"""
    xs = torch.randn(ranks, rows, 7168).bfloat16()
    targets = (torch.randint(ranks - 1, (ranks, rows)) + torch.randint(ranks, (ranks, 1))) % ranks
    splits = torch.stack([each.bincount(minlength=ranks) for each in targets])
    inputs = [{"x": x, "send": send} for x, send in zip(xs, splits, strict=True)]
    parts = [x.split(send.tolist()) for x, send in zip(xs, splits, strict=True)]
    exact = True
    for rank, outputs in enumerate(run(binary, graph, inputs, options)):
        arrived = torch.cat([sent[rank] for sent in parts])
        padded = torch.nn.functional.pad(arrived, (0, 0, 0, capacity - len(arrived)))
        exact &= outputs["out0"].equal(splits[:, rank]) and outputs["out1"].equal(padded)
    print(f"exchanges among {ranks} ranks {options}: {'exact' if exact else 'WRONG'}", flush=True)
    return exact


def check_all(binary: str, options: list[str], replays: int) -> bool:
    print("| output | shots | steps | options | ranks agree | residual exact | error of a row |")
    ways = [
        (2, 1, options),
        (1, replays, [*options, "--replay"]),
        (2, replays, [*options, "--replay"]),
    ]
    norms = [Norm(128, output) for output in (None, *LIMITS)]
    passed = [check_norm(binary, norm, *way) for norm in norms for way in ways]
    passed += [check_exchange(binary, ranks, options) for ranks in (2, 4, 8)]
    return all(passed)


def bench(binary: str, graph: str, *options: str) -> float:
    with tempfile.NamedTemporaryFile("w", suffix=".graph") as file:
        file.write(graph)
        file.flush()
        command = [binary, "bench", file.name, "--plan", file.name, "--backend", "cuda", "--json"]
        return float(json.loads(subprocess.check_output([*command, *options]))["plan"]["median_us"])


def copy_rate() -> float:
    """Bytes read and written in a microsecond."""
    source = torch.randn(32768, 7168, device="cuda").bfloat16()
    return float(2 * source.nbytes / timer(torch.empty_like(source).copy_, source)())


def time_norm(binary: str, rate: float) -> None:
    print("| tokens | commsat | `torch.compile` | ratio | memory floor |")
    for tokens in (128, 4096):
        norm = Norm(tokens, "i8")
        theirs = timer(torch.compile(norm.whole, dynamic=False), *norm.inputs("cuda"))()
        ours = bench(binary, norm.graph(), "--compute-only")
        floor = tokens * norm.width * (2 * RANKS + 5) / rate
        print(f"| {tokens} | {ours:.1f} | {theirs:.1f} | {theirs / ours:.2f} | {floor:.1f} |")


def exchange_graph(ranks: int, rows: int = 32768, width: int = 7168) -> str:
    """Uneven splits, made on the device, by which each rank receives as many rows as it sends."""
    mean = rows // ranks
    spread = f"mul(sub(mul(turn, 2), {ranks - 1}), {mean // 16})"
    own = "{" + ", ".join(map(str, range(ranks))) + "}"
    return f"""commsat graph 1
world {ranks}
input x: bf16[{rows}, {width}]
turn = remainder(add(iota(size={ranks}), {own}), {ranks})
splits = add({spread}, {mean})
output all_to_all_vdev(x, splits, splits, capacity={rows}, group=world)
"""


def time_exchange(binary: str, rate: float) -> None:
    print("| ranks on the GPU | commsat | PyTorch's copy of as much | share of its rate |")
    for ranks in (1, RANKS):
        ours = bench(binary, exchange_graph(ranks), "--streams")
        copy = ranks * 2 * 32768 * 7168 * 2 / rate
        print(f"| {ranks} | {ours:.0f} | {copy:.0f} | {copy / ours:.0%} |", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("binary", type=Path)
    parser.add_argument("parts", nargs="*", default=["streams", "processes", "norm", "exchange"])
    parser.add_argument("--replays", type=int, default=1000)
    args = parser.parse_args()
    binary, rate = str(args.binary.resolve()), copy_rate()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, times in median µs")
    if "norm" in args.parts:
        time_norm(binary, rate)
    if "exchange" in args.parts:
        time_exchange(binary, rate)
    ways = {"streams": ["--streams"], "processes": []}
    passed = [check_all(binary, ways[way], args.replays) for way in ways if way in args.parts]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
