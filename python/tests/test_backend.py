"""`torch.compile(backend="commsat")` against eager PyTorch, on real ranks."""

from unittest import mock

import commsat
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as fc
from programs import blend, halve_and_sum
from ranks import (
    PLANNED,
    close,
    gather,
    launches,
    on_ranks,
    profiled,
    random,
    total,
    warnings_of_commsat,
)
from torch._dynamo.utils import counters
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard


def compiled(step, dynamic=False, **options):
    options = {"objective": "bytes", **options}
    return torch.compile(step, backend="commsat", fullgraph=True, dynamic=dynamic, options=options)


def check(step, *arguments, **options):
    """Compares results and mutations with eager PyTorch's, and returns the launches."""
    fast = compiled(step, **options)
    with warnings_of_commsat() as said:
        fast(*(x.clone() for x in arguments))
    assert said == []
    ours, theirs = [x.clone() for x in arguments], [x.clone() for x in arguments]
    got, launched = profiled(fast, *ours)
    close((got, ours), (step(*theirs), theirs))
    return launched


@on_ranks(2)
def test_muon_loses_its_gather_and_keeps_its_mutations(rank):
    def step(weight, grad, momentum):
        momentum.lerp_(grad, 0.05)
        x = gather(grad.lerp(momentum, 0.95)).T
        x = x / (x.norm() + 1e-7)
        for _ in range(2):
            gram = x @ x.T
            x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
        weight.add_(x.T.chunk(2)[rank], alpha=-0.5)

    assert set(check(step, *random(3, 128, 4))) == {"allreduce"}


@on_ranks(2)
def test_forward_and_backward_are_both_rewritten(rank):
    mesh = init_device_mesh("cpu", (2,))

    def step(x, *weights):
        def branch(up, down):
            return (DTensor.from_local(x, mesh, [Replicate()]) @ up @ down).full_tensor()

        return branch(*weights[:2]) + branch(*weights[2:])

    def both_ways(function):
        y = function(x, *weights)
        return y, torch.autograd.grad(y.square().sum(), x)

    x = random(8, 4, seed=0).requires_grad_()
    weights = [
        DTensor.from_local(w, mesh, [Shard(1 - i % 2)]) for i, w in enumerate(random(4, 4, 4))
    ]
    fast = compiled(step)
    both_ways(fast)
    (got, after), (wanted, before) = profiled(both_ways, fast), profiled(both_ways, step)
    close(got, wanted)
    assert (before, after) == ({"allreduce": 4}, {"allreduce": 2})


@on_ranks(2)
def test_replication_comes_from_placements_or_a_mark(rank):
    def step(x, w):
        return gather(x) @ (w.to_local() if isinstance(w, DTensor) else w)

    x, w, mesh = random(16, 8), random(8, 2, seed=0), init_device_mesh("cpu", (2,))

    def gathered_columns(weight):
        torch._dynamo.reset()
        fast = compiled(step)
        close(fast(x, weight), step(x, weight))
        with torch.profiler.profile(record_shapes=True) as profile:
            fast(x, weight)
        return next(e.input_shapes[0][1] for e in profile.events() if "all_gather_into" in e.name)

    assert gathered_columns(random(8, 2)) == 8
    assert gathered_columns(DTensor.from_local(w, mesh, [Replicate()])) == 2
    assert gathered_columns(commsat.replicated(w.clone())) == 2
    close(compiled(step)(x, random(8, 2)), step(x, random(8, 2)))
    with warnings_of_commsat() as said:
        assert gathered_columns(commsat.replicated(random(8, 1))) == 8
    assert "`l_w_` is said to be replicated, but differs between ranks 0 and 1" in said[0]
    assert gathered_columns(DTensor.from_local(random(8, 3), mesh, [Replicate()])) == 8


UPDATES = {
    "by a local value": (lambda w, g: w.add_(g), False),
    "by a constant of the rank": (lambda w, g: w.mul_(2 + dist.get_rank()), False),
    "in a part": (lambda w, g: w[:2].copy_(g[:2]), False),
    "by a reduced value": (lambda w, g: w.mul_(0.5).sub_(gather(g)[:4]), True),
}


@pytest.mark.parametrize("how", UPDATES)
@on_ranks(2)
def test_an_input_is_replicated_only_if_its_update_is(rank, how):
    update, stays_replicated = UPDATES[how]

    def step(w, g):
        out = total(w) * 1.5
        update(w, g)
        return out

    ours, theirs, fast = commsat.replicated(torch.ones(4)), torch.ones(4), compiled(step)
    for _ in range(3):
        got, launched = profiled(fast, ours, random(4))
        close(got, step(theirs, random(4)))
    assert ("allreduce" not in launched) == stays_replicated


