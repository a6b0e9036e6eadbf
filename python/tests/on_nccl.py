"""Compares the backend and `load` with eager PyTorch, under torchrun. Ranks may share a GPU."""

import os
import tempfile

import commsat
import torch
import torch.distributed as dist
from ranks import gather, profiled, random
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

# Five Newton-Schulz steps magnify rounding in bf16 to a few percent.
BF16_NOISE = 0.1


def muon(weight, grad):
    x = gather(grad.bfloat16()).T
    x = x / (x.norm() + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return weight - x.T.chunk(dist.get_world_size())[dist.get_rank()]


def branches(x, *weights):
    x = DTensor.from_local(x, weights[0].device_mesh, [Replicate()])
    first, second = ((x @ up).relu() @ down for up, down in (weights[:2], weights[2:]))
    return first.full_tensor() + second.full_tensor()


def both_ways(step):
    def run(x, *weights):
        y = step(x, *weights)
        return y, *torch.autograd.grad(y.square().sum(), x)

    return run


def training(shard, **options):
    """The gradients of a small sharded model, which is compiled if there are `options`."""
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64), nn.GELU()) for _ in range(3)]
    model = nn.Sequential(*blocks).cuda()
    for part in [*blocks, model]:
        shard(part)
    if options:
        model.compile(backend="commsat", options=options)

    def run(x):
        model.zero_grad()
        model(x).square().sum().backward()
        return [param.grad.to_local() for param in model.parameters()]

    return run


def replaying(step):
    """CUDA graph trees warm up in the first call, record in the second and then replay."""

    def run(weight, grad):
        results = []
        for scale in range(1, 5):
            torch.compiler.cudagraph_mark_step_begin()
            results.append(step(weight, grad.roll(scale, 0)).clone())
        return results

    return run


def compare(name, fast, plain, arguments, tolerance, is_rewritten):
    fast(*arguments)
    (got, launched), wanted = profiled(fast, *arguments), plain(*arguments)
    for ours, theirs in zip(*map(torch.utils._pytree.tree_leaves, (got, wanted)), strict=True):
        error = ((ours - theirs).norm() / theirs.norm()).item()
        assert error < tolerance, f"{name}: the relative error is {error}"
    assert is_rewritten(launched), f"{name}: {launched}"
    if dist.get_rank() == 0:
        print(f"{name} agrees: relative error {error:.1e}, {launched}")


def main():
    rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if torch.cuda.device_count() < world:
        # NCCL lets ranks share a GPU only if it takes them for different machines.
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_IB_DISABLE="1")
    torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("nccl")
    mesh = init_device_mesh("cuda", (world,))

    options = {"objective": "bytes", "timeout": 300}

    def compiled(step, **more):
        return torch.compile(step, backend="commsat", options=options | more)

    def gathers_nothing(launched):
        return set(launched) == {"allreduce"}

    shards = [torch.zeros(512, 32, device="cuda"), random(512, 32).cuda()]
    compare("Muon", compiled(muon), muon, shards, BF16_NOISE, gathers_nothing)

    x = random(64, 32, seed=0).cuda().requires_grad_()
    local = enumerate(random(4, 32, 32).cuda())
    arguments = [x, *(DTensor.from_local(w.clone(), mesh, [Shard(1 - i % 2)]) for i, w in local)]
    fast, plain = both_ways(compiled(branches)), both_ways(branches)
    compare("training", fast, plain, arguments, 1e-4, lambda launched: launched == {"allreduce": 2})

    fast = replaying(compiled(muon, mode="reduce-overhead"))
    # A replayed CUDA graph makes no calls for the profiler to count.
    compare("replay", fast, replaying(muon), shards, BF16_NOISE, lambda launched: not launched)

    fast, plain = training(commsat.fully_shard, **options, cluster=None), training(fsdp.fully_shard)
    x = random(16, 64).cuda()
    compare("sharding", fast, plain, [x], 1e-4, lambda launched: sum(launched.values()) <= 6)
    assert not any(graph["kept"] for graph in commsat.report().graphs[-2:]), commsat.report()

    with tempfile.TemporaryDirectory() as own:
        folder = [own]
        dist.broadcast_object_list(folder)
        plan = commsat.optimize(commsat.capture(muon, shards, folder[0]), objective="bytes")
        compare("load", commsat.load(plan), muon, shards, BF16_NOISE, gathers_nothing)
        ours = commsat.load(plan, runtime="cuda")
        compare("load on CUDA", ours, muon, shards, BF16_NOISE, lambda launched: not launched)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
