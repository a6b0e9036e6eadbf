"""The backend finds out what the job runs on, and makes the groups that a plan needs."""

import json
import os
from types import SimpleNamespace
from unittest import mock

import commsat
import pytest
import torch
import torch.distributed as dist
from commsat import _native, _store
from commsat._backend import hardware, survey
from commsat._calibrate import ranks_per_node
from commsat._options import from_environment
from commsat._report import RECORDS
from commsat._stopwatch import Stopwatch
from ranks import (
    NO_KERNELS,
    ORIGINAL,
    PLANNED,
    close,
    gather,
    gram,
    launches,
    on_ranks,
    random,
    warnings_of_commsat,
)


def compiled(step, **options):
    options = {"cluster": None, "objective": "bytes", "inductor": NO_KERNELS, **options}
    return torch.compile(step, backend="commsat", dynamic=False, options=options)


def as_a_new_job():
    """The ranks are shared, and so are the clusters in their store."""
    torch._dynamo.reset()
    dist.barrier()
    survey.HISTORY.world = None
    prefix = dist.PrefixStore(os.urandom(8).hex(), _store.store())

    def peek(key):
        return prefix.get(key).decode() if prefix.check([key]) else ""

    return mock.patch.multiple(survey, store=lambda: prefix, peek=peek)


def in_nodes_of(count):
    return mock.patch.object(hardware, "host", lambda: f"host{dist.get_rank() // count}")


def cluster():
    return RECORDS[-1].findings["cluster"]


@on_ranks(4)
def test_a_job_without_a_preset_is_calibrated_within_and_across_nodes(rank, tmp_path):
    def step(x):
        return gram(x)

    state, names = torch.get_rng_state(), set(dist.distributed_c10d._world.pg_names.values())
    with as_a_new_job(), in_nodes_of(2), mock.patch.dict(os.environ, COMMSAT_CACHE=str(tmp_path)):
        assert "allgather" not in launches(compiled(step), step, random(256, 2))
    assert torch.equal(torch.get_rng_state(), state)
    made = set(dist.distributed_c10d._world.pg_names.values()) - names
    assert not [name for name in made if "calibration" in name]
    assert "gpus_per_node = 2" in cluster() and 'library = "gloo"' in cluster()
    assert "ranks = 2\nnodes = 1" in cluster() and "ranks = 4\nnodes = 2" in cluster()
    everyones = [None] * 4
    dist.all_gather_object(everyones, cluster())
    assert len(set(everyones)) == 1


@on_ranks(2)
def test_a_known_cluster_serves_only_while_the_wire_is_the_same(rank, tmp_path):
    def step(x):
        return gram(x)

    def priced_for(time_us, preset=None):
        """`time_us` stands in for the clock, and gives a collective's time by its size."""
        machine = {"processor": "any", "library": "gloo", "tf32": False, "kernels": False}
        with (
            as_a_new_job(),
            mock.patch.dict(os.environ, COMMSAT_CACHE=str(tmp_path)),
            mock.patch.object(hardware, "machine", lambda *_: {**machine, "preset": preset}),
            mock.patch.object(Stopwatch, "_times_us", lambda *_: [1000.0]),
            mock.patch.object(
                Stopwatch, "collective_us", lambda _, kind, n, group: [time_us(n)] * 2
            ),
        ):
            assert launches(compiled(step), step, random(32, 2)) == PLANNED
        return cluster()

    first, slow = (priced_for(lambda n, rate=rate: 50 + n / rate) for rate in (100, 10))
    assert first != slow
    assert priced_for(lambda n: 50 + n / 110) == first
    assert priced_for(lambda n: 50 + n / 11) == slow

    assert priced_for(None, "a100-sxm") == _native.preset("a100-sxm", 2)
    with in_nodes_of(1):
        preset = _native.preset("a100-sxm", 1)
        assert priced_for(lambda n: _native.gather_us(preset, 2, n), "a100-sxm") == preset
        assert "calibrated" in priced_for(lambda n: 3 * _native.gather_us(preset, 2, n), "a100-sxm")


