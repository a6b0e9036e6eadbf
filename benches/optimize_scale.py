"""Time `commsat optimize` as a model gets more layers, a job more ranks and a sum more terms.

    python benches/optimize_scale.py BINARY

The graphs are written here: Muon on the matrices of Llama-3-8B, which are many small regions, and a
tensor-parallel stack of MLPs, which is one long one. The second table clips gradients by their
joint norm, which programs spell in several ways. Each run is a whole process.
"""

from __future__ import annotations

import functools
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from measure import measure

WIDTH, HIDDEN, KEYS = 4096, 14336, 1024
MATRICES = [(WIDTH, WIDTH), (KEYS, WIDTH), (HIDDEN, WIDTH)] * 2 + [(WIDTH, HIDDEN)]
SIZES = [(32, 8), (320, 8), (32, 1024)]
NORMS = [300, 1000, 3000]
SPELLINGS = ["chain", "tree", "stack", "roots", "stacked roots", "two axes", "maximum", "gathered"]


def muon(layers: int, ranks: int) -> Iterator[str]:
    for index, (rows, columns) in enumerate(MATRICES * layers):
        m, tall = f"m{index}_", rows > columns
        for name in ("weight", "grad", "momentum"):
            yield f"input {m}{name}: f32[{rows // ranks}, {columns}]"
        yield f"{m}mean = add({m}momentum, mul(sub({m}grad, {m}momentum), 0.05))"
        yield f"{m}whole = all_gather(cast({m}mean, dtype=bf16), dim=0, group=world)"
        yield f"{m}wide = cast({m}whole, dtype=f32)"
        yield f"{m}norm = cast(sqrt(sum(mul({m}wide, {m}wide), dims=[0, 1])), dtype=bf16)"
        yield f"{m}x0 = div({m}whole, add({m}norm, 1e-7))"
        for step in range(5):
            x, gram, poly = (f"{m}{name}{step}" for name in "xgb")
            turned = f"transpose({x}, perm=[1, 0])"
            yield f"{gram} = matmul({turned}, {x})" if tall else f"{gram} = matmul({x}, {turned})"
            yield f"{poly} = addmm({gram}, {gram}, {gram}, alpha=2.0315, beta=-4.775)"
            factors = f"{x}, {poly}" if tall else f"{poly}, {x}"
            yield f"{m}x{step + 1} = addmm({x}, {factors}, beta=3.4445)"
        yield f"{m}own = cast(shard({m}x5, dim=0, group=world), dtype=f32)"
        yield f"output sub({m}weight, mul({m}own, 0.02)), {m}mean"


def tensor_parallel(layers: int, ranks: int) -> Iterator[str]:
    yield f"input h0: bf16[8192, {WIDTH}] replicated"
    for i in range(2 * layers):
        yield f"input gain{i}: bf16[{WIDTH}] replicated"
        yield f"input up{i}: bf16[{WIDTH}, {HIDDEN // ranks}]"
        yield f"input down{i}: bf16[{HIDDEN // ranks}, {WIDTH}]"
        yield f"wide{i} = cast(h{i}, dtype=f32)"
        yield f"scale{i} = rsqrt(add(div(sum(mul(wide{i}, wide{i}), dims=[1]), {WIDTH}), 1e-5))"
        yield f"inner{i} = matmul(mul(cast(mul(wide{i}, scale{i}), dtype=bf16), gain{i}), up{i})"
        yield f"part{i} = matmul(mul(inner{i}, sigmoid(inner{i})), down{i})"
        yield f'h{i + 1} = add(h{i}, all_reduce(part{i}, op="sum", group=world))'
    yield f"output h{2 * layers}"


def clipping(spelling: str, count: int, ranks: int) -> Iterator[str]:
    half = ranks // 2
    yield f"group shards = {[list(range(half)), list(range(half, ranks))]}"
    yield f"group stages = {[[rank, rank + half] for rank in range(half)]}"
    group = "shards" if spelling == "two axes" else "world"
    for i in range(count):
        rows, columns = MATRICES[i % len(MATRICES)]
        yield f"input g{i}: f32[{rows // ranks}, {columns}]"
        yield f"n{i} = {norm_term(spelling, f'g{i}', group)}"
        if spelling == "maximum":
            yield f"t{i} = maximum(t{i - 1}, n{i})" if i else "t0 = maximum(n0, 0)"
        elif spelling in ("chain", "roots", "two axes", "gathered"):
            yield f"t{i} = add({f't{i - 1}' if i else 0}, n{i})"
    terms = [f"n{i}" for i in range(count)]
    total = f"t{count - 1}"
    if spelling == "tree":
        total = tree(terms)
    elif spelling in ("stack", "stacked roots"):
        yield f"all = concat({', '.join(terms)}, dim=0)"
        total = f"sum({'all' if spelling == 'stack' else 'mul(all, all)'}, dims=[0])"
    elif spelling == "two axes":
        total = f'all_reduce({total}, op="sum", group=stages)'
    yield f"norm = {total if spelling == 'maximum' else f'sqrt({total})'}"
    yield "scale = minimum(div(1, add(norm, 1e-6)), 1)"
    yield from (f"output mul(g{i}, scale)" for i in range(count))


def norm_term(spelling: str, grad: str, group: str) -> str:
    if spelling == "maximum":
        return f'all_reduce(amax(abs({grad}), dims=[0, 1]), op="max", group={group})'
    if spelling == "gathered":
        return f"sum(pow(all_gather({grad}, dim=0, group={group}), 2), dims=[0, 1])"
    squares = f'all_reduce(sum(mul({grad}, {grad}), dims=[0, 1]), op="sum", group={group})'
    roots = {"roots": f"pow(sqrt({squares}), 2)", "stacked roots": f"sqrt({squares})"}
    return roots.get(spelling, squares)


def tree(terms: list[str]) -> str:
    half = len(terms) // 2
    return f"add({tree(terms[:half])}, {tree(terms[half:])})" if half else terms[0]


def at_size(binary: str, model: Callable[[int, int], Iterator[str]], size: int, ranks: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.graph"
        with path.open("w") as file:
            file.write(f"commsat graph 1\nworld {ranks}\n")
            file.writelines(f"{line}\n" for line in model(size, ranks))
        return measure(binary, path)


def main() -> None:
    (binary,) = sys.argv[1:] or sys.exit(__doc__)
    print("| layers | ranks | Muon | tensor-parallel |\n| --- | --- | --- | --- |")
    for layers, ranks in SIZES:
        cells = [at_size(binary, model, layers, ranks) for model in (muon, tensor_parallel)]
        print(f"| {layers} | {ranks} | {' | '.join(cells)} |", flush=True)
    print(f"\n| norms | {' | '.join(map(str, NORMS))} |\n| --- |{' --- |' * len(NORMS)}")
    for spelling in SPELLINGS:
        cells = [at_size(binary, functools.partial(clipping, spelling), n, 8) for n in NORMS]
        print(f"| {spelling} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
