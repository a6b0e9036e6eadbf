"""One rank fails, differs, is late or restarts: right results or an error, never a hang."""

import os
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from commsat import _store
from commsat._backend import groups, rendezvous, splice
from commsat._backend.history import HISTORY
from ranks import (
    ORIGINAL,
    PLANNED,
    close,
    gather,
    gram,
    launches,
    on_ranks,
    random,
    total,
    warnings_of_commsat,
)


def compiled(step, **options):
    options = {"objective": "bytes", **options}
    return torch.compile(step, backend="commsat", dynamic=False, options=options)


def keeps_original(step, why, **options):
    with warnings_of_commsat() as said:
        assert launches(compiled(step, **options), step, random(32, 2)) == ORIGINAL
    assert len(said) == 1 and why in said[0], said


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
    with mock.patch.object(rendezvous, "digest", (lambda _: "other") if rank else _store.digest):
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
def test_a_rank_that_is_late_to_the_first_compilation(rank, late):
    def after_the_other_gave_up(*arguments):
        if rank == late:
            _store.store().wait([f"gave up {late}"])
        try:
            return _store.channel(*arguments)
        finally:
            _store.store().set(f"gave up {late}", "")

    with mock.patch("commsat._backend.rewrite.channel", after_the_other_gave_up):
        keeps_original(lambda x: gram(x), f"rank {late} did not arrive in 0.2 s", timeout=0.2)


@pytest.mark.parametrize("late", [0, 1])
@pytest.mark.parametrize("rows", [48, 32], ids=["together", "alone"])
@on_ranks(2)
def test_a_rank_that_is_later_than_the_timeout_to_a_recompilation(rank, late, rows):
    def step(x, w):
        return w @ gram(x)

    fast = compiled(step)
    assert launches(fast, step, random(32, 2), random(5, 2)) == PLANNED
    (site,) = HISTORY.sites.values()
    site.voting.timeout = 0.1
    time.sleep(2 * (rank == late))
    is_alone = rows == 32 and rank != late
    launched = launches(fast, step, random(rows, 2), random(5 + is_alone, 2))
    assert launched == (PLANNED if rows == 32 else ORIGINAL)


@on_ranks(2)
def test_a_rank_that_never_compiles(rank):
    def step(x):
        return gram(x)

    if rank:
        launches(step, step, random(32, 2))
    else:
        keeps_original(step, "rank 1 did not arrive", timeout=0.2)


@on_ranks(2)
def test_a_restart_does_not_obey_the_last_attempt(rank):
    """Each agent counts restarts by itself, and the store still holds the old verdict."""

    def step(x):
        return gram(x)

    assert launches(compiled(step), step, random(32, 2)) == PLANNED
    torch._dynamo.reset()
    HISTORY.world = None
    time.sleep(1 - rank)
    with mock.patch.dict(os.environ, TORCHELASTIC_RESTART_COUNT=str(rank)):
        assert launches(compiled(step), step, random(64, 2)) == PLANNED


@on_ranks(2)
def test_a_rank_that_runs_eagerly_beside_a_plan_gets_no_number(rank):
    group = dist.new_group(timeout=timedelta(seconds=600))

    def step(a, b):
        return total(a, group) + total(b, group)

    fast, arguments = compiled(step), random(2, 4)
    close(fast(*arguments), step(*arguments))
    copy = dist.distributed_c10d._resolve_process_group(f"commsat_{group.group_name}_0")
    assert groups.timeout(copy) == timedelta(seconds=600)
    dist.barrier()
    for each in (group, copy):
        each._get_backend(torch.device("cpu"))._set_default_timeout(timedelta(seconds=1))
    with pytest.raises(RuntimeError, match="Timed out|closed|reset"):
        (step if rank else fast)(*arguments)


@on_ranks(2)
def test_two_functions_with_like_collectives_never_share_a_group(rank):
    def first(a, b):
        return total(a) + total(b)

    def second(a, b):
        return total(a) - total(b)

    for step in (first, second):
        assert launches(compiled(step), step, *random(2, 4)) == PLANNED
    copies = [site.variants[0].adoptions["forward"].copy for site in HISTORY.sites.values()]
    assert copies == [0, 1]


@on_ranks(2)
def test_two_groups_of_the_same_ranks_stay_two(rank):
    ours, theirs = (dist.new_group(timeout=timedelta(seconds=limit)) for limit in (500, 700))

    def step(a, b):
        return total(a, ours) + total(b, ours), total(a * 2, theirs) + total(b * 2, theirs)

    assert launches(compiled(step), step, *random(2, 4)) == {"allreduce": 2}
    names = (f"commsat_{group.group_name}_0" for group in (ours, theirs))
    copies = map(dist.distributed_c10d._resolve_process_group, names)
    assert [groups.timeout(copy).seconds for copy in copies] == [500, 700]


@on_ranks(4)
def test_each_tensor_parallel_group_agrees_by_itself(rank):
    group, _ = dist.new_subgroups(2)

    def step(x):
        whole = gather(x, group)
        return whole.T @ whole

    fast = compiled(step)
    for rows in [(32, 32), (32, 48), (40, 32)]:
        assert launches(fast, step, random(rows[rank // 2], 2)) == PLANNED
