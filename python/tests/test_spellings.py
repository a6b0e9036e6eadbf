"""One step reaches one plan, however it was parallelized."""

import re

import commsat
import pytest
import spellings
import torch
from ranks import NO_KERNELS, ROOT, on_ranks, profiled, random
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard


@pytest.fixture
def cluster(tmp_path):
    """Computes so slowly that small matrices are worth sharing out."""
    text = (ROOT / "clusters/h100-sxm.toml").read_text()
    path = tmp_path / "slow.toml"
    slow = re.sub(r"_tflops = .*", "_tflops = 0.01", text)
    path.write_text(slow.replace("processors = 132", "processors = 1"))
    return path


def shards(shapes):
    mesh = init_device_mesh("cpu", (2,))
    return [
        DTensor.from_local(random(*shape) + i, mesh, [Shard(0)]) for i, shape in enumerate(shapes)
    ]


@on_ranks(2)
def test_every_spelling_gives_the_same_update_in_the_same_time(rank, cluster, tmp_path):
    optimizer, grads, times = spellings.OPTIMIZERS["shampoo"], shards([(32, 64)] * 2), {}
    wanted = spellings.gathered(optimizer, grads)
    for spelling in spellings.SPELLINGS:

        def step(*grads, spelling=spelling):
            return spelling(optimizer, list(grads))

        job = commsat.capture(step, grads, tmp_path / spelling.__name__)
        plan = commsat.optimize(job, cluster=cluster)
        got = commsat.load(plan)(*(grad.to_local() for grad in grads))
        torch.testing.assert_close(list(got), wanted, rtol=1e-3, atol=1e-4)
        times[spelling.__name__] = plan.report["after"]["time_us"]
    assert max(times.values()) < 1.1 * min(times.values()), times


@on_ranks(2)
def test_stock_muon_gives_each_rank_whole_matrices(rank, cluster):
    def optimizer():
        weights = [torch.nn.Parameter(x) for x in shards([(32, 64)] * 2)]
        for weight, grad in zip(weights, shards([(32, 64)] * 2), strict=True):
            weight.grad = grad
        return torch.optim.Muon(weights, lr=torch.tensor(0.02)), weights

    (theirs, wanted), (ours, got) = optimizer(), optimizer()
    options = {"cluster": cluster, "inductor": NO_KERNELS}
    step = torch.compile(ours.step, backend="commsat", options=options)
    theirs.step(), step(), theirs.step()
    _, launched = profiled(step)
    plan = commsat.report().graphs[-1]
    assert sum(launched.values()) <= 4, launched
    assert plan["after"]["time_us"] < 0.6 * plan["before"]["time_us"]
    for a, b in zip(got, wanted, strict=True):
        torch.testing.assert_close(a.to_local(), b.to_local(), rtol=0, atol=4e-3)
