"""Plans with commsat's kernels on gloo ranks, where each takes its fallback."""

import sys
from unittest import mock

import commsat
import pytest
import torch
import torch.distributed as dist
from commsat import kernels
from kernel_programs import decoder, experts, splits
from ranks import NO_KERNELS, close, gather, on_ranks, profiled, random, total, warnings_of_commsat
from torch.distributed.device_mesh import init_device_mesh
from torch.fx.experimental.proxy_tensor import make_fx


def calls(step, *arguments):
    """What `step` returns, and the names of the operators that it calls."""
    with torch.profiler.profile() as profile:
        result = step(*arguments)
    return result, [event.name for event in profile.events()]


def compiled(step, **options):
    return torch.compile(step, backend="commsat", options={"inductor": NO_KERNELS, **options})


def usable(on_this_rank=True):
    return mock.patch.object(kernels, "run_on", lambda device: on_this_rank)


@pytest.mark.parametrize("lacking", [None, 1])
@on_ranks(2)
def test_the_backend_fuses_norms_only_if_all_ranks_can(rank, lacking):
    decode = decoder(init_device_mesh("cpu", (2,)), 64, torch.float32)
    arguments, fast = (random(8, 64, seed=0), random(8, 2, 5, 16)), compiled(decode)
    with usable(rank != lacking):
        got, called = calls(fast, *arguments)
    close(got, decode(*arguments))
    assert calls(fast, *arguments)[1].count("commsat::collective") == (4 if lacking is None else 0)


@on_ranks(2)
def test_a_rank_that_recompiles_alone_keeps_the_fused_kernel(rank):
    def step(x, residual, extra):
        h = total(x) + residual
        return h, h * h.square().mean(-1, keepdim=True).rsqrt(), extra.sin()

    fast = compiled(step)
    with usable():
        for length in 3, 3 + rank:
            arguments = random(8, 64), random(8, 64, seed=0), random(length)
            close(fast(*arguments), step(*arguments))
        assert "commsat::collective" in calls(fast, *arguments)[1]


@on_ranks(2)
def test_emitted_python_runs_with_pytorch_alone(rank, tmp_path):
    def step(x, residual):
        h = total(x) + residual
        whole = gather(h.bfloat16())
        return h * h.square().sum(-1, keepdim=True).rsqrt(), whole.T @ whole

    arguments = random(8, 64), random(8, 64, seed=0)
    plan = commsat.optimize(commsat.capture(step, arguments, tmp_path / "job"))
    plan.save(path := tmp_path / f"plan{rank}.py")
    assert "@_peer_kernel" in path.read_text() and "symmetric=True" in path.read_text()
    scope = {"__name__": __name__}
    with mock.patch.dict(sys.modules, commsat=None):
        exec(path.read_text(), scope)
        got = scope["build"]()(*arguments)
    torch.testing.assert_close(got, step(*arguments), rtol=0.02, atol=0.5)


@on_ranks(2)
def test_a_loaded_step_with_updates_can_be_traced(rank, tmp_path):
    def step(*states):
        return total(torch.stack([state.mul_(0.5).sin() for state in states]))

    ours, theirs = ([x.clone() for x in random(4, 3)] for _ in range(2))
    plan = commsat.optimize(commsat.capture(step, ours, tmp_path / "job"))
    plan.save(path := tmp_path / f"plan{rank}.py")
    assert path.read_text().count("= _side_by_side(") == 1
    traced = make_fx(commsat.load(plan), tracing_mode="fake")(*ours)
    close((*traced(*ours), ours), (step(*theirs), theirs))


@pytest.mark.parametrize("capacity", ["proved", 80])
@on_ranks(4)
def test_dispatch_with_a_capacity_reads_nothing_on_the_host(rank, capacity):
    fast = torch.no_grad()(compiled(experts, capacity=capacity, objective="time"))
    tokens, weight = random(21, 8), random(8, 8)
    with torch._dynamo.config.patch(capture_scalar_outputs=True), warnings_of_commsat() as said:
        for seed in range(12):
            arguments = tokens, splits(21, seed), weight
            close(fast(*arguments), experts(*arguments))
    (graph,) = commsat.report().graphs[-1:]
    assert said == [] and (graph["before"]["host_syncs"], graph["after"]["host_syncs"]) == (1, 0)
    assert profiled(fast, *arguments)[1]["alltoall"] == 5


@on_ranks(2)
def test_more_rows_than_the_capacity_are_an_error(rank, tmp_path):
    (path := tmp_path / f"{rank}.graph").write_text(
        "commsat graph 1\nworld 2\ninput x: f32[6, 2]\ninput send: i64[2]\ninput receive: i64[2]\n"
        "output all_to_all_vdev(x, send, receive, capacity=5, group=world)"
    )
    step, even = commsat.load(path), torch.tensor([3, 3])
    with pytest.raises(RuntimeError, match="more rows arrive than the capacity, 5"):
        step(random(6, 2), even, even)
    with pytest.raises(RuntimeError, match="do not divide 6 rows"):
        step(random(6, 2), even - 1, even - 1)
    dist.barrier()


def newton_schulz(x, coefficients=(3.4445, -4.775, 2.0315)):
    a, b, c = coefficients
    x = x / x.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def in_gram_space(x, a=3.4445, b=-4.775, c=2.0315):
    """The published form: f16 after normalizing in f32, with one restart."""
    x = (x.float() / x.float().norm()).half()
    for steps in 2, 3:
        gram, q = x @ x.T, None
        for _ in range(steps):
            z = torch.addmm(gram, gram, gram, beta=b, alpha=c)
            q = z + a * torch.eye(len(z)).half() if q is None else torch.addmm(q, q, z, beta=a)
            half = torch.addmm(gram, gram, z, beta=a)
            gram = torch.addmm(half, z, half, beta=a)
        x = q @ x
    return x.bfloat16()


@on_ranks(1)
def test_gram_space_is_as_accurate_as_the_published_form(rank, tmp_path):
    def plan(step, name):
        job = commsat.capture(step, [torch.empty(64, 32768).bfloat16()], tmp_path / name)
        return commsat.optimize(job, numerics="aggressive")

    found = plan(newton_schulz, "usual")
    assert ": f16[64, 64]" in found.graph
    step = commsat.load(found)
    u, _, v = torch.linalg.svd(random(64, 32768).double(), full_matrices=False)
    for condition in 1e2, 1e4, 1e8:
        x = (u * torch.logspace(0, -1, 64, base=condition) @ v).bfloat16()
        exact = newton_schulz(x.double())
        ours, theirs = ((y - exact).norm() / exact.norm() for y in (*step(x), in_gram_space(x)))
        print(condition, ours, theirs, (newton_schulz(x) - exact).norm() / exact.norm())
        assert ours <= 1.05 * theirs
    # This iteration grows beyond the range of f16, and so must stay in bf16.
    assert ": f16[" not in plan(lambda x: newton_schulz(x, (3.0, 0.5, 0.5)), "growing").graph