@on_ranks(2)
def test_caches_notice_a_change_of_rules_or_options(rank, tmp_path):
    def step(x):
        whole = gather(x)
        return whole.T @ whole

    def launches(**options):
        torch._dynamo.reset()
        return set(check(step, random(32, 2), **options))

    rules = tmp_path / f"{rank}" / "own.rules"
    rules.parent.mkdir()
    transpose = """
        /// Transposes a gather.
        rule t { transpose(all_gather(a, dim=0, group=g), perm=[1, 0])
            => all_gather(transpose(a, perm=[1, 0]), dim=1, group=g) }
    """
    contract = """
        /// Contracts two gathers.
        rule c { matmul(all_gather(a, dim=1, group=g), all_gather(b, dim=0, group=g))
            => all_reduce(matmul(a, b), op="sum", group=g) where ndim(a) == 2, ndim(b) == 2 }
    """
    own = {"rules": rules, "default_rules": False, "check_rules": False}
    assert launches() == {"allreduce"}
    assert launches(numerics="exact") == {"allgather"}
    rules.write_text(transpose)
    assert launches(**own) == {"allgather"}
    rules.write_text(transpose + contract)
    hits = counters["inductor"]["fxgraph_cache_hit"]
    assert launches(**own) == {"allreduce"}
    assert counters["inductor"]["fxgraph_cache_hit"] > hits


@on_ranks(2)
def test_one_plan_serves_every_size(rank):
    def step(x):
        whole = gather(x)
        return whole.T @ whole

    fast, graphs = compiled(step, dynamic=None), counters["stats"]["unique_graphs"]
    for rows in (8, 6, 50):
        x = random(rows, 3)
        torch._dynamo.mark_dynamic(x, 0)
        fast(x)
        got, launched = profiled(fast, x)
        close(got, step(x))
        assert launched == {"allreduce": 1}
    assert counters["stats"]["unique_graphs"] == graphs + 1


@on_ranks(2)
def test_what_commsat_does_not_model_is_left_alone(rank):
    @torch.library.custom_op("tests::strides", mutates_args=())
    def strides(x: torch.Tensor) -> torch.Tensor:
        return torch.tensor(x.stride())

    strides.register_fake(lambda x: x.new_empty(x.ndim, dtype=torch.int64))

    def step(x, counts):
        whole = gather(x)
        gram = (whole.T @ whole).T
        own = whole.chunk(2)[rank]
        seen = strides(gram)
        send, receive = counts.tolist(), fc.all_to_all_single(counts, None, None, dist.group.WORLD)
        moved = gather(fc.all_to_all_single(x, receive.tolist(), send, dist.group.WORLD).sum(0))
        return gram, gram[0], None, own, seen, moved

    x, counts = random(16, 2), torch.tensor([[16, 0], [9, 7]][rank])
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        assert check(step, x, counts) == {"allreduce": 1, "alltoall": 2, "allgather": 1}
        gram, row, _, own, *_ = compiled(step)(x, counts)
    assert gram.stride() == (1, 2) and row.data_ptr() == gram.data_ptr()
    assert own.data_ptr() != x.data_ptr()


@on_ranks(4)
def test_groups_are_read_from_the_live_job(rank):
    group = init_device_mesh("cpu", (2, 2)).get_group(0)

    def step(x):
        whole = gather(x, group)
        return whole.T @ whole

    assert check(step, random(32, 2)) == {"allreduce": 1}
    if rank % 2:
        assert check(step, random(64, 2), ranks=[1, 3]) == {"allreduce": 1}


@on_ranks(1)
def test_options_are_checked_also_without_peers(rank):
    close(compiled(lambda x: x @ x)(torch.eye(2)), torch.eye(2))
    close(compiled(lambda x: x @ x, mode="reduce-overhead")(torch.eye(2)), torch.eye(2))
    with mock.patch("torch._inductor.cudagraph_trees.reset_cudagraph_trees") as free_pools:
        torch._dynamo.reset()
    free_pools.assert_called()
    with pytest.raises(Exception, match="unknown option `numeric`; there are cluster"):
        compiled(lambda x: x @ x, numeric="exact")(torch.eye(2))
    with pytest.raises(Exception, match='invalid value "rough" for `numerics`'):
        compiled(lambda x: x @ x, numerics="rough")(torch.eye(2))


@on_ranks(2)
def test_inductor_does_not_overwrite_a_part_of_a_bucket(rank):
    def step(x, y):
        part = x.sum(0, keepdim=True)
        return part.T, total(part) + 1, total(y) + 1

    x, y = random(2, 16, 4)
    assert launches(compiled(step), step, x, y) == PLANNED


@on_ranks(2)
def test_inductor_does_not_write_what_a_collective_is_reading(rank):
    def step(x):
        own, whole = gather(x).tanh().chunk(2)[rank], gather(x)
        x[:, 1].zero_()
        return own + 1, whole

    assert check(step, random(8, 4), objective="time") == {"allgather": 1}


@on_ranks(2)
def test_inductor_reads_a_tensor_before_a_custom_operator_writes_it(rank):
    def step(x, y):
        summed = total(y) + total(y.sin())
        half = x * 0.5
        blend(summed, 0.25, x)
        return x * half.sin()

    assert check(step, *random(2, 8, 4)) == PLANNED


@on_ranks(2)
def test_inductor_keeps_equal_results_apart(rank):
    def step(x):
        summed = total(x) + total(x.sin())
        return summed[:, 2:], gather(summed).chunk(2)[rank]

    view, copy = compiled(step, inductor={"fallback_by_default": True})(random(8, 4))
    assert view.untyped_storage().data_ptr() != copy.untyped_storage().data_ptr()


@on_ranks(2)
def test_inductor_does_not_return_a_written_input_as_a_sum(rank):
    def step(x):
        summed = gather(total(x).chunk(2)[rank])
        x.copy_(total(x) / 4)
        return halve_and_sum(summed), summed

    assert check(step, random(8, 4)) == PLANNED
