"""A plan's order survives Inductor, and a plan must beat what Inductor does by itself."""

import re

import commsat
import torch
import torch.distributed as dist
from commsat._backend.history import HISTORY
from commsat._report import RECORDS
from ranks import NO_KERNELS, close, gather, on_ranks, random, total
from torch._inductor import config
from torch.distributed._symmetric_memory import _fused_all_gather_matmul_fallback, _test_mode

c10d = torch.ops._c10d_functional
LETTERS = {
    "c10d::allgather": "G",
    "c10d::allreduce": "R",
    "::wait_tensor": "w",
    "aten::mm": "m",
    "aten::addmm": "m",
    "cpp_fused": "k",
}


def compiled(step, folder, **options):
    costs = folder / f"costs{dist.get_rank()}.toml"
    costs.write_text("collective = 100\nmatmul = 100\npointwise = 20")
    options = {"costs": costs, "passes": "raise,sink,fill", "default_rules": False, **options}
    return torch.compile(step, backend="commsat", dynamic=False, options=options)


def order(fast, step, *arguments):
    """The launches, waits, products and generated kernels of a call, as they run."""
    close(fast(*arguments), step(*arguments))
    with torch.profiler.profile() as profile:
        fast(*arguments)
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    return "".join(x for event in events for name, x in LETTERS.items() if name in event.name)


def launch(x):
    return c10d.all_gather_into_tensor(x, 2, dist.group.WORLD.group_name)


def layers(x, *shards):
    for shard in shards:
        x = x @ gather(shard)
    return x


@on_ranks(2)
def test_prefetches_run_as_planned_whatever_inductor_is_set_to(rank, tmp_path):
    settings = {"reorder_for_locality": True, "bucket_all_reduces_fx": "all"}
    before = config.get_config_copy()
    fast = compiled(layers, tmp_path, inductor=settings)
    ran = order(fast, layers, *random(5, 4, 8))
    (plan,) = RECORDS[0].plans
    letters = {"all_gather": "G", "wait": "w", "matmul": "m"}
    assert ran == "".join(letters[name] for name in re.findall(r"= (\w+)\(", plan))
    assert ran.startswith("GG")
    assert config.get_config_copy() == before


@on_ranks(2)
def test_pointwise_work_stays_under_its_collective(rank, tmp_path):
    def step(x, shard):
        """Inductor would compute the sine late, and fuse it with the sum that needs the gather."""
        whole = gather(shard)
        return x.sin() @ whole, x + whole

    fast = compiled(step, tmp_path, inductor={"cpp.enable_kernel_profile": True})
    assert order(fast, step, random(8, 8), random(4, 8)) in ("Gkwmk", "Gkwkm")


@on_ranks(2)
def test_a_product_is_not_fused_into_a_sum_after_the_wait(rank, tmp_path):
    def step(x, shard):
        return gather(shard) + x @ x

    assert order(compiled(step, tmp_path), step, random(8, 8), random(4, 8)) == "Gmw"


@on_ranks(2)
def test_no_gain_is_claimed_for_an_order_that_inductor_has_too(rank, tmp_path):
    def by_hand(x, shard):
        whole = launch(shard)
        return x @ x, c10d.wait_tensor(whole)

    def plain(x, shard):
        return gather(shard), x @ x

    def with_a_sum(x, shard):
        whole = launch(shard)
        return x + x @ x, c10d.wait_tensor(whole)

    arguments = random(8, 8), random(4, 8)
    for step in (by_hand, plain, with_a_sum):
        theirs = order(torch.compile(step), step, *arguments)
        assert order(compiled(step, tmp_path, default_rules=True), step, *arguments) == "Gmw"
        graph = commsat.report().graphs[-1]
        assert (graph["kept"] is not None) == (theirs == "Gmw"), graph
        assert graph["before"]["time_us"] == (100 if theirs == "Gmw" else 200)


@on_ranks(2)
def test_inductors_own_buckets_are_in_the_baseline(rank, tmp_path):
    def step(a, b):
        return total(a), total(b)

    for bucketing in ("none", "all"):
        torch._dynamo.reset()
        HISTORY.world = None
        inductor = {"bucket_all_reduces_fx": bucketing}
        fast = compiled(step, tmp_path, passes=None, objective="bytes", inductor=inductor)
        assert order(fast, step, random(4), random(4)).count("R") == 1
    ours, theirs = commsat.report().graphs
    assert not ours["kept"] and theirs["kept"]
    assert theirs["before"]["collectives"] == {"all_reduce": 1}


@on_ranks(2)
def test_async_tp_keeps_its_kernels_beside_a_plan(rank, tmp_path):
    def step(x, w, a, b):
        return gather(x) @ w, total(a), total(b)

    arguments = random(4, 2048), random(2048, 2) / 64, random(4), random(4)
    inductor = {**NO_KERNELS, "_micro_pipeline_tp": True}
    with _test_mode(), torch.library._scoped_library("symm_mem", "IMPL") as library:
        library.impl("fused_all_gather_matmul", _fused_all_gather_matmul_fallback, "CPU")
        fast = compiled(step, tmp_path, passes=None, objective="bytes", inductor=inductor)
        assert order(fast, step, *arguments).count("R") == 1
        with torch.profiler.profile() as profile:
            fast(*arguments)
    assert any("fused_all_gather_matmul" in event.name for event in profile.events())
