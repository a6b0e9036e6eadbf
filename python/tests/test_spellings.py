"""One step reaches one plan, however it was parallelized."""

import runpy

import commsat
import pytest
import torch
from ranks import ROOT, on_ranks, profiled, random
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

BENCH = runpy.run_path(ROOT / "benches/spellings.py")


def shards(shapes):
    mesh = init_device_mesh("cpu", (2,))
    return [
        DTensor.from_local(random(*shape) + i, mesh, [Shard(0)]) for i, shape in enumerate(shapes)
    ]


@pytest.mark.parametrize("name", ["shampoo", "sinkgd"])
@on_ranks(2)
def test_every_spelling_gives_the_same_update_for_the_same_bytes(rank, name, tmp_path):
    optimizer, grads, sent = BENCH["OPTIMIZERS"][name], shards([(32, 64)] * 2), {}
    wanted = BENCH["gathered"](optimizer, grads)
    for spelling in BENCH["SPELLINGS"]:

        def step(*grads, spelling=spelling):
            return spelling(optimizer, list(grads))

        job = commsat.capture(step, grads, tmp_path / spelling.__name__)
        plan = commsat.optimize(job, objective="bytes")
        got = commsat.load(plan)(*grads)
        torch.testing.assert_close(list(got), wanted, rtol=1e-3, atol=1e-4)
        sent[spelling.__name__] = plan.report["after"]["wire_bytes"]
    assert len(set(sent.values())) == 1, sent


@on_ranks(2)
def test_stock_muon_gives_each_rank_whole_matrices(rank):
    def optimizer():
        weights = [torch.nn.Parameter(x) for x in shards([(32, 64)] * 2)]
        for weight, grad in zip(weights, shards([(32, 64)] * 2), strict=True):
            weight.grad = grad
        return torch.optim.Muon(weights, lr=torch.tensor(0.02)), weights

    (theirs, wanted), (ours, got) = optimizer(), optimizer()
    step = torch.compile(ours.step, backend="commsat", options={"objective": "bytes"})
    theirs.step(), step(), theirs.step()
    _, launched = profiled(step)
    assert launched["alltoall"] == 2 and launched.keys() <= {"alltoall", "allreduce"}, launched
    for a, b in zip(got, wanted, strict=True):
        torch.testing.assert_close(a.to_local(), b.to_local(), rtol=0, atol=4e-3)
