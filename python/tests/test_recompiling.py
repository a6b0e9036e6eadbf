"""Ranks recompile alone or together, and a job that Inductor would finish still finishes."""

from unittest import mock

import commsat
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from commsat._backend import voting
from commsat._backend.history import HISTORY
from ranks import (
    NO_KERNELS,
    ORIGINAL,
    PLANNED,
    close,
    gather,
    gram,
    launches,
    on_ranks,
    profiled,
    random,
    total,
)


def compiled(step, dynamic=None, **options):
    options = {"objective": "bytes", "inductor": NO_KERNELS, **options}
    return torch.compile(step, backend="commsat", dynamic=dynamic, options=options)


class Unshard(torch.autograd.Function):
    @staticmethod
    def forward(_, shard):
        return gather(shard)

    @staticmethod
    def backward(_, grad):
        c10d, world = torch.ops._c10d_functional, dist.group.WORLD
        scattered = c10d.reduce_scatter_tensor(grad.contiguous(), "sum", 2, world.group_name)
        return c10d.wait_tensor(scattered)


def loss_of_a_layer(x, *shards):
    up, gate, down = map(Unshard.apply, shards)
    h = F.rms_norm(x, x.shape[-1:])
    return (x + (F.silu(h @ gate) * (h @ up)) @ down).square().mean()


def with_gradients(step):
    def run(x, *weights):
        loss = step(x, *weights)
        return loss, torch.autograd.grad(loss, weights)

    return run


@pytest.mark.parametrize("dynamic", [None, False])
@on_ranks(2)
def test_each_rank_meets_new_lengths_by_itself(rank, dynamic):
    shards = [shard.clone().requires_grad_() for shard in random(3, 4, 8)]
    fast, plain = map(with_gradients, (compiled(loss_of_a_layer, dynamic), loss_of_a_layer))
    for lengths in [(8, 8), (8, 12), (1, 12)]:
        launched = launches(fast, plain, random(2, lengths[rank], 8), *shards)
        assert launched == {"allgather": 1, "reduce_scatter": 1}, lengths


@on_ranks(2)
def test_a_new_length_inside_the_work_that_the_plan_has_merged(rank):
    def step(x, dy, dz):
        return total(x.T @ dy) + total(x.T @ dz)

    fast = compiled(step, inductor={})
    for lengths in [(6, 6), (9, 6)]:
        assert launches(fast, step, *random(3, lengths[rank], 4)) == PLANNED


@on_ranks(2)
def test_a_short_batch_is_not_gathered_in_place_of_its_sum(rank):
    def covariance(x):
        return total(x.T @ x)

    fast = compiled(covariance)
    for lengths in [(2, 2), (3, 2)]:
        assert launches(fast, covariance, random(lengths[rank], 64)) == {"allreduce": 1}


@on_ranks(2)
def test_state_is_gathered_where_that_sends_less_than_its_sum(rank):
    def covariance(state, grad):
        state.add_(grad)
        return total(state.T @ state)

    state, grad = random(2, 2, 64).clone()
    fast = compiled(covariance)
    fast(state := state.clone(), grad)
    result, launched = profiled(lambda: fast(state, grad))
    assert launched == {"allgather": 1}
    close(result, total(state.T @ state))


def statistics(x, _):
    return total(x.sum(0)), total(x.square().sum(0)), total(x.var(0))


def loss_and_accuracy(x, labels):
    return total(F.cross_entropy(x, labels)), total((x.argmax(1) == labels).float().mean())


@pytest.mark.parametrize("step", ["statistics", "loss_and_accuracy"])
@on_ranks(2)
def test_a_new_length_before_a_bucket(rank, step):
    step = globals()[step]
    fast = compiled(step)
    for lengths in [(4, 4), (4, 5), (4, 4)]:
        x = random(lengths[rank], 3)
        assert launches(fast, step, x, x.argmin(1)) == PLANNED


def twice_or_not(x, differs):
    return total(x.sin()), total(x.cos() if differs else x.sin()) + 1


@on_ranks(2)
def test_one_rank_alone_scales_and_logs(rank):
    def step(a, b, word):
        result = total(a.sin() * len(word)) + total(b.cos())
        return (result, result.norm(), a.sum()) if word == "log" else result

    fast = compiled(step)
    for words in [("no", "no"), ("log", "no"), ("no", "quiet")]:
        assert launches(fast, step, *random(2, 4), words[rank]) == PLANNED


