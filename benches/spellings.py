"""Predicts one optimizer step in each of the ways that people parallelize it.

    python benches/spellings.py [--optimizers muon] [--ranks 8] [--cases layer] [--keep FOLDER]

A plan should not depend on the spelling, so each row should hold nearly equal times.
"""

from __future__ import annotations

import argparse
import itertools
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import commsat
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.optim._muon import _zeropower_via_newtonschulz

COEFFICIENTS = 3.4445, -4.775, 2.0315


def muon(g: Tensor) -> Tensor:
    if g.ndim == 2:
        return _zeropower_via_newtonschulz(g, COEFFICIENTS, 5, 1e-7).to(g.dtype)
    a, b, c = COEFFICIENTS
    x = g.bfloat16()
    x = x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = a * x + (b * gram + c * (gram @ gram)) @ x
    return x.to(g.dtype)


def sharded_muon(g: Tensor, rows: int, mesh: DeviceMesh) -> Tensor:
    a, b, c = COEFFICIENTS
    is_wide = rows < g.shape[-1]
    x = exchanged(g.bfloat16(), mesh).mT if is_wide else g.bfloat16()
    squares = total(x.float().square().sum((-2, -1), keepdim=True), mesh)
    x = x / squares.sqrt().bfloat16().clamp(min=1e-7)
    for _ in range(5):
        gram = total(x.mT @ x, mesh)
        x = a * x + x @ (b * gram + c * (gram @ gram))
    return (exchanged(x, mesh).mT if is_wide else x).to(g.dtype)


def inverse_fourth_root(a: Tensor) -> Tensor:
    """The coupled Newton iteration."""
    if isinstance(a, DTensor):
        a = a.redistribute(placements=[Replicate()] * a.device_mesh.ndim)
    eye = torch.eye(a.shape[-1], device=a.device)
    scale = a.square().sum((-2, -1), keepdim=True).sqrt()
    m, root = a / scale, eye * scale**-0.25
    for _ in range(4):
        step = 1.25 * eye - 0.25 * m
        square = step @ step
        m, root = square @ square @ m, root @ step
    return root


def shampoo(g: Tensor) -> Tensor:
    return inverse_fourth_root(g @ g.mT) @ g @ inverse_fourth_root(g.mT @ g)


def sharded_shampoo(g: Tensor, rows: int, mesh: DeviceMesh) -> Tensor:
    columns = exchanged(g, mesh)
    left = inverse_fourth_root(total(columns @ columns.mT, mesh))
    return exchanged((left @ columns).mT, mesh).mT @ inverse_fourth_root(total(g.mT @ g, mesh))


def adafactor(g: Tensor) -> Tensor:
    squares = g.square() + 1e-30
    rows, columns = squares.mean(-1, keepdim=True), squares.mean(-2, keepdim=True)
    update = g * (rows / rows.mean(-2, keepdim=True)).rsqrt() * columns.rsqrt()
    return update / update.square().mean((-2, -1), keepdim=True).sqrt().clamp(min=1)


def sharded_adafactor(g: Tensor, height: int, mesh: DeviceMesh) -> Tensor:
    def mean(x: Tensor) -> Tensor:
        return total(x.sum(-2, keepdim=True), mesh) / height

    squares = g.square() + 1e-30
    rows = squares.mean(-1, keepdim=True)
    update = g * (rows / mean(rows)).rsqrt() * mean(squares).rsqrt()
    return update / mean(update.square().mean(-1, keepdim=True)).sqrt().clamp(min=1)


def normalized_sgd(g: Tensor) -> Tensor:
    """SinkGD, which normalizes rows and columns in turn."""
    for dim in (-1, -2) * 3:
        g = g * (g.square().sum(dim, keepdim=True) + 1e-12).rsqrt()
    return g


def sharded_normalized_sgd(g: Tensor, rows: int, mesh: DeviceMesh) -> Tensor:
    for _ in range(3):
        g = g * (g.square().sum(-1, keepdim=True) + 1e-12).rsqrt()
        g = g * (total(g.square().sum(-2, keepdim=True), mesh) + 1e-12).rsqrt()
    return g


def total(x: Tensor, mesh: DeviceMesh) -> Tensor:
    return funcol.all_reduce(x, "sum", mesh)


def exchanged(x: Tensor, mesh: DeviceMesh, split: int = -1, join: int = -2) -> Tensor:
    """Gives each rank its chunk of `split` from every rank, joined along `join`."""
    chunks = x.unflatten(split, (mesh.size(), -1)).movedim(split % x.ndim, 0).contiguous()
    arrived = funcol.all_to_all_single(chunks, None, None, mesh)
    return arrived.movedim(0, join % x.ndim).flatten(join % x.ndim, join % x.ndim + 1)


@dataclass
class Optimizer:
    whole: Callable[[Tensor], Tensor]
    sharded: Callable[[Tensor, int, DeviceMesh], Tensor]


def gathered(optimizer: Optimizer, grads: list[DTensor]) -> list[Tensor]:
    return [own_part(optimizer.whole(g.full_tensor()), g) for g in grads]


def on_dtensors(optimizer: Optimizer, grads: list[DTensor]) -> list[Tensor]:
    with implicit_replication():
        return [optimizer.whole(g).redistribute(placements=g.placements).to_local() for g in grads]


def sharded(optimizer: Optimizer, grads: list[DTensor]) -> list[Tensor]:
    return [optimizer.sharded(g.to_local(), g.shape[-2], g.device_mesh) for g in grads]


