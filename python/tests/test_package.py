"""The command, and `optimize`, `capture`, `load` and `calibrate`."""

import html
import json
import multiprocessing
import re
import subprocess
import sys
import sysconfig
import warnings
from pathlib import Path

import commsat
import pytest
import torch
import torch.distributed as dist
from commsat._options import checked
from commsat._versions import warn_if_untested
from ranks import ROOT, close, gather, on_ranks, random
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

COMMAND = Path(sysconfig.get_path("scripts"), "commsat")
GRAM = ROOT / "tests/fixtures/cases/single_gram/export"


def python(code, *arguments):
    return subprocess.run([sys.executable, "-c", code, *arguments], check=True)


def test_optimizing_needs_no_pytorch():
    python(
        "import sys, commsat; commsat.optimize(sys.argv[1]); assert 'torch' not in sys.modules",
        GRAM,
    )


def test_the_command_is_installed_and_agrees_with_the_function(tmp_path):
    arguments = ["optimize", GRAM, "--objective", "bytes", "-o", "plan", "--report", "report"]
    ran = subprocess.run([COMMAND, *arguments], cwd=tmp_path, capture_output=True, text=True)
    plan = commsat.optimize(GRAM, objective="bytes")
    assert (ran.returncode, ran.stdout) == (0, f"{plan}\n")
    assert plan.graph == (tmp_path / "plan").read_text()
    assert plan.report == json.loads((tmp_path / "report").read_text())
    assert plan.report["after"]["collectives"] == {"all_reduce": 1}
    assert subprocess.run([COMMAND, "show", tmp_path / "none"], capture_output=True).returncode == 2


def test_a_logs_graph_and_sizes_can_be_chosen():
    log = ROOT / "tests/fixtures/cases/logged_dynamic/log/rank0.log.gz"
    (symbol,) = set(re.findall(r"<(s\d+)>", commsat.optimize(log, world_size=2).graph))
    assert "f32[50, 4]" in commsat.optimize(log, world_size=2, sizes={symbol: 50}).graph
    with pytest.raises(commsat.Error, match="has no graph 99"):
        commsat.optimize(log, world_size=2, graph=99)


def test_a_notebook_gets_the_page_in_a_frame():
    frame = commsat.optimize(GRAM, verify=True)._repr_html_()
    page = re.fullmatch(
        r'<iframe sandbox="allow-scripts" .* srcdoc="([^"<]*)"></iframe>', frame, re.S
    )
    assert "<h2>Graphs</h2>" in html.unescape(page[1])


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"cluster": "h100"}, "unknown cluster `h100`"),
        ({"memory_limit": "much"}, "expected a number of bytes"),
        ({"memory_limit": 1}, "limit"),
        ({"default_rules": "no"}, "`default_rules`: .* expected a boolean"),
        ({"passes": "raise,rise"}, "`passes`: unknown variant `rise`"),
        ({"pins": [["nothing", "at_all"]]}, "nothing"),
        ({"capacity": -1}, "`capacity`: expected a number of rows"),
        ({"sizes": {"s0": -1}}, "`sizes`: a size must not be negative"),
        ({"rules": ROOT / "tests/cases/unsound/relu_through_sum.rules"}, "unsound"),
        ({"world_size": 3}, "is for 4 ranks"),
    ],
)
def test_bad_options_are_named(options, why):
    with pytest.raises(commsat.Error, match=why):
        commsat.optimize(GRAM, **options)


def test_the_annotations_name_every_option_of_the_library():
    defaults = json.loads(commsat._native.Options("{}").json())
    assert defaults.keys() == commsat.Options.__annotations__.keys()


@pytest.mark.parametrize(
    ("name", "given", "read"),
    [
        ("rules", Path("a,b.rules"), ["a,b.rules"]),
        ("rules", ("a", Path("b")), ["a", "b"]),
        ("passes", "raise,sink", ["raise", "sink"]),
        ("passes", [], []),
        ("memory_limit", "2KiB", 2048),
        ("memory_limit", 60 << 30, 60 << 30),
        ("capacity", "proved", "proved"),
        ("capacity", 64, 64),
        ("cluster", None, "h100-sxm"),
    ],
)
def test_options_reach_the_library(name, given, read):
    assert json.loads(checked({name: given}).json())[name] == read


def test_an_untested_version_gets_one_warning():
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for version in ("2.11.0+cu130", "2.16.1", "2.1.0", "2.1.0"):
            warn_if_untested(version)
    assert [str(w.message) for w in said] == [
        "commsat is tested with PyTorch 2.11 and 2.16, not 2.1.0"
    ]