@on_ranks(2)
def test_a_rank_that_compiles_the_same_graph_again(rank):
    def step(x):
        return gram(x)

    assert launches(compiled(step), step, random(32, 2)) == PLANNED
    if rank:
        torch._dynamo.reset()
    assert launches(compiled(step), step, random(32, 2)) == PLANNED


def rows_or_gram(x, wants_rows):
    return gather(x).cumsum(0) if wants_rows else gram(x)


def after_a_break(x, breaks):
    if breaks:
        torch._dynamo.graph_break()
    return gram(x)


@pytest.mark.parametrize(
    ("step", "agreed", "lone", "why"),
    [
        ("rows_or_gram", [(32, 2), False], [(32, 2), True], "has merged `all_gather"),
        ("twice_or_not", [(32, 2), False], [(32, 2), True], "operand of `all_reduce"),
        ("after_a_break", [(32, 2), False], [(32, 2), True], "breaks in another place"),
        ("after_a_break", [(32, 2), True], [(32, 2), False], "breaks in another place"),
        ("after_a_break", [(32, 2), False], [(16, 4), False], "operand of `all_gather"),
    ],
)
@on_ranks(2)
def test_a_rank_that_cannot_keep_to_a_running_plan_says_why(rank, step, agreed, lone, why):
    step = globals()[step]
    fast = compiled(step, dynamic=False)
    assert launches(fast, step, random(*agreed[0]), agreed[1]) == PLANNED
    (site,) = HISTORY.sites.values()
    if rank == 0:
        # It only counts the call, so that no collective is left waiting.
        site.voting.enter(site.variants[0].plan, None)
        return
    error = pytest.raises(commsat.Error, match=f"rank 1 alone has changed its graph .*{why}")
    with torch._dynamo.config.patch(suppress_errors=True), error:
        compiled(step, dynamic=False, timeout=2)(random(*lone[0]), lone[1])


@on_ranks(2)
def test_ranks_that_pick_different_graphs_run_the_original(rank):
    fast, x = compiled(rows_or_gram), random(32, 2)
    for wants_rows in (False, True, False):
        assert launches(fast, rows_or_gram, x, wants_rows) == (ORIGINAL if wants_rows else PLANNED)
    assert launches(fast, rows_or_gram, x, rank == 0) == ORIGINAL


@on_ranks(2)
def test_voting_ends_and_starts_again(rank):
    fast, x = compiled(rows_or_gram), random(32, 2)
    with mock.patch.object(voting, "UNANIMOUS_CALLS", 3):
        for wants_rows in (False, True, False, False, False):
            close(fast(x, wants_rows), rows_or_gram(x, wants_rows))
    with mock.patch.object(voting, "store", side_effect=AssertionError("a request")):
        assert launches(fast, rows_or_gram, x, False) == PLANNED
    assert launches(fast, rows_or_gram, x, True) == ORIGINAL
    assert launches(fast, rows_or_gram, x, rank == 1) == ORIGINAL


def scaled_sum(a, b, word):
    return (total(a) + total(b)) * len(word)


@pytest.mark.parametrize("changing", [[0, 1], [0], [1]])
@on_ranks(2)
def test_ranks_that_reach_the_recompile_limit(rank, changing):
    fast = compiled(scaled_sum)
    with torch._dynamo.config.patch(recompile_limit=2):
        for count in range(1, 7):
            arguments = *random(2, 4), "a" * (count if rank in changing else 1)
            close(fast(*arguments), scaled_sum(*arguments))
            (site,) = HISTORY.sites.values()
            site.voting.timeout = 1 if count > 1 else site.voting.timeout
        assert not torch._dynamo.config.fail_on_recompile_limit_hit


@on_ranks(2)
def test_a_retained_graph_gives_the_same_gradients_twice(rank):
    def step(x, w):
        return (torch.relu(x @ w).sin() @ w).cos().sum()

    x, w = (each.clone().requires_grad_() for each in random(2, 4, 4))
    loss = compiled(step, inductor={})(x, w)
    for retains in (True, True, False):
        got = torch.autograd.grad(loss, (x, w), retain_graph=retains)
        close(got, torch.autograd.grad(step(x, w), (x, w)))
