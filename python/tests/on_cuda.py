"""Tests `load(runtime="cuda")` under torchrun. The ranks may share a GPU.

Arguments name the checks to run, which are all by default.
"""

import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import commsat
import pytest
import torch
import torch.distributed as dist
from ranks import close, gather, random

GRAPH = """commsat graph 1
world {world}
input x: f32[64, 32]
input count: i64[1]
input at: i64[3]
h = add(all_reduce(x, op="sum", group=world, shots=2), x)
update count = add(count, 1)
output div(h, sqrt(sum(mul(h, h), dims=[1]))), x, count, index_select(h, at, dim=0)
output slice(h, dim=0, start=1, end=3)
output matmul(all_gather(x, dim=0, group=world), transpose(x, perm=[1, 0]))
"""


def arguments(at=0):
    return random(64, 32).cuda(), torch.tensor([5]).cuda(), torch.tensor([3, -1, at]).cuda()


def results_agree(graph, folder):
    ours, theirs = commsat.load(graph, runtime="cuda", timeout=math.inf), commsat.load(graph)
    for step in range(3):
        x, count, at = arguments()
        # Column-major, and then off the alignment, so that both must be copied.
        x = [x, x.T.contiguous().T, torch.cat([x[0, :1], x.flatten()])[1:].view_as(x)][step]
        wanted = theirs(x.cpu(), count.cpu(), at.cpu())
        close([y.cpu() for y in ours(x, at=at, count=count)], list(wanted))
        assert count.item() == 6
    with pytest.raises(ValueError, match=r"`x` must be torch.float32 \[64, 32\] on cuda"):
        ours(x.cpu(), count, at)
    with pytest.raises(commsat.Error, match="share memory"):
        ours(x, at[:1], at)


def nothing_is_copied(graph, folder):
    layer = commsat.replicated(torch.nn.Linear(256, 256, bias=False))
    layer.weight.data = random(256, 256, seed=0) / 16
    layer.register_forward_pre_hook(lambda _, inputs: gather(*inputs))
    x = random(128, 256)
    plan = commsat.optimize(commsat.capture(layer, [x], folder / "job"), objective="bytes")
    step, on_gpu = commsat.load(plan, runtime="cuda"), x.cuda()
    layer.cuda()
    # The first two calls compare the replicas on the host.
    step(on_gpu)
    step(on_gpu)
    with torch.profiler.profile() as profile:
        # The input is still being computed when the call begins.
        torch.cuda._sleep(50_000_000)
        (y,) = step(on_gpu.neg_())
    launched = [event.name for event in profile.events() if event.device_type.name == "CUDA"]
    assert any("nccl" in name for name in launched), launched
    assert not any("Memcpy" in name for name in launched), launched
    close(y.cpu(), layer.cpu()(-x).detach())


def outstanding_collectives_end_first(graph, folder):
    step, group = commsat.load(graph, runtime="cuda"), dist.new_group(backend="nccl")
    inputs, x = arguments(), torch.ones(4).cuda()
    dist.all_reduce(x, group=group)
    step(*inputs)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(2_000_000_000)
        work = dist.all_reduce(x, group=group, async_op=True)
    step(*inputs)
    assert work.is_completed()
    work.wait()
    assert x.tolist() == [dist.get_world_size() ** 2] * 4
    dist.destroy_process_group(group)


def products_stay_f32(graph, folder):
    path = folder / f"product{dist.get_rank()}.graph"
    path.write_text(
        f"commsat graph 1\nworld {dist.get_world_size()}\n"
        "input x: f32[512, 512]\ninput y: f32[512, 512]\noutput matmul(x, y)"
    )
    x, y = random(2, 512, 512)
    (got,), exact = commsat.load(path, runtime="cuda")(x.cuda(), y.cuda()), x.double() @ y.double()
    error = (got.cpu() - exact).norm() / exact.norm()
    assert error < 1e-5, f"the relative error is {error:.1e}, and that of TF32 is about 3e-4"


def no_variable_changes(graph, folder):
    # Unlike `os.environ`, a child process sees what a library has set.
    actual = subprocess.check_output("env", text=True).splitlines()
    given = [f"{name}={value}" for name, value in os.environ.items()]
    changed = set(actual) ^ set(given)
    names = "NCCL_GRAPH_REGISTER", "NCCL_COMM_", "NCCL_SOCKET_IFNAME", "NVIDIA_TF32_OVERRIDE"
    assert [line for line in changed if line.startswith(names)] == []


def a_fault_reaches_every_rank(graph, folder):
    step = commsat.load(graph, runtime="cuda")
    with pytest.raises(commsat.Error, match="index 64 is out of range"):
        step(*arguments(at=64 * (dist.get_rank() == 1)))
    with pytest.raises(commsat.Error, match="must be loaded again"):
        step(*arguments())


def an_absent_rank_is_an_error(graph, folder):
    for attrs, why in [(", shots=1", "`total`: rank 1 did not arrive"), ("", "did not end within")]:
        path = folder / f"absent{dist.get_rank()}.graph"
        path.write_text(
            f"commsat graph 1\nworld {dist.get_world_size()}\ninput x: f32[4]\n"
            f'total = all_reduce(x, op="sum", group=world{attrs})\noutput total'
        )
        step, x = commsat.load(path, runtime="cuda", timeout=4), torch.ones(4).cuda()
        step(x)
        if dist.get_rank() != 1:
            start = time.monotonic()
            with pytest.raises(commsat.Error, match=why):
                step(x)
            assert time.monotonic() - start < 20
        dist.barrier()
        if dist.get_rank() == 1:
            with pytest.raises(commsat.Error):
                step(x)
        dist.barrier()


CHECKS = [
    results_agree,
    nothing_is_copied,
    no_variable_changes,
    a_fault_reaches_every_rank,
    outstanding_collectives_end_first,
    products_stay_f32,
    an_absent_rank_is_an_error,
]


def main():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    os.environ["NCCL_IB_DISABLE"] = "1"
    dist.init_process_group("gloo")
    with tempfile.TemporaryDirectory() as own:
        folder = [Path(own)]
        (folder[0] / "job.graph").write_text(GRAPH.format(world=dist.get_world_size()))
        dist.broadcast_object_list(folder)
        for check in [globals()[name] for name in sys.argv[1:]] or CHECKS:
            check(folder[0] / "job.graph", folder[0])
            dist.barrier()
            if dist.get_rank() == 0:
                print(f"{check.__name__} passes", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
