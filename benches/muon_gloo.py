"""Wall time of a Muon step on gloo ranks: commsat beside PyTorch's own ways, all in one run.

    torchrun --standalone --nproc-per-node 2 benches/muon_gloo.py [--dtype bfloat16] [--shrink N]

Matrices are sharded by rows. All contenders iterate in one dtype, f32 by default, since a CPU with
no bf16 arithmetic emulates it at a rate that depends on the layout alone. They take turns, and a
time is the median over the rounds of the slower rank's. Compile times are taken with Inductor's
caches off. Give each rank a core of an otherwise idle machine.
"""

from __future__ import annotations

import argparse
import functools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import commsat
import torch
import torch.distributed as dist
from torch import Tensor
from torch._dynamo.utils import compilation_time_metrics
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

SETS = {
    "tall": [(8192, 256)] * 2,
    "square": [(768, 768)] * 2,
    "mixed": [(8192, 256), (2048, 512), (512, 512), (256, 2048), *[(1024, 64)] * 8],
    "layers": [*[(384, 384)] * 4, (1536, 384), (1536, 384), (384, 1536)] * 2,
}
GRAM_PASS = "aten_distributed_optimizations.allow_comms_decompositions"
RATE, DECAY, MOMENTUM = 0.02, 0.1, 0.95

Matrices = list[Tensor]
Shapes = list[tuple[int, int]]


def muon(weights: Matrices, grads: Matrices, momenta: Matrices, dtype: torch.dtype) -> None:
    group, c10d = dist.group.WORLD, torch.ops._c10d_functional
    for weight, grad, momentum in zip(weights, grads, momenta, strict=True):
        momentum.lerp_(grad, 1 - MOMENTUM)
        shard = grad.lerp(momentum, MOMENTUM).to(dtype)
        whole = c10d.wait_tensor(c10d.all_gather_into_tensor(shard, group.size(), group.group_name))
        rows, columns = whole.shape
        x = whole.T if rows > columns else whole
        x = x / x.norm().clamp(min=1e-7)
        for _ in range(5):
            gram = x @ x.T
            x = torch.addmm(
                x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445
            )
        own = (x.T if rows > columns else x).chunk(group.size())[dist.get_rank()]
        weight.mul_(1 - RATE * DECAY).add_(own, alpha=-RATE * max(1, rows / columns) ** 0.5)


def state(shapes: Shapes, dtype: torch.dtype) -> tuple[Matrices, Matrices, Matrices, torch.dtype]:
    torch.manual_seed(dist.get_rank())
    grads = [torch.randn(rows // dist.get_world_size(), columns) for rows, columns in shapes]
    weights, momenta = ([torch.zeros_like(grad) for grad in grads] for _ in range(2))
    return weights, grads, momenta, dtype


def dtensor_muon(weights: Matrices, grads: Matrices, _: Matrices, dtype: torch.dtype) -> Any:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    parameters = [torch.nn.Parameter(DTensor.from_local(w, mesh, [Shard(0)])) for w in weights]
    for parameter, grad in zip(parameters, grads, strict=True):
        parameter.grad = DTensor.from_local(grad, mesh, [Shard(0)])
    # It has no option for its dtype.
    in_dtype = mock.patch.object(torch, "bfloat16", dtype)
    return in_dtype(torch.optim.Muon(parameters, RATE, DECAY, MOMENTUM).step)


def seconds(work: Callable[[], object]) -> float:
    dist.barrier()
    start = time.perf_counter()
    work()
    elapsed = torch.tensor(time.perf_counter() - start)
    dist.all_reduce(elapsed, dist.ReduceOp.MAX)
    return float(elapsed)


def compare(name: str, shapes: Shapes, dtype: torch.dtype, folder: Path, rounds: int) -> str:
    cluster = folder / "cluster.toml"
    compiled = functools.partial(torch.compile, muon, dynamic=False)
    steps = {"eager": muon, "Inductor": compiled()}
    if GRAM_PASS in torch._inductor.list_options():
        steps["Inductor with its Gram pass"] = compiled(options={GRAM_PASS: True})
    steps["commsat"] = compiled(backend="commsat", options={"cluster": cluster, "timeout": 900})
    states = {way: state(shapes, dtype) for way in [*steps, "DTensor's Muon"]}
    ways = {way: functools.partial(step, *states[way]) for way, step in steps.items()}
    ways["DTensor's Muon"] = dtensor_muon(*states["DTensor's Muon"])

    first = {way: seconds(work) for way, work in ways.items()}
    times = [{way: seconds(work) for way, work in ways.items()} for _ in range(rounds)]
    job = commsat.capture(muon, state(shapes, dtype), folder / name)
    report = commsat.optimize(job, cluster=cluster).report
    predicted = {"Inductor": report["before"]["time_us"], "commsat": report["after"]["time_us"]}

    lines = [f"\n{name}: {shapes}", f"{'':28}measured ms  predicted ms  compile s  error"]
    for way in ways:
        median = statistics.median(each[way] for each in times)
        pairs = zip(states[way][0], states["eager"][0], strict=True)
        error = max(float((ours - theirs).norm() / theirs.norm()) for ours, theirs in pairs)
        forecast = f"{predicted[way] / 1e3:.1f}" if way in predicted else ""
        compiling = f"{first[way] - median:.1f}" if way in steps and way != "eager" else ""
        lines.append(f"{way:28}{median * 1e3:11.1f}{forecast:>14}{compiling:>11}  {error:.3f}")
    own, launches = compilation_time_metrics["commsat"][-1], report["after"]["collectives"]
    return "\n".join([*lines, f"commsat planned {launches} in {own:.2f} s of its compile time"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sets", nargs="*", default=list(SETS), help="of " + ", ".join(SETS))
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--shrink", type=int, default=1, help="divide every side by this")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    args = parser.parse_args()
    dtype = getattr(torch, args.dtype)

    torch.set_num_threads(1)
    torch._dynamo.config.recompile_limit = 64
    torch.compiler.config.force_disable_caches = True
    dist.init_process_group("gloo")
    with tempfile.TemporaryDirectory() as own, torch.no_grad():
        folder = [Path(own)]
        dist.broadcast_object_list(folder)
        commsat.calibrate(folder[0] / "cluster.toml")
        # The first compilation of a process pays for Inductor's own start.
        torch.compile(muon)(*state([(64, 8)], dtype))
        for name in args.sets:
            shapes = [(rows // args.shrink, columns // args.shrink) for rows, columns in SETS[name]]
            torch._dynamo.reset()
            table = compare(name, shapes, dtype, folder[0], args.rounds)
            if dist.get_rank() == 0:
                print(table, flush=True)
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
