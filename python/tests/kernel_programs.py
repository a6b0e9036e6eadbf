"""Steps whose plans use commsat's kernels, for the tests on gloo and on NCCL."""

import commsat
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as fc
from torch import nn
from torch.distributed.tensor import parallel


class Layer(nn.Module):
    """Llama's, for one new token of each sequence."""

    def __init__(self, width, head=16):
        super().__init__()
        self.head, self.norms = head, nn.ModuleList(nn.RMSNorm(width, 1e-5) for _ in range(2))
        for name in "query", "output", "gate", "up", "down":
            setattr(self, name, nn.Linear(width, width, bias=False))

    def forward(self, x, cache):
        heads = self.query(self.norms[0](x)).view(len(x), -1, 1, self.head)
        x = x + self.output(
            nn.functional.scaled_dot_product_attention(heads, cache, cache).flatten(1)
        )
        normed = self.norms[1](x)
        return x + self.down(nn.functional.silu(self.gate(normed)) * self.up(normed))


def decoder(mesh, width, dtype):
    """Two layers under tensor parallelism, as a function of the tokens and the key-value cache."""
    torch.manual_seed(0)
    layers = nn.ModuleList([Layer(width), Layer(width)]).to(mesh.device_type, dtype)
    norm = commsat.replicated(nn.RMSNorm(width, 1e-5).to(mesh.device_type, dtype))
    plan = {name: parallel.ColwiseParallel() for name in ("query", "gate", "up")}
    plan |= {name: parallel.RowwiseParallel() for name in ("output", "down")}
    for layer in layers:
        parallel.parallelize_module(layer, mesh, plan)

    @torch.no_grad()
    def decode(x, cache):
        for layer in layers:
            x = layer(x, cache)
        return norm(x)

    return decode


def experts(tokens, send, weight):
    """Sends each rank's expert its tokens, which are sorted by expert, and brings them back."""
    world = dist.group.WORLD
    receive = fc.all_to_all_single(send, None, None, world)
    sent, arriving = send.tolist(), receive.cpu().tolist()
    rows = fc.all_to_all_single(tokens, arriving, sent, world)
    return fc.all_to_all_single((rows @ weight).relu(), sent, arriving, world) * 2


def splits(rows, seed):
    """This rank's, which are often skewed or empty."""
    generator, size = torch.Generator().manual_seed(seed), dist.get_world_size()
    taste = torch.rand(size, size, generator=generator) ** (seed % 4 * 4) + 1e-9
    chosen = torch.multinomial(taste, rows, replacement=True, generator=generator)
    return chosen[dist.get_rank()].bincount(minlength=size)