@pytest.mark.parametrize("failing", [0, 1])
@pytest.mark.parametrize("part", ["scratch", "_long_gather"])
@on_ranks(2)
def test_a_rank_that_fails_to_calibrate(rank, failing, part):
    def step(x):
        return gram(x)

    broken = mock.Mock(side_effect=MemoryError("no room"))
    own = broken if rank == failing else getattr(survey, part)
    with as_a_new_job(), mock.patch.object(survey, part, own), warnings_of_commsat() as said:
        assert launches(compiled(step), step, random(32, 2)) == ORIGINAL
    assert len(said) == 1 and commsat.report().graphs[0]["kept"] in said[0], said


@pytest.mark.parametrize(
    ("name", "library", "preset"),
    [
        ("NVIDIA H100 80GB HBM3", "nccl", "h100-sxm"),
        ("NVIDIA A100-SXM4-40GB", "nccl", "a100-sxm"),
        ("NVIDIA H100 80GB HBM3", "gloo", None),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", "nccl", None),
        ("NVIDIA A100 80GB PCIe", "nccl", None),
        ("NVIDIA H200 NVL", "nccl", None),
        ("NVIDIA GH200 480GB", "nccl", None),
    ],
)
def test_only_a_gpu_on_nvlink_has_a_preset(monkeypatch, name, library, preset):
    gpu = SimpleNamespace(name=name, major=9)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    monkeypatch.setattr(dist, "get_backend_config", lambda _: f"cpu:gloo,cuda:{library}")
    for precision in ("ieee", "tf32"):
        monkeypatch.setattr(
            torch.backends.cuda, "matmul", SimpleNamespace(fp32_precision=precision)
        )
        found = hardware.machine(None, torch.device("cuda"))
        assert (found["preset"], found["tf32"]) == (preset, precision == "tf32")


def test_nodes_are_as_large_as_every_run_of_a_host_allows():
    assert [ranks_per_node(hosts) for hosts in ("aaaa", "aabb", "abab", "aaaabb")] == [4, 2, 1, 2]


def test_tf32_and_gloo_change_the_prices():
    def time_us(statement, cluster=None, tf32=False):
        text = f"commsat graph 1\nworld 8\ninput x: f32[4096, 4096]\noutput {statement}"
        optimizer = _native.Optimizer(_native.Options("{}")).for_job(cluster, tf32, False, False)
        report = optimizer.optimize(_native.Program.parse(text), False).report()
        return json.loads(report)["before"]["time_us"]

    assert time_us("matmul(x, x)", tf32=True) < time_us("matmul(x, x)") / 5
    gloo = 'library = "gloo"\n' + _native.preset("a100-sxm", 8)
    scatter = time_us('reduce_scatter(x, op="sum", dim=0, group=world)', gloo)
    assert scatter == time_us('all_reduce(x, op="sum", group=world)', gloo)


@on_ranks(4)
def test_a_plan_across_nodes_gets_its_groups(rank, tmp_path):
    def step(x, scale):
        return gather(x), scale + 1

    path = tmp_path / f"{rank}.toml"
    path.write_text(_native.preset("h100-sxm", 2))
    fast = compiled(step, cluster=path, objective="time")
    assert launches(fast, step, random(256, 512), random(2)) == {"allgather": 2}
    # One rank recompiles alone, and needs no new group for that.
    arguments = random(256, 512), random(2 + (rank == 1))
    close(fast(*arguments), step(*arguments))


def test_options_come_from_a_file_and_from_variables(monkeypatch, tmp_path):
    path = tmp_path / "options.toml"
    path.write_text('numerics = "exact"\ntimeout = 5\n[inductor]\n"triton.cudagraphs" = true')
    monkeypatch.setenv("COMMSAT_OPTIONS", str(path))
    monkeypatch.setenv("COMMSAT_TIMEOUT", "7")
    monkeypatch.setenv("COMMSAT_PASSES", "raise,sink")
    monkeypatch.setenv("COMMSAT_CLUSTER", "")
    assert from_environment(["inductor", "timeout"]) == {
        "numerics": "exact",
        "timeout": 7,
        "inductor": {"triton.cudagraphs": True},
        "passes": "raise,sink",
    }
    with pytest.raises(commsat.Error, match="options.toml: unknown option `timeout`"):
        from_environment(["inductor"])
    monkeypatch.setenv("COMMSAT_OBJECTIVE", "speed")
    with pytest.raises(commsat.Error, match='COMMSAT_OBJECTIVE: invalid value "speed"'):
        from_environment(["inductor", "timeout"])
    path.write_text("numerics = exact")
    with pytest.raises(commsat.Error, match="options.toml:1:12"):
        from_environment([])
