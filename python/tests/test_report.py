"""`commsat.report()`, and the cache of plans."""

import html
import os
from unittest import mock

import commsat
import torch
import torch.distributed as dist
from commsat._backend.history import HISTORY
from commsat._backend.planning import Search
from ranks import NO_KERNELS, PLANNED, gather, gram, launches, on_ranks, random, total


def compiled(step, **options):
    options = {"objective": "bytes", "inductor": NO_KERNELS, **options}
    return torch.compile(step, backend="commsat", dynamic=False, options=options)


def line(function, offset):
    return f"test_report.py:{function.__code__.co_firstlineno + offset}"


@on_ranks(2)
def test_every_rank_can_say_what_stayed_where_and_why(rank, tmp_path):
    def rewritten(x, y):
        square = gram(x)
        return square, total(y).relu()

    def kept(x):
        return gather(x).cumsum(0)

    def unlike(x):
        return (gram(x), x.T @ x)[: rank + 1]

    assert "no graph" in str(commsat.report())
    compiled(rewritten)(random(32, 2), random(4))
    compiled(kept)(random(4))
    compiled(lambda x: x + 1)(random(4))
    compiled(unlike, report=tmp_path / "{rank}.html")(random(32, 2))
    first, second, third = (report := commsat.report()).graphs

    assert (first["function"], first["phase"], first["kept"]) == ("rewritten", "forward", None)
    assert first["cluster"] == "h100-sxm"
    assert first["before"]["collectives"] == {"all_gather": 1, "all_reduce": 1}
    assert first["after"]["collectives"] == {"all_reduce": 1}
    # The two share a bucket, and each still has its own line.
    lines = sorted(left["source"].split(" < ")[-1] for left in first["left"])
    assert lines == [line(rewritten, 1), line(rewritten, 2)]

    (left,) = second["left"]
    assert second["after"] == second["before"] and "no plan" in second["kept"]
    assert left["collective"] == "all_gather" and "cumsum" in left["reason"]
    assert left["source"].startswith("ranks.py:") and left["source"].endswith(line(kept, 1))

    assert "outputs may differ" in third["kept"] and third["left"][0]["reason"] == third["kept"]
    assert third["after"]["collectives"] == {"all_gather": 1}

    assert str(report).split()[:3] == ["function", "phase", "cluster"]
    page = (tmp_path / f"{rank}.html").read_text()
    assert html.escape(str(report)) in page and page.count("<iframe") == 1


@on_ranks(2)
def test_a_restart_searches_again_only_if_it_must(rank, tmp_path):
    def step(x):
        return gram(x)

    def searches(cache, rows=32, **options):
        torch._dynamo.reset()
        HISTORY.world = None
        with (
            mock.patch.dict(os.environ, COMMSAT_CACHE=str(cache)),
            mock.patch.object(
                Search, "_search", autospec=True, side_effect=Search._search
            ) as search,
        ):
            assert launches(compiled(step, **options), step, random(rows, 2)) == PLANNED
        assert commsat.report().graphs[-1]["after"]["collectives"] == {"all_reduce": 1}
        counts = [search.call_count]
        dist.broadcast_object_list(counts)
        return counts[0]

    cache = tmp_path / str(rank)
    assert [searches(cache), searches(cache)] == [1, 0]
    for entry in cache.glob("plans/*"):
        entry.write_bytes(entry.read_bytes()[:-20])
    assert [searches(cache), searches(cache)] == [1, 0]
    assert searches(cache, rows=48) == searches(cache, cluster="a100-sxm") == 1
    with mock.patch("commsat._cache._build", lambda: "another"):
        assert searches(cache) == 1
    (tmp_path / "file").touch()
    assert searches(tmp_path / "file") == 1
