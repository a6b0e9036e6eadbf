#!/usr/bin/env python3
"""Time commsat's symmetric products beside cuBLAS's whole ones, and quack's if it is installed.

    benches/symmetric_products.py target/release/commsat [BATCHxSIDExDEPTH ...] [--tall] [--square]

Needs one GPU and PyTorch. All replay a CUDA graph with the L2 cache flushed.
"""

from __future__ import annotations

import argparse
import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from gpu_timer import timer
from peer_kernels import bench
from torch import Tensor

SHAPES = [
    *(f"{batch}x{side}x{side}" for side in (1024, 2048, 4096, 8192) for batch in (1, 8)),
    *("32x1024x1024", "2x1024x4096", "3x2048x8192", "3x4096x14336", "1x1024x32768"),
]
PEAK_SIDE = 8192
B, C = -4.775, 2.0315

# Takes two factors and an addend, which is scaled as in a Newton-Schulz step.
Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def by_cublas(a: Tensor, b: Tensor, addend: Tensor | None) -> Tensor:
    return a @ b if addend is None else torch.baddbmm(addend, a, b, alpha=C, beta=B)


def by_quack(a: Tensor, b: Tensor, addend: Tensor | None) -> Tensor:
    product: Callable[..., Tensor] = importlib.import_module("quack.gemm_interface").gemm_symmetric
    return product(a, b) if addend is None else product(a, b, addend, alpha=C, beta=B)


@dataclass(frozen=True)
class Gram:
    """G = XXᵀ in bf16, or XᵀX if X is tall, and then perhaps bG + cG²."""

    batch: int
    side: int
    depth: int
    tall: bool = False
    square: bool = False

    @property
    def shape(self) -> list[int]:
        return [self.batch, *((self.depth, self.side) if self.tall else (self.side, self.depth))]

    @property
    def flops(self) -> int:
        """Of one triangle of each product."""
        return self.batch * self.side * (self.side + 1) * (self.depth + self.square * self.side)

    def graph(self) -> str:
        return f"""commsat graph 1
world 1
input x: bf16{self.shape}
t = transpose(x, perm=[0, 2, 1])
g = matmul({"t, x" if self.tall else "x, t"})
output {f"addmm(g, g, g, alpha={C}, beta={B})" if self.square else "g"}
"""

    def microseconds(self, product: Product) -> float:
        def compute(x: Tensor) -> Tensor:
            gram = product(x.mT, x, None) if self.tall else product(x, x.mT, None)
            return product(gram, gram, gram) if self.square else gram

        return timer(compute, torch.randn(self.shape, device="cuda").bfloat16())()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("binary", type=Path)
    parser.add_argument("shapes", nargs="*", default=SHAPES)
    parser.add_argument("--tall", action="store_true", help="time XᵀX, and not XXᵀ")
    parser.add_argument("--square", action="store_true", help="go on to bG + cG², as Muon does")
    args = parser.parse_intermixed_args()
    peers: dict[str, Product] = {"cuBLAS": by_cublas}
    if importlib.util.find_spec("quack"):
        peers["quack"] = by_quack

    peak = 2 * PEAK_SIDE**3 / Gram(1, PEAK_SIDE, PEAK_SIDE).microseconds(by_cublas)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, times in median µs")
    print(f"The peak is cuBLAS's {peak / 1e6:.0f} TFLOP/s at a side of {PEAK_SIDE}\n")
    columns = ["batch", "side", "depth", "commsat", *peers, "share of the peak"]
    print("|", " | ".join(columns), "|\n|" + " --: |" * len(columns))
    for shape in args.shapes:
        batch, side, depth = map(int, shape.split("x"))
        gram = Gram(batch, side, depth, args.tall, args.square)
        times = [bench(str(args.binary.resolve()), gram.graph(), "--compute-only")]
        times += [gram.microseconds(product) for product in peers.values()]
        cells = " | ".join(f"{time:.1f}" for time in times)
        share = gram.flops / times[0] / peak
        print(f"| {batch} | {side} | {depth} | {cells} | {share:.0%} |", flush=True)


if __name__ == "__main__":
    main()