@on_ranks(2)
def test_a_live_job_is_captured_optimized_and_loaded(rank, tmp_path):
    class Step(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.w = torch.nn.Parameter(random(8, 2, seed=0))

        def forward(self, xs, scale, total):
            total.add_(scale)
            return {"y": gather(xs[0] + xs[1]) @ self.w, "nothing": None}

    step, xs, total = commsat.replicated(Step()), list(random(2, 16, 8)), torch.zeros(1)
    plan = commsat.optimize(commsat.capture(step, (xs, 3.0, total), tmp_path), objective="bytes")
    assert plan.report["after"]["wire_bytes"] * 4 == plan.report["before"]["wire_bytes"]
    assert "test_package.py" in plan.graph and "_export.py" not in plan.graph
    (y,) = commsat.load(plan)(xs[0], xs_1=xs[1], total=total)
    close((y, total.item()), (step(xs, 0, total)["y"], 3.0))


@on_ranks(2)
def test_every_rank_hears_of_a_failed_capture(rank, tmp_path):
    with pytest.raises(commsat.Error, match="rank 1 cannot be traced: ZeroDivisionError"):
        commsat.capture(lambda x: x * (1 / (1 - rank)), [torch.ones(1)], tmp_path)
    assert list(tmp_path.iterdir()) == []


@on_ranks(2)
def test_the_cuda_runtime_says_what_it_cannot_run(rank, tmp_path):
    path = tmp_path / f"rank{rank}.graph"
    for lines, why in [
        ("world 3\ninput x: f32[2]", "the plan is for 3 ranks, but the job has 2"),
        ("world 2\ninput x: f32[<n>]", "sizes depend on data"),
        ("world 2\ninput x: f32[2]", "needs a GPU, but PyTorch has none as `cpu`"),
    ]:
        path.write_text(f"commsat graph 1\n{lines}\noutput neg(x)")
        with pytest.raises(commsat.Error, match=why):
            commsat.load(path, "cpu", runtime="cuda")


def muon_like(grad, basis):
    whole = grad.redistribute(placements=[Replicate(), Replicate()])
    return (whole @ basis @ (whole.T @ whole)).redistribute(placements=grad.placements)


def on_a_mesh(rows):
    mesh = init_device_mesh("cpu", (2, dist.get_world_size() // 2))
    grad = random(rows, 4, seed=mesh.get_coordinate()[1])
    basis = random(4, 4, seed=0)
    placed = ((grad, Shard(0)), (basis, Replicate()))
    return [DTensor.from_local(x, mesh, [Replicate(), placement]) for x, placement in placed]


@pytest.fixture
def captured(tmp_path):
    def capture():
        commsat.capture(muon_like, lambda: on_a_mesh(64), tmp_path / "small", world_size=4)
        some = {"world_size": 256, "ranks": [0, 1, 128]}
        commsat.capture(muon_like, lambda: on_a_mesh(64), tmp_path / "large", **some)

    # This process forks the ranks, so it must not have been one.
    child = multiprocessing.get_context("fork").Process(target=capture)
    child.start()
    child.join()
    assert child.exitcode == 0
    return tmp_path


@on_ranks(4)
def test_one_process_captures_any_world(rank, captured):
    arguments = on_a_mesh(64)
    step = commsat.load(commsat.optimize(captured / "small", objective="bytes"))
    (got,) = step(*(x.to_local() for x in arguments))
    torch.testing.assert_close(got, muon_like(*arguments).to_local(), rtol=1e-4, atol=1e-2)
    if rank == 0:
        large = commsat.optimize(captured / "large", objective="bytes")
        assert large.report["after"]["collectives"] == {"all_reduce": 1}


@on_ranks(2)
def test_a_calibrated_cluster_prices_by_its_measurements(rank, tmp_path):
    path = commsat.calibrate(tmp_path / "cluster.toml", largest_bytes=0)
    assert commsat.optimize(GRAM, cluster=path).report["cluster"] == "calibrated"
    cost = [
        COMMAND,
        "cost",
        "all_reduce",
        "--bytes=512",
        "--ranks=2",
        f"--cluster={path}",
        "--json",
    ]
    estimate = json.loads(subprocess.run(cost, capture_output=True, check=True).stdout)
    assert f"[512, {estimate['time_us']:.1f}]" in path.read_text()
