"""Tests commsat's kernels as PyTorch operators, under torchrun. The ranks may share a GPU.

Arguments name the checks to run, which are by default all but the last, since that ends the job.
"""

import itertools
import os
import sys
import time
from datetime import timedelta

import commsat.kernels  # noqa: F401
import torch
import torch.distributed as dist
from kernel_programs import decoder, experts, splits
from operator_programs import loaded
from ranks import gather, random, warnings_of_commsat
from torch.distributed.device_mesh import init_device_mesh

REPLAYS = int(os.environ.get("REPLAYS", 1000))


def compiled(step, **options):
    return torch.compile(step, backend="commsat", options={"cluster": "h100-sxm", **options})


def kernels_of(step, *arguments):
    with torch.profiler.profile() as profile:
        step(*arguments)
        torch.cuda.synchronize()
    return [event.name for event in profile.events() if event.device_type.name == "CUDA"]


def captured(step, *arguments):
    """Capturing fails if the step waits for the host."""
    step(*arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, step(*arguments)


def products():
    """Small integers make every sum exact."""
    shapes = [(24, 40), (2, 1001, 523), (3, 2048, 1024), (1024, 16384)]
    for shape, dtype, turned, skip in itertools.product(
        shapes, (torch.bfloat16, torch.float16), (False, True), (0, 1)
    ):
        x = torch.randint(-1, 2, (skip + torch.Size(shape).numel(),), device="cuda").to(dtype)[
            skip:
        ]
        x = x.view(*shape[:-2], shape[-1], shape[-2]).mT if turned else x.view(shape)
        c = x[..., :8] @ x[..., :8].mT

        def both(x=x, c=c, turned=turned):
            gram = torch.ops.commsat.product(x, x.mT, c, 0.5, -2, True, False)
            return gram, torch.ops.commsat.product(c, x, x, 1, 3, False, turned)

        graph, got = captured(both)
        graph.replay()
        wide, addend = x.double(), c.double()
        wanted = 0.5 * wide @ wide.mT - 2 * addend, addend @ wide + 3 * wide
        assert all(torch.equal(a, b.to(dtype)) for a, b in zip(got, wanted, strict=True)), shape


def muon():
    def step(grads):
        def orthogonalized(x):
            x = x / x.norm().clamp(min=1e-7)
            for _ in range(5):
                gram = x.T @ x
                x = 3.4445 * x + x @ (-4.775 * gram + 2.0315 * gram @ gram)
            return x.chunk(dist.get_world_size())[dist.get_rank()]

        return [orthogonalized(gather(grad)) for grad in grads]

    grads = list(random(4, 8192 // dist.get_world_size(), 2048).cuda().bfloat16())
    grads = [grad.clone() for grad in grads]
    exact = torch.stack(step([grad.float() for grad in grads]))
    usual = (torch.stack(step(grads)) - exact).norm()
    for numerics in "reassociate", "aggressive":
        fast = compiled(step, numerics=numerics)
        assert (error := (torch.stack(fast(grads)) - exact).norm()) < 1.2 * usual, (error, usual)
        assert "symmetric_product" in kernels_of(fast, grads)


def every_form_of_the_all_reduce():
    norm = "y = mul(h, rsqrt(sum(mul(h, h), dims=[1])))\n"
    quantized = (
        "scale = div(amax(abs(y), dims=[1]), 127)\noutput scale, cast(div(y, scale), dtype=i8)"
    )
    outputs = "output h, y", "output y", quantized
    for shape, shots, output in itertools.product(
        [(5, 6), (37, 1001), (300, 4096)], (1, 2), outputs
    ):
        step = loaded(
            f"input x: bf16{list(shape)}\ninput r: bf16{list(shape)} replicated\n"
            f'h = add(all_reduce(x, op="sum", group=world, shots={shots}), r)\n{norm}{output}'
        )
        for seed in range(3):
            own = torch.Generator().manual_seed(seed)
            r, *parts = (
                torch.randint(-2, 3, (1 + dist.get_world_size(), *shape), generator=own)
                .cuda()
                .bfloat16()
            )
            h = sum(parts) + r
            y = h * (h * h).sum(1, keepdim=True).rsqrt()
            scale = y.abs().amax(1, keepdim=True) / 127
            wanted = [(h, y), (y,), (scale, (y / scale).to(torch.int8))][outputs.index(output)]
            for got, x in zip(step(parts[dist.get_rank()], r), wanted, strict=True):
                torch.testing.assert_close(got, x, rtol=0.02, atol=int(x.dtype == torch.int8))


def decode():
    step = decoder(init_device_mesh("cuda", (dist.get_world_size(),)), 1024, torch.bfloat16)
    tokens = random(8, 16, 1024, seed=0).cuda().bfloat16()
    cache = random(16, 64 // dist.get_world_size(), 9, 16).cuda().bfloat16()
    fast, x, wanted = compiled(step), tokens[0].clone(), [step(x, cache) for x in tokens]
    graph, got = captured(fast, x, cache)
    launched = kernels_of(graph.replay)
    assert sum("commsat_all_reduce" in name for name in launched) == 4, launched
    assert not any("nccl" in name for name in launched), launched
    for replay in range(REPLAYS):
        x.copy_(tokens[replay % 8])
        graph.replay()
        error = (got - wanted[replay % 8]).float().norm() / wanted[replay % 8].float().norm()
        assert error < 0.01, (replay, error)


def dispatch():
    torch._dynamo.config.capture_scalar_outputs = True
    fast = torch.no_grad()(compiled(experts, capacity="proved"))
    tokens, send, weight = random(64, 32).cuda(), splits(64, 0).cuda(), random(32, 32).cuda()
    graph, got = captured(fast, tokens, send, weight)
    assert sum("commsat_all_to_all" in name for name in kernels_of(graph.replay)) == 2
    for seed in range(8):
        send.copy_(splits(64, seed))
        graph.replay()
        torch.testing.assert_close(got, experts(tokens, send, weight), rtol=1e-4, atol=1e-4)


def ranks_that_cannot_map_use_nccl():
    step = loaded(
        "input x: f32[6, 2]\ninput send: i64[2]\n"
        "output all_to_all_vdev(x, send, send, capacity=7, group=world)"
    )
    x, send = random(6, 2).cuda(), torch.tensor([3, 3]).cuda()
    allowed = os.environ.pop(OVERLAPPING)
    graph, (got,) = captured(step, x, send)
    os.environ[OVERLAPPING] = allowed
    graph.replay()
    assert torch.equal(got[:6], gather(x).view(2, 2, 3, 2)[:, dist.get_rank()].flatten(0, 1))


def an_absent_rank_is_named():
    group = dist.new_group(timeout=timedelta(seconds=5))
    nodes = 'input x: f32[4]\noutput all_reduce(x, op="sum", group=world, shots=1)'
    step = loaded(nodes, groups=[group])
    dist.barrier()
    step(torch.ones(4).cuda())
    if dist.get_rank() == 1:
        time.sleep(30)
    step(torch.ones(4).cuda())
    torch.cuda.synchronize()


OVERLAPPING = "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"
CHECKS = [
    products,
    muon,
    every_form_of_the_all_reduce,
    decode,
    dispatch,
    ranks_that_cannot_map_use_nccl,
]


def main():
    rank = int(os.environ["RANK"])
    os.environ.update({"NCCL_HOSTID": f"rank{rank}", "NCCL_IB_DISABLE": "1", OVERLAPPING: "1"})
    torch.cuda.set_device(0)
    dist.init_process_group("nccl")
    for check in [globals()[name] for name in sys.argv[1:]] or CHECKS:
        with warnings_of_commsat() as said:
            check()
        assert bool(said) == (check is ranks_that_cannot_map_use_nccl and rank == 0), said
        if rank == 0:
            print(f"{check.__name__} passes", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
