"""One rank fails, differs, is late or recompiles alone: right results or an error, never a hang."""

import time
from dataclasses import replace
from unittest import mock

import commsat
import pytest
import torch
import torch.distributed as dist
from commsat._backend import meeting, offer, splice
from ranks import close, gather, on_ranks, profiled, random, warnings_of_commsat

ORIGINAL, PLANNED = {"allgather": 1}, {"allreduce": 1}


def gram(x):
    whole = gather(x)
    return whole.T @ whole


def compiled(step, **options):
    options = {"objective": "bytes", **options}
    return torch.compile(step, backend="commsat", dynamic=False, options=options)


def launches(fast, step, *arguments):
    """Checks two calls, of which the first may compile."""
    close(fast(*arguments), step(*arguments))
    got, launched = profiled(fast, *arguments)
    close(got, step(*arguments))
    return launched


def keeps_original(step, why, **options):
    with warnings_of_commsat() as said:
        assert launches(compiled(step, **options), step, random(32, 2)) == ORIGINAL
    assert len(said) == 1 and why in said[0], said


def impatient():
    """Shortens the meetings of a function that has been compiled with ample time."""
    wait = meeting.Meeting._await

    def short(self, names):
        return wait(replace(self, timeout=0.5), names)

    return mock.patch.object(meeting.Meeting, "_await", short)


def raises_alone(rank, step, agreed, lone, why):
    """All ranks call `step` with the `agreed` arguments, and then rank 1 with the `lone` ones."""
    fast = compiled(step)
    assert launches(fast, step, *agreed) == PLANNED
    if rank:
        with impatient(), pytest.raises(commsat.Error, match=why):
            fast(*lone)


@on_ranks(2)
def test_a_rank_that_cannot_read_its_rules(rank, tmp_path):
    rules = [tmp_path / "missing.rules"] * rank
    keeps_original(lambda x: gram(x), "rank 1 failed: cannot read", rules=rules)


@on_ranks(2)
def test_a_rank_that_fails_to_prepare_the_plan(rank):
    trace = mock.Mock(side_effect=MemoryError("no room")) if rank else splice.trace
    with mock.patch.object(splice, "trace", trace):
        keeps_original(lambda x: gram(x), "rank 1 failed: MemoryError: no room")


@on_ranks(2)
def test_a_rank_that_holds_another_plan(rank):
    with mock.patch.object(meeting, "digest", (lambda _: "other") if rank else offer.digest):
        keeps_original(lambda x: gram(x), "rank 1 holds another plan")


@on_ranks(2)
def test_a_rank_with_other_options(rank):
    cluster = ["h100-sxm", "a100-sxm"][rank]
    keeps_original(lambda x: gram(x), "ranks 0 and 1 differ in their options", cluster=cluster)


@on_ranks(2)
def test_a_rank_with_another_graph(rank):
    keeps_original(
        lambda x: (gram(x), x.T @ x)[: rank + 1], "outputs may differ only in their sizes"
    )


@pytest.mark.parametrize("late", [0, 1])
@on_ranks(2)
def test_a_rank_that_is_late(rank, late):
    store = dist.distributed_c10d._get_default_store()
    hold = meeting.Meeting.hold

    def hold_after_the_verdict(self, *arguments):
        while rank == late and not store.check([f"{self.key}/verdict"]):
            time.sleep(0.01)
        return hold(self, *arguments)

    with mock.patch.object(meeting.Meeting, "hold", hold_after_the_verdict):
        keeps_original(lambda x: gram(x), f"rank {late} did not arrive in 0.2 s", timeout=0.2)


@on_ranks(2)
def test_a_rank_that_never_compiles(rank):
    def step(x):
        return gram(x)

    if rank:
        launches(step, step, random(32, 2))
    else:
        keeps_original(step, "rank 1 did not arrive", timeout=0.2)


@on_ranks(2)
def test_a_rank_that_compiles_the_same_graph_again(rank):
    def step(x):
        return gram(x)

    assert launches(compiled(step), step, random(32, 2)) == PLANNED
    if rank:
        torch._dynamo.reset()
    assert launches(compiled(step), step, random(32, 2)) == PLANNED


@on_ranks(2)
def test_a_rank_that_recompiles_alone_and_keeps_to_the_plan(rank):
    def step(x, w):
        return w @ gram(x)

    fast = compiled(step)
    assert launches(fast, step, random(32, 2), random(5, 2)) == PLANNED
    with impatient():
        assert launches(fast, step, random(32, 2), random(5 + rank, 2)) == PLANNED


@pytest.mark.parametrize("suppress", [False, True])
@on_ranks(2)
def test_a_rank_that_recompiles_alone_and_cannot(rank, suppress):
    def step(x, wants_rows):
        whole = gather(x)
        return whole.cumsum(0) if wants_rows else whole.T @ whole

    fast, x = compiled(step), random(32, 2)
    assert launches(fast, step, x, False) == PLANNED
    if rank:
        error = pytest.raises(commsat.Error, match="rank 1 recompiled `step` alone .* cannot keep")
        with impatient(), torch._dynamo.config.patch(suppress_errors=suppress), error:
            fast(x, True)


@on_ranks(2)
def test_a_rank_whose_graph_breaks_alone(rank):
    def step(x, breaks):
        if breaks:
            torch._dynamo.graph_break()
        return gram(x)

    x = random(32, 2)
    raises_alone(rank, step, (x, False), (x, True), "breaks in another place")


@on_ranks(2)
def test_a_rank_whose_graph_alone_stops_breaking(rank):
    def inner(x, breaks):
        if breaks:
            torch._dynamo.graph_break()
        return gram(x)

    def step(x, breaks):
        return inner(x, breaks)

    x = random(32, 2)
    raises_alone(rank, step, (x, True), (x, False), "breaks in another place")


@on_ranks(2)
def test_a_rank_that_alone_sends_as_much_in_another_shape(rank):
    def step(x):
        return gram(x)

    raises_alone(rank, step, [random(32, 2)], [random(16, 4)], "recompiled `step` alone")


@on_ranks(2)
def test_a_rank_that_runs_out_of_recompilations(rank):
    def step(x):
        return gram(x)

    with torch._dynamo.config.patch(recompile_limit=1, fail_on_recompile_limit_hit=False):
        fast = compiled(step)
        assert launches(fast, step, random(32, 2)) == PLANNED
        with pytest.raises(torch._dynamo.exc.FailOnRecompileLimitHit):
            fast(random(64, 2))


@on_ranks(2)
def test_ranks_that_recompile_together_and_then_part(rank):
    def step(x, wants_rows):
        return gather(x) if wants_rows else gram(x)

    fast, x = compiled(step), random(32, 2)
    for wants_rows in (False, True, False):
        assert launches(fast, step, x, wants_rows) == (ORIGINAL if wants_rows else PLANNED)

    # Rank 0 enters the call first, and is freed from its collective by the last line.
    store = dist.distributed_c10d._get_default_store()
    if rank == 0:
        fast(x, True)
        return
    site = next(s for s in reversed(commsat._backend.HISTORY.sites.values()) if s.contested)
    store.wait([f"{site.key}/call/{site.calls + 1}"])
    with pytest.raises(commsat.Error, match="another rank runs another compiled graph of `step`"):
        fast(x, False)
    gather(x)
