"""Wall time of a small transformer's training step on two gloo ranks, sharded in several ways.

    benches/wire_rates.sh [--rates 1gbit,10gbit] [--rounds N] [--layers N] [CONTENDER ...]

Run directly, it uses the loopback as it is. The contenders take turns, and a time is the median
over the rounds of the slower rank's. The optimizer is `torch.optim.Muon`, on the blocks' matrices,
and iterates in bf16. The peers compile once. commsat has default options, and starts in new
processes at each rate, so that it measures that wire. Give each rank a core of an idle machine.
"""

from __future__ import annotations

import argparse
import ctypes
import gc
import logging
import multiprocessing
import os
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import commsat
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import functional

RANKS, WORDS, HEADS = 2, 512, 4
BUCKETING = {"bucket_all_gathers_fx": "all", "bucket_reduce_scatters_fx": "all"}
OVERLAP = {
    "aten_distributed_optimizations.enable_overlap_scheduling": True,
    "aten_distributed_optimizations.collective_bucketing": True,
    # The default times the kernels, which needs a GPU.
    "aten_distributed_optimizations.compute_estimator": "analytical",
}

WAYS: dict[str, tuple[Callable[..., Any], dict[str, Any] | None]] = {
    "FSDP2, eager": (fsdp.fully_shard, None),
    "FSDP2, compiled blocks": (fsdp.fully_shard, {}),
    "Inductor": (commsat.fully_shard, {}),
    "Inductor, bucketing": (commsat.fully_shard, {"options": BUCKETING}),
    "Inductor, overlap": (commsat.fully_shard, {"options": OVERLAP}),
    "commsat": (commsat.fully_shard, {"backend": "commsat"}),
}
"""How each contender shards the model, and its arguments for `torch.compile`."""


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        query, key, value = qkv.unbind()
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(self.up(self.mlp_norm(x)).relu())


class Transformer(nn.Module):
    def __init__(self, layers: int, width: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(WORDS, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.norm, self.head = nn.RMSNorm(width), nn.Linear(width, WORDS, bias=False)

    def forward(self, words: Tensor) -> Tensor:
        return self.head(self.norm(self.blocks(self.embed(words))))


class Step(NamedTuple):
    passes_ms: float
    update_ms: float
    loss: float


class Trainer:
    """One contender on one rank."""

    def __init__(self, way: str, args: argparse.Namespace) -> None:
        shard, compiling = WAYS[way]
        torch.manual_seed(0)
        self.model = model = Transformer(args.layers, args.width)
        self.words = torch.randint(WORDS, (RANKS, args.batch, args.length + 1))[dist.get_rank()]
        mesh = init_device_mesh("cpu", (RANKS,))
        for part in [*model.blocks, model]:
            shard(part, mesh=mesh)
        self.matrices = [param for param in model.blocks.parameters() if param.ndim == 2]
        self.update = torch.optim.Muon(self.matrices, lr=torch.tensor(0.002)).step
        if compiling is not None:
            # FSDP2's hooks would break a graph of the whole model.
            for part in model.blocks if shard is fsdp.fully_shard else [model]:
                part.compile(**compiling)
            self.update = torch.compile(self.update, **compiling)

    def step(self) -> Step:
        dist.barrier()
        start = time.perf_counter()
        logits = self.model(self.words[:, :-1])
        loss = functional.cross_entropy(logits.flatten(0, 1), self.words[:, 1:].flatten())
        loss.backward()
        dist.barrier()
        middle = time.perf_counter()
        self.update()
        dist.barrier()
        end = time.perf_counter()
        self.model.zero_grad()
        return Step(1e3 * (middle - start), 1e3 * (end - middle), loss.item())

    def peak_mib(self) -> float:
        """The most that a step holds, with the parameters and momenta, as a thread samples it."""
        gc.collect()
        before = peak = allocated_bytes()
        is_done = threading.Event()

        def sample() -> None:
            nonlocal peak
            while not is_done.wait(1e-4):
                peak = max(peak, allocated_bytes())

        sampler = threading.Thread(target=sample, daemon=True)
        sampler.start()
        self.step()
        is_done.set()
        sampler.join()
        held: int = sum(x.to_local().nbytes for x in [*self.model.parameters(), *self.matrices])
        return (held + peak - before) / 2**20


class Mallinfo(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t)
        for name in ("arena", "ordblks", "smblks", "hblks", "hblkhd")
        + ("usmblks", "fsmblks", "uordblks", "fordblks", "keepcost")
    ]


MALLINFO = ctypes.CFUNCTYPE(Mallinfo)(("mallinfo2", ctypes.CDLL(None)))


def allocated_bytes() -> int:
    """Asks glibc, since PyTorch's profiler misses what gloo's threads free."""
    heap = MALLINFO()
    return int(heap.hblkhd + heap.uordblks)


def predicted_ms() -> tuple[float, float]:
    """What commsat predicts for its plans of the forward and backward passes, and of the update."""
    graphs = commsat.report().graphs
    total = sum(graph["after"]["time_us"] for graph in graphs)
    passes = sum(x["after"]["time_us"] for x in graphs if Transformer.__name__ in x["function"])
    return passes / 1e3, (total - passes) / 1e3


TRAINERS: dict[str, Trainer] = {}
"""Those of this rank."""


def join(rank: int, folder: str) -> None:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", COMMSAT_CACHE=f"{folder}/cache")
    torch.set_num_threads(1)
    # The overlap pass reports its buckets, and every operator that it cannot price without a GPU.
    for name in ("torch._inductor.fx_passes.fsdp", "torch._inductor.utils"):
        logging.getLogger(name).disabled = True
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=RANKS, rank=rank)


