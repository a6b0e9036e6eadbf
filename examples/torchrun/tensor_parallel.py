"""A tensor-parallel block whose attention and MLP stand side by side, as in PaLM and GPT-J.

    torchrun --standalone --nproc-per-node 2 tensor_parallel.py

Each branch ends in an all_reduce, and their sum needs only one. The script compares a forward and a
backward pass with eager PyTorch's, and prints the collectives of both.
"""

import os
from collections import Counter
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

WIDTH, HEAD, LENGTH, BATCH = 128, 16, 32, 4


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.down = nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        h = F.rms_norm(x, [WIDTH])
        q, k, v = (f(h).unflatten(-1, (-1, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return x + (self.out(mixed) + self.down(F.gelu(self.up(h))))


def run(block: Callable[[Tensor], Tensor], x: Tensor) -> tuple[list[Tensor], dict[str, int]]:
    """The result and its gradient, and the collectives that the profiler saw."""
    with torch.profiler.profile() as profile:
        y = block(x)
        (grad,) = torch.autograd.grad(y.square().sum(), x)
    names = [event.name for event in profile.events() if event.name.startswith(("gloo:", "nccl:"))]
    return [y, grad], dict(Counter(names))


def main() -> None:
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    mesh = init_device_mesh("cuda" if has_gpus else "cpu", (int(os.environ["WORLD_SIZE"]),))
    torch.manual_seed(0)
    layout = {name: ColwiseParallel() for name in ("q", "k", "v", "up")}
    layout |= {name: RowwiseParallel() for name in ("out", "down")}
    block = parallelize_module(Block().to(mesh.device_type), mesh, layout)
    x = torch.randn(BATCH, LENGTH, WIDTH).to(mesh.device_type).requires_grad_()

    # At this size the default objective, time, might overlap the all_reduces instead.
    compiled = torch.compile(block, backend="commsat", options={"objective": "bytes"})

    compiled(x)
    (got, after), (wanted, before) = run(compiled, x), run(block, x)
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)
    if dist.get_rank() == 0:
        print(f"eager:   {before}\ncommsat: {after}\nthe results and the gradients agree")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
