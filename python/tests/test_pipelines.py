"""Pipelined plans, as emitted Python on gloo ranks, against the graphs that they came from."""

from pathlib import Path

import commsat
import pytest
import torch
from ranks import ROOT, on_ranks, random

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
SLOW_CLUSTER = ROOT / "tests/cases/schedule/slow.toml"

# Each has the shapes of x and w, its result, and a piece of the plan that shows the kind of cut.
CASES = {
    "exchange_then_product": (
        [8, 256, 64],
        [2, 64, 128],
        "matmul(all_to_all(x, split_dim=0, concat_dim=1, group=world), w)",
        "all_to_all_chunk_1",
    ),
    "product_then_exchange": (
        [512, 64],
        [64, 512],
        "all_to_all(transpose(reshape(matmul(x, w), shape=[512, 4, 128]), perm=[1, 0, 2]),"
        " split_dim=0, concat_dim=0, group=world)",
        "all_to_all_chunk_1",
    ),
    "gathered_left_factor": (
        [63, 1024],
        [4096, 63],
        "matmul(all_gather(x, dim=1, group=world), w)",
        "matmul_copy_1",
    ),
    "gathered_right_factor_and_addend": (
        [1024, 63],
        [3, 21, 4096],
        "addmm(full(value=5, shape=[63], dtype=DTYPE), w, all_gather(x, dim=0, group=world),"
        " alpha=2, beta=-3)",
        "addmm_copy_1",
    ),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("case", CASES)
@on_ranks(4)
def test_a_pipeline_keeps_its_results(rank: int, tmp_path: Path, case: str, dtype: str) -> None:
    x_shape, w_shape, result, mark = CASES[case]
    path = tmp_path / f"rank{rank}.graph"
    inputs = f"input x: {dtype}{x_shape}\ninput w: {dtype}{w_shape}"
    path.write_text(f"commsat graph 1\nworld 4\n{inputs}\noutput {result.replace('DTYPE', dtype)}")
    plan = commsat.optimize(path, cluster=SLOW_CLUSTER)
    assert mark in plan.graph

    x, w = (random(*shape).to(DTYPES[dtype]) for shape in (x_shape, w_shape))
    (got,), (wanted,) = commsat.load(plan)(x, w), commsat.load(path)(x, w)
    # Both round a 16-bit result once, so they differ by at most one unit in the last place.
    torch.testing.assert_close(got, wanted, rtol=torch.finfo(got.dtype).eps, atol=1e-3)