def by_exchange(optimizer: Optimizer, grads: list[DTensor]) -> list[Tensor]:
    """One all_to_all gives each rank a whole matrix, and another returns the updates."""
    mesh, updates = grads[0].device_mesh, []
    for _, alike in itertools.groupby(grads, lambda g: g.shape):
        shards = [g.to_local() for g in alike]
        for start in range(0, len(shards), mesh.size()):
            batch = shards[start : start + mesh.size()]
            padded = batch + [torch.ones_like(batch[0])] * (mesh.size() - len(batch))
            own = optimizer.whole(exchanged(torch.stack(padded), mesh, 0, -2)[0])
            updates += exchanged(own[None], mesh, -2, 0).unbind()[: len(batch)]
    return updates


def by_broadcast(optimizer: Optimizer, grads: list[DTensor]) -> list[Tensor]:
    """The ranks take turns to own a gathered matrix, and the owner broadcasts its update."""
    wholes, world = [g.full_tensor() for g in grads], dist.get_world_size()
    own = [optimizer.whole(x) if i % world == dist.get_rank() else x for i, x in enumerate(wholes)]
    updates = [
        funcol.broadcast(x.contiguous(), i % world, dist.group.WORLD) for i, x in enumerate(own)
    ]
    return [own_part(update, g) for update, g in zip(updates, grads, strict=True)]


def own_part(whole: Tensor, like: DTensor) -> Tensor:
    return distribute_tensor(
        whole, like.device_mesh, like.placements, src_data_rank=None
    ).to_local()


OPTIMIZERS = {
    "muon": Optimizer(muon, sharded_muon),
    "shampoo": Optimizer(shampoo, sharded_shampoo),
    "adafactor": Optimizer(adafactor, sharded_adafactor),
    "sinkgd": Optimizer(normalized_sgd, sharded_normalized_sgd),
}
Spelling = Callable[[Optimizer, list[DTensor]], list[Tensor]]
SPELLINGS: list[Spelling] = [gathered, on_dtensors, sharded, by_exchange, by_broadcast]


@dataclass
class Case:
    shapes: Sequence[tuple[int, ...]]
    spellings: Sequence[Spelling]
    clips: bool = False
    columns: int = 1
    """The size of a second mesh dimension, which shards the columns."""


CASES = {
    "layer": Case([(4096, 4096)] * 4 + [(14336, 4096)] * 2 + [(4096, 14336)], SPELLINGS),
    "uneven": Case([(4099, 4096)] * 7 + [(14337, 4096)], [gathered, on_dtensors, by_broadcast]),
    "mesh": Case([(4096, 4096)] * 7 + [(14336, 4096)], [gathered, on_dtensors], columns=2),
    "experts": Case([(16, 2048, 2048)] * 2, SPELLINGS[:4]),
    "clipped": Case([(4096, 4096)] * 7 + [(14336, 4096)], SPELLINGS[:4], clips=True),
}


def capture(optimizer: Optimizer, spelling: Spelling, case: Case, world: int, folder: Path) -> Path:
    def arguments() -> tuple[list[DTensor], list[DTensor]]:
        sizes = (world,) if case.columns == 1 else (world // case.columns, case.columns)
        mesh = init_device_mesh("cpu", sizes)

        def matrix(shape: tuple[int, ...]) -> DTensor:
            placements = [Shard(len(shape) - 2 + axis) for axis in range(mesh.ndim)]
            whole = torch.empty(shape, device="meta")
            return distribute_tensor(whole, mesh, placements, src_data_rank=None)

        return [*map(matrix, case.shapes)], [*map(matrix, case.shapes)]

    def step(weights: list[DTensor], grads: list[DTensor]) -> list[Tensor]:
        if case.clips:
            norm = torch.nn.utils.get_total_norm(grads, foreach=False).full_tensor()
            scale = (1 / (norm + 1e-6)).clamp(max=1)
            with implicit_replication():
                grads = [g * scale for g in grads]
        updates = spelling(optimizer, grads)
        return [w.to_local() - 0.02 * u for w, u in zip(weights, updates, strict=True)]

    # Where the ranks run one program on equal shapes, two of them show the rest.
    ranks_differ = spelling is by_broadcast or case.columns > 1 or case.shapes[0][-2] % world
    ranks = None if ranks_differ else [0, 1]
    return commsat.capture(step, arguments, folder, world_size=world, ranks=ranks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=OPTIMIZERS)
    parser.add_argument("--ranks", nargs="+", type=int, default=[2, 8, 64])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=["layer"])
    parser.add_argument("--keep", type=Path, help="keep the traced jobs here, and reuse them")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for case, name, world in itertools.product(given.cases, given.optimizers, given.ranks):
            times = {}
            for spelling in CASES[case].spellings:
                job = (given.keep or Path(scratch)) / f"{case}_{name}_{world}_{spelling.__name__}"
                if not job.exists():
                    capture(OPTIMIZERS[name], spelling, CASES[case], world, job)
                report = commsat.optimize(job).report
                times[spelling.__name__] = [report[x]["time_us"] / 1e3 for x in ("before", "after")]
            after = [ms for _, ms in times.values()]
            cells = ", ".join(f"{way} {a:.2f} -> {b:.2f}" for way, (a, b) in times.items())
            print(f"{case} {name} on {world}: {cells} ms; spread {max(after) / min(after) - 1:.0%}")


if __name__ == "__main__":
    main()
