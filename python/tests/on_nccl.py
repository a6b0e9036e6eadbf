"""Compares the backend and `load` with eager PyTorch, under torchrun. Ranks may share a GPU."""

import os
import tempfile

import commsat
import torch
import torch.distributed as dist
from ranks import gather, profiled, random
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

    def compiled(step):
        return torch.compile(
            step, backend="commsat", options={"objective": "bytes", "timeout": 300}
        )

    def gathers_nothing(launched):
        return set(launched) == {"allreduce"}

    shards = [torch.zeros(512, 32, device="cuda"), random(512, 32).cuda()]
    compare("Muon", compiled(muon), muon, shards, BF16_NOISE, gathers_nothing)

    x = random(64, 32, seed=0).cuda().requires_grad_()
    local = enumerate(random(4, 32, 32).cuda())
    arguments = [x, *(DTensor.from_local(w.clone(), mesh, [Shard(1 - i % 2)]) for i, w in local)]
    fast, plain = both_ways(compiled(branches)), both_ways(branches)
    compare("training", fast, plain, arguments, 1e-4, lambda launched: launched == {"allreduce": 2})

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
