"""Attention, complex numbers, bitwise reductions and messages, against PyTorch on gloo ranks."""

import subprocess
import sys

import commsat
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F
from operator_programs import (
    SHAPES,
    check_attention,
    check_bits_and_permutes,
    dumped,
    llama,
)
from ranks import close, gather, on_ranks, random, total
from safetensors.torch import load_file, save_file
from torch.distributed.device_mesh import init_device_mesh


def in_our_runtime(plan, arguments, folder):
    """This rank's outputs on the CPU back end. `arguments` are the plan's first inputs."""
    rank, names = (
        dist.get_rank(),
        [x.split()[1][:-1] for x in plan.graph.splitlines() if x.startswith("input ")],
    )
    tensors = {name: x.detach().contiguous() for name, x in zip(names, arguments, strict=True)}
    save_file(tensors, folder / f"rank{rank}.safetensors")
    dist.barrier()
    if rank == 0:
        plan.save(path := folder / "plan.graph")
        options = ["--inputs", folder, "--outputs", folder / "out"]
        subprocess.run([sys.executable, "-m", "commsat", "run", path, *options], check=True)
    dist.barrier()
    outputs = load_file(folder / "out" / f"rank{rank}.safetensors")
    return [outputs[f"out{index}"] for index in range(len(outputs))]


def check(step, arguments, folder, trace=commsat.capture):
    """Returns the plan, which must give what `step` does in both runtimes."""
    plan = commsat.optimize(
        trace(step, arguments, folder), world_size=dist.get_world_size(), verify=True
    )
    wanted = tuple(step(*(x.clone() for x in arguments)))
    close(commsat.load(plan)(*(x.clone() for x in arguments)), wanted)
    pairs = [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in wanted]
    close(in_our_runtime(plan, arguments, folder), pairs)
    return plan


@on_ranks(1)
def test_emitted_attention_takes_any_offset_and_bias(rank):
    for lengths, offset in SHAPES:
        for biased in False, True:
            check_attention(torch.float32, "cpu", lengths, offset, biased)
    check_attention(torch.bfloat16, "cpu", (5, 12), 3)


@on_ranks(1)
def test_attention_of_any_dimensions_and_masks_is_imported(rank, tmp_path):
    attend = F.scaled_dot_product_attention

    def gradients(q, k, mask):
        leaves = [x.detach().requires_grad_() for x in (q, k[:, :2])]
        out = attend(*leaves, leaves[1].cos(), mask, enable_gqa=True, scale=0.7)
        return torch.autograd.grad(out.sin().sum(), leaves)

    def step(q, k, mask):
        return (
            attend(q[0, 0], k[0, 0], k[0, 1], mask > 0),
            attend(q[0], k[0], k[1, ..., :3], is_causal=True),
            attend(q[None], k[None], k[None], mask),
        )

    arguments = random(2, 4, 5, 8), random(2, 4, 7, 8, seed=5), random(5, 7)
    assert check(step, arguments, tmp_path).graph.count(" = attention(") == 3
    assert " = attention_backward(" in check(gradients, arguments, tmp_path, dumped).graph


@on_ranks(2)
def test_llama_runs_forward_and_backward_with_no_opaque_call(rank, tmp_path):
    step, arguments = llama(init_device_mesh("cpu", (2,)), torch.float32)
    plan = check(step, arguments, tmp_path, dumped)
    assert plan.graph.count(" = attention") == 4


@on_ranks(2)
def test_complex_numbers_are_computed_as_pairs(rank, tmp_path):
    def step(z, x):
        w = torch.polar(x.abs(), x) * z.conj() + 2 - x
        w[1].mul_(z[0])
        stacked = torch.stack([w, -z / 3], -1).transpose(-1, 0).reshape(2, -1)[:, 1:5]
        return (
            total(w) - total(z * x),
            gather(stacked.sum(-1)).abs(),
            torch.cat([w, z], -1).permute(-1, 0).imag,
            torch.complex(x, x * 1e30).abs() / 1e30,
            x.view(torch.complex64).to(torch.complex128)[2 - torch.arange(2)].real.float(),
        )

    plan = check(step, (torch.view_as_complex(random(3, 4, 2)), random(3, 4)), tmp_path)
    assert plan.graph.count("all_reduce(") == 1


@on_ranks(2)
def test_other_complex_operators_stay_calls(rank, tmp_path):
    def step(z, x):
        row = z[1]
        row.exp_()
        return torch.fft.fft(z * x).real, total(z @ z.mH), z.sum()

    ours, theirs, x = *(torch.view_as_complex(random(3, 4, 2)) for _ in range(2)), random(3, 4)
    plan = commsat.optimize(commsat.capture(step, (ours, x), tmp_path))
    close((commsat.load(plan)(ours, x), ours), (step(theirs, x), theirs))


@on_ranks(2)
def test_bitwise_reductions_and_permutes_in_emitted_python(rank):
    check_bits_and_permutes("cpu")


@pytest.mark.parametrize("pattern, permutes", [("ring", 1), ("halo", 2), ("relay", 4)])
@on_ranks(4)
def test_sends_and_receives_become_permutes(rank, tmp_path, pattern, permutes):
    c10d, right, left = torch.ops._c10d_functional, (rank + 1) % 4, (rank - 1) % 4

    def send(x, peer):
        return c10d.isend(x, peer, 0, "0")

    def receive(x, peer):
        return c10d.irecv(torch.empty_like(x), peer, 0, "0")

    def ring(x):
        sent, arrived = send(x * 2, right), receive(x, left)
        c10d.wait_tensor(sent)
        return [c10d.wait_tensor(arrived) + x]

    def halo(x):
        peers = [peer for peer in (rank - 1, rank + 1) if 0 <= peer < 4]
        posted = [receive(x, peer) for peer in peers] + [send(x + peer, peer) for peer in peers]
        return [sum([c10d.wait_tensor(post) for post in posted][: len(peers)], x)]

    def relay(x):
        if rank == 0:
            return ring(x)
        y = c10d.wait_tensor(receive(x, left)) + x
        c10d.wait_tensor(send(y, right))
        return [y]

    plan = check({"ring": ring, "halo": halo, "relay": relay}[pattern], [random(3)], tmp_path)
    assert 0 < plan.graph.count("permute(") <= permutes


def _as_a_gpu_returns_it(q, k, v, *arguments, **keywords):
    out, log_sum = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v)
    state = torch.empty(2, dtype=torch.uint64), torch.empty((), dtype=torch.uint64)
    return out, log_sum, None, None, q.shape[2], k.shape[2], *state, q.new_empty(0)


@pytest.mark.parametrize("kernel", ["cpu", "flash"])
@on_ranks(2)
def test_the_backend_merges_attention_over_gathered_keys(rank, kernel):
    def decode(q, k, v):
        k, v = (collectives.all_gather_tensor(x, 2, dist.group.WORLD) for x in (k, v))
        if kernel == "flash":
            return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v)[0]
        return F.scaled_dot_product_attention(q, k, v)

    library = torch.library.Library("aten", "IMPL")
    library.impl("_scaled_dot_product_flash_attention", _as_a_gpu_returns_it, "CPU")
    q = commsat.replicated(torch.linspace(-1, 1, 64).reshape(1, 4, 1, 16))
    k, v = random(1, 4, 64, 16), random(1, 4, 64, 16)
    compiled = torch.compile(decode, backend="commsat", options={"objective": "bytes"})
    close(compiled(q, k, v), decode(q, k, v))
    planned = commsat.report().graphs[-1]
    assert planned["after"]["wire_bytes"] * 50 < planned["before"]["wire_bytes"]
    library._destroy()
