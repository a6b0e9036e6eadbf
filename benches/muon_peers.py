"""Times one rank's compute in an 8-rank Muon step on a GPU, beside hand-written steps.

    python benches/muon_peers.py JOBS [--models 8b small] [--ways commsat quack]

The hand-written steps send whole matrices to their owners, and iterate with cuBLAS or with
`gram-newton-schulz` on the quack kernels. On all sides a collective is a local copy. The folder
JOBS keeps the captured steps, which need no GPU. Each contender compiles in a process of its own,
and they are timed in turn once all are ready.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby, product
from pathlib import Path
from typing import Any

import commsat
import torch
import torch.distributed as dist
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.distributed.fake_pg import FakeStore

RANKS, LAYERS, STEPS = 8, 8, 5
A, B, C = 3.4445, -4.775, 2.0315
# The widths of the model, of its keys and of its feed-forward layer.
MODELS = {"8b": (4096, 1024, 14336), "1b": (2048, 512, 8192), "small": (768, 768, 3072)}
NUMERICS: dict[str, Any] = {"commsat": "reassociate", "commsat-aggressive": "aggressive"}
WAYS = [*NUMERICS, "cublas", "quack", "quack-gram"]
c10d = torch.ops._c10d_functional

Tensors = Sequence[Tensor]
Work = Callable[[], object]


def state(model: str, device: str) -> list[list[Tensor]]:
    """This rank's rows of the weights, the gradients and the momenta."""
    width, keys, hidden = MODELS[model]
    rows = [width, keys, keys, width, hidden, hidden]
    shapes = [*((n, width) for n in rows), (width, hidden)] * LAYERS
    torch.manual_seed(0)
    return [[torch.randn(n // RANKS, m, device=device) for n, m in shapes] for _ in range(3)]


def nesterov(grad: Tensor, momentum: Tensor) -> Tensor:
    return grad.lerp(momentum.lerp_(grad, 0.05), 0.95).bfloat16()


def newton_schulz(x: Tensor) -> Tensor:
    if x.shape[-2] > x.shape[-1]:
        return newton_schulz(x.mT).mT
    addmm = torch.addmm if x.ndim == 2 else torch.baddbmm
    x = x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)
    for _ in range(STEPS):
        gram = x @ x.mT
        x = addmm(x, addmm(gram, gram, gram, beta=B, alpha=C), x, beta=A)
    return x


def descend(weights: Tensors, updates: Tensors) -> None:
    for weight, update in zip(weights, updates, strict=True):
        weight.mul_(0.998).add_(update, alpha=-0.02)


def gathering(weights: Tensors, grads: Tensors, momenta: Tensors) -> None:
    """The step that commsat is given, in which every rank iterates on every matrix."""
    for weight, grad, momentum in zip(weights, grads, momenta, strict=True):
        sent = nesterov(grad, momentum)
        whole = c10d.wait_tensor(c10d.all_gather_into_tensor(sent, RANKS, "0"))
        descend([weight], [newton_schulz(whole).chunk(RANKS)[dist.get_rank()]])


def by_owners(iterate: Callable[[Tensor], Tensor], tensors: Sequence[Tensors]) -> Work:
    def pack(grads: Tensors, momenta: Tensors) -> Tensor:
        return torch.stack([*map(nesterov, grads, momenta)])

    def exchange(x: Tensor) -> Tensor:
        splits = [len(x) // RANKS] * RANKS
        return c10d.wait_tensor(c10d.all_to_all_single(x.contiguous(), splits, splits, "0"))

    packed = torch.compile(pack, dynamic=False)
    unpacked = torch.compile(lambda weights, x: descend(weights, x.flatten(0, 1)), dynamic=False)
    matrices = sorted(zip(*tensors, strict=True), key=lambda each: each[0].shape)
    alike = [list(zip(*x, strict=True)) for _, x in groupby(matrices, lambda each: each[0].shape)]

    def step() -> None:
        for weights, grads, momenta in alike:
            arrived = exchange(packed(grads, momenta)).unflatten(0, (RANKS, -1))
            whole = iterate(arrived.transpose(0, 1).flatten(1, 2))
            unpacked(weights, exchange(whole.unflatten(1, (RANKS, -1)).transpose(0, 1)))

    return step


def contender(way: str, job: Path, tensors: Sequence[Tensors]) -> Work:
    if way == "cublas":
        return by_owners(newton_schulz, tensors)
    if way not in NUMERICS:
        from gram_newton_schulz import GramNewtonSchulz

        iterate = GramNewtonSchulz(
            ns_coefficients=[(A, B, C)] * STEPS,
            use_gram_newton_schulz=way == "quack-gram",
            compile_kwargs={"fullgraph": True, "dynamic": False},
        )
        return by_owners(iterate, tensors)
    # As in the backend, the plan is traced and Inductor compiles what our kernels leave.
    step = commsat.load(plan(job, way), "cuda", groups=[dist.group.WORLD])
    flat = [x for each in tensors for x in each]
    return partial(torch.compile(make_fx(step, tracing_mode="fake")(*flat), dynamic=False), *flat)


def plan(job: Path, way: str) -> commsat.Plan:
    cluster = "h200-sxm" if "H200" in torch.cuda.get_device_name() else "h100-sxm"
    return commsat.optimize(job, cluster=cluster, numerics=NUMERICS[way])


def median_ms(work: Work) -> float:
    """The pause lets the GPU's clock recover from the contender before."""
    time.sleep(0.5)
    times = []
    for _ in range(9):
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times[2:])


@torch.no_grad()
def compete(model: str, way: str, job: Path, ready: Any, turn: Any) -> None:
    torch._dynamo.config.recompile_limit = 64
    dist.init_process_group("fake", rank=0, world_size=RANKS, store=FakeStore())
    library = torch.library.Library("_c10d_functional", "IMPL")
    library.impl("all_to_all_single", lambda x, *_: x.clone(), "CUDA")
    library.impl("all_gather_into_tensor", lambda x, size, _: torch.cat([x] * size), "CUDA")
    try:
        work = contender(way, job, state(model, "cuda"))
        work()
        torch.cuda.synchronize()
    finally:
        ready.wait()
    with turn:
        torch.cuda.reset_peak_memory_stats()
        eager_ms = median_ms(work)
        extra = (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / 2**20
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()
        figures = f"{median_ms(graph.replay):7.2f} ms replayed,{eager_ms:7.2f} launched"
        print(f"{model:6}{way:20}{figures},{extra:6.0f} MiB more", flush=True)


def in_our_runtime(model: str, way: str, job: Path) -> None:
    found = plan(job, way)
    with tempfile.TemporaryDirectory() as folder:
        found.save(path := f"{folder}/plan.graph")
        options = ["--plan", path, "--backend", "cuda", "--compute-only", "--json", "--runs", "7"]
        timed = subprocess.check_output([sys.executable, "-m", "commsat", "bench", path, *options])
    after, took_us = found.report["after"], json.loads(timed)["plan"]["median_us"]
    predicted = f"{(after['time_us'] - after['exposed_us']) / 1e3:7.2f} predicted"
    print(f"{model:6}{way:20}{took_us / 1e3:7.2f} ms in our runtime,{predicted}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    given = parser.parse_args()
    for model in given.models:
        if not (given.jobs / model / "job.json").exists():
            commsat.capture(gathering, state(model, "meta"), given.jobs / model, world_size=RANKS)
    if not torch.cuda.is_available():
        return

    pairs, spawn = list(product(given.models, given.ways)), multiprocessing.get_context("spawn")
    shared = spawn.Barrier(len(pairs)), spawn.Lock()
    arguments = [(model, way, given.jobs / model, *shared) for model, way in pairs]
    processes = [spawn.Process(target=compete, args=each) for each in arguments]
    for action in spawn.Process.start, spawn.Process.join:
        for process in processes:
            action(process)
    for model, way in pairs:
        if way in NUMERICS:
            in_our_runtime(model, way, given.jobs / model)


if __name__ == "__main__":
    main()
