"""Runs tests on real gloo ranks over loopback. The ranks are started once, and shared."""

import atexit
import functools
import inspect
import logging
import multiprocessing
import os
import tempfile
import traceback
from collections import Counter
from contextlib import contextmanager
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.tensor
from commsat._backend.history import HISTORY
from commsat._report import RECORDS

ROOT = Path(__file__).resolve().parents[2]
PATIENCE_SECONDS = 600

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
BODIES = {}
NO_KERNELS = {"fallback_by_default": True}
"""Inductor's options for a test that is not about generated kernels."""


def serve(rank, size, store, pipe):
    torch.set_num_threads(1)
    torch._inductor.config.compile_threads = 1
    timeout = timedelta(seconds=PATIENCE_SECONDS)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=size, rank=rank)
    while True:
        name, arguments = pipe.recv()
        torch._dynamo.reset()
        HISTORY.world = None
        RECORDS.clear()
        try:
            BODIES[name](rank, **arguments)
            dist.barrier()
        except BaseException:
            pipe.send(f"on rank {rank}:\n{traceback.format_exc()}")
        else:
            pipe.send(None)


class Pool:
    def __init__(self, size):
        self.folder, context = tempfile.TemporaryDirectory(), multiprocessing.get_context("fork")
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = (rank, size, f"{self.folder.name}/store", theirs)
            self.processes.append(context.Process(target=serve, args=arguments))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()
        atexit.register(self.close)

    def run(self, name, arguments):
        """The first failure, if there is one."""
        waiting = list(self.pipes)
        for pipe in waiting:
            pipe.send((name, arguments))
        while waiting:
            ready = wait(waiting, PATIENCE_SECONDS)
            if not ready:
                return "the ranks hang"
            waiting.remove(ready[0])
            try:
                if failure := ready[0].recv():
                    return failure
            except EOFError:
                return f"rank {self.pipes.index(ready[0])} died"
        return None

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


POOLS = {}


def on_ranks(size):
    """Runs `test(rank, ...)` on each of `size` ranks; `size` may be a function of the rest."""

    def decorate(body):
        name = f"{body.__module__}.{body.__name__}"
        BODIES[name] = body

        def test(**arguments):
            count = size(**arguments) if callable(size) else size
            pool = POOLS[count] = POOLS.get(count) or Pool(count)
            if failure := pool.run(name, arguments):
                POOLS.pop(count).close()
                pytest.fail(failure, pytrace=False)

        test.__signature__ = inspect.signature(functools.partial(body, None))
        return test

    return decorate


def profiled(step, *arguments):
    """What `step` returns, and the collectives that it launched."""
    with torch.profiler.profile() as profile:
        result = step(*arguments)
    names = [event.name for event in profile.events() if event.name.startswith("c10d::")]
    kinds = ("allreduce", "allgather", "reduce_scatter", "alltoall", "broadcast")
    return result, dict(Counter(kind for name in names for kind in kinds if kind in name))


@contextmanager
def warnings_of_commsat():
    said, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: said.append(record.getMessage())
    logging.getLogger("commsat").addHandler(handler)
    try:
        yield said
    finally:
        logging.getLogger("commsat").removeHandler(handler)


def random(*shape, seed=None):
    """Differs between ranks, unless `seed` is given."""
    generator = torch.Generator().manual_seed(1 + dist.get_rank() if seed is None else seed)
    return torch.randn(shape, generator=generator)


def gather(x, group=None):
    group, c10d = group or dist.group.WORLD, torch.ops._c10d_functional
    return c10d.wait_tensor(c10d.all_gather_into_tensor(x, group.size(), group.group_name))


def close(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)


def total(x, group=None):
    group, c10d = group or dist.group.WORLD, torch.ops._c10d_functional
    return c10d.wait_tensor(c10d.all_reduce(x, "sum", group.group_name))


def gram(x):
    whole = gather(x)
    return whole.T @ whole


ORIGINAL, PLANNED = {"allgather": 1}, {"allreduce": 1}
"""The launches of `gram`."""


def launches(fast, step, *arguments):
    """Checks two calls, of which the first may compile, and returns the second's collectives."""
    close(fast(*arguments), step(*arguments))
    got, launched = profiled(fast, *arguments)
    close(got, step(*arguments))
    return launched
