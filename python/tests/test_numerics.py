"""Steps whose sums cancel or overflow if they are split carelessly, against eager PyTorch."""

import torch
from ranks import gather, on_ranks, profiled, total


def compiled(step):
    return torch.compile(step, backend="commsat", fullgraph=True, options={"objective": "bytes"})


@on_ranks(2)
def test_parts_that_cancel_are_kept_in_f32(rank):
    def step(x, y):
        rows = gather(y)
        return gather(x).T @ rows, rows.sum(0)

    x = torch.ones(1024, 4, dtype=torch.float16)
    y = torch.full((1024, 4), 128.0 if rank else -128.0, dtype=torch.float16)
    y[0] += rank
    (product, sums), launched = profiled(compiled(step), x, y)
    assert launched.keys() & {"allreduce", "reduce_scatter"}
    assert product.dtype == sums.dtype == torch.float16
    assert product.eq(1).all() and sums.eq(1).all()


@on_ranks(2)
def test_a_small_step_is_not_taken_from_large_sums(rank):
    def step(new, old):
        return total(new), total(old), total(new - old)

    old = torch.ones(64, dtype=torch.bfloat16)
    assert compiled(step)(old + rank / 128, old)[2].eq(1 / 128).all()