def prepare(way: str, args: argparse.Namespace) -> Step | str:
    """The first step, or why it cannot be compiled."""
    TRAINERS[way] = Trainer(way, args)
    try:
        return TRAINERS[way].step()
    except torch._dynamo.exc.TorchDynamoException as error:
        if "options" not in (WAYS[way][1] or {}):
            raise
        return str(error).splitlines()[0]


def step(way: str) -> Step:
    return TRAINERS[way].step()


def peak_mib(way: str) -> float:
    return TRAINERS[way].peak_mib()


Job = Callable[..., list[Any]]
"""Calls a function on each of the ranks, and returns their results."""


@contextmanager
def new_job() -> Iterator[Job]:
    context = multiprocessing.get_context("forkserver")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        ranks = [
            stack.enter_context(ProcessPoolExecutor(1, context, join, (rank, folder)))
            for rank in range(RANKS)
        ]

        def call(function: Callable[..., Any], *arguments: Any) -> list[Any]:
            results = [rank.submit(function, *arguments) for rank in ranks]
            return [result.result() for result in results]

        yield call


def enter(job: Job, way: str, args: argparse.Namespace) -> bool:
    """Compiles a contender, and returns whether it runs."""
    first, *_ = job(prepare, way, args)
    if isinstance(first, str):
        print(f"{way} does not run on these ranks: {first}", flush=True)
        return False
    print(
        f"{way}: the first step took {(first.passes_ms + first.update_ms) / 1e3:.0f} s", flush=True
    )
    return True


def row(name: str, *figures: float) -> str:
    return f"{name:26}" + "".join(f"{figure:14.1f}" for figure in figures)


def compare(jobs: dict[str, Job], rounds: int, losses: dict[str, list[float]]) -> None:
    """`losses` keeps those of each contender's first rounds, which must agree."""
    steps: dict[str, list[Step]] = {way: [] for way in jobs}
    for _ in range(rounds):
        for way, job in jobs.items():
            steps[way].append(job(step, way)[0])
    for way in jobs:
        losses.setdefault(way, [each.loss for each in steps[way]])
    for same_step in zip(*losses.values(), strict=True):
        assert max(same_step) < 1.01 * min(same_step), f"the losses differ: {losses}"

    print(" " * 26 + "".join(f"{x:>14}" for x in ("fwd+bwd ms", "Muon ms", "step ms", "peak MiB")))
    for way, job in jobs.items():
        times = [(x.passes_ms, x.update_ms, x.passes_ms + x.update_ms) for x in steps[way]]
        medians = map(statistics.median, zip(*times, strict=True))
        print(row(way, *medians, max(job(peak_mib, way))), flush=True)
    if "commsat" in jobs:
        predicted, *_ = jobs["commsat"](predicted_ms)
        print(row("commsat, predicted", *predicted, sum(predicted)), flush=True)


def limit_wire(rate: str) -> None:
    bucket = ["tbf", "rate", rate, "burst", "256kb", "latency", "100ms"]
    subprocess.run(["tc", "qdisc", "replace", "dev", "lo", "root", *bucket], check=True)
    print(f"\n{rate}", flush=True)


def has_own_network() -> bool:
    return not os.path.samefile("/proc/self/ns/net", f"/proc/{os.getppid()}/ns/net")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ways", nargs="*", default=list(WAYS), help="of " + "; ".join(WAYS))
    parser.add_argument("--rates", default="", help="as `tc` spells them, separated by commas")
    sizes = {"rounds": 7, "layers": 3, "width": 256, "batch": 8, "length": 128}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    if unknown := set(args.ways) - set(WAYS):
        parser.error(f"no such contender: {', '.join(sorted(unknown))}")
    if args.rates and not has_own_network():
        parser.error("--rates would slow this machine's loopback; use benches/wire_rates.sh")

    losses: dict[str, list[float]] = {}
    with new_job() as peers:
        jobs = {way: peers for way in args.ways if way != "commsat" and enter(peers, way, args)}
        for rate in args.rates.split(","):
            if rate:
                limit_wire(rate)
            with new_job() as ours:
                if "commsat" in args.ways and enter(ours, "commsat", args):
                    jobs["commsat"] = ours
                    losses.pop("commsat", None)
                compare(jobs, args.rounds, losses)


if __name__ == "__main__":
    main()
