"""Steps with attention, complex numbers and messages, for the tests on gloo and on NCCL."""

import math
import tempfile
from pathlib import Path

import commsat
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import random
from torch import nn
from torch.distributed.tensor import DTensor, parallel
from torch.fx.experimental.proxy_tensor import make_fx


class Layer(nn.Module):
    """Llama's, with grouped queries and complex rotary phases."""

    def __init__(self, width, head):
        super().__init__()
        self.head, self.norms = head, nn.ModuleList(nn.RMSNorm(width, 1e-5) for _ in range(2))
        for name in "query", "key", "value", "output", "gate", "up", "down":
            rows = width // 2 if name in ("key", "value") else width
            setattr(self, name, nn.Linear(width, rows, bias=False))

    def forward(self, x, phases):
        def rotated(y):
            pairs = torch.view_as_complex(y.float().unflatten(-1, (-1, 2)))
            return torch.view_as_real(pairs * phases.view(1, 1, *phases.shape)).flatten(3).to(y)

        normed = self.norms[0](x)
        q, k, v = (
            project(normed).unflatten(-1, (-1, self.head)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        mixed = F.scaled_dot_product_attention(
            rotated(q), rotated(k), v, is_causal=True, enable_gqa=True
        )
        x = x + self.output(mixed.transpose(1, 2).flatten(2))
        normed = self.norms[1](x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Layers(nn.ModuleList):
    def forward(self, x, phases):
        for layer in self:
            x = layer(x, phases)
        return x


def llama(mesh, dtype, length=24, width=64, head=16):
    """Two layers under tensor parallelism, as a step that gives all gradients, with arguments."""
    torch.manual_seed(0)
    model = Layers(Layer(width, head) for _ in range(2)).to(mesh.device_type, dtype)
    plan = {name: parallel.ColwiseParallel() for name in ("query", "key", "value", "gate", "up")}
    plan |= {name: parallel.RowwiseParallel() for name in ("output", "down")}
    for layer in model:
        parallel.parallelize_module(layer, mesh, plan)
    weights = dict(model.named_parameters())

    def step(x, phases, *shards):
        x, *shards = leaves = [each.detach().requires_grad_() for each in (x, *shards)]
        pairs = zip(weights.items(), shards, strict=True)
        own = {name: like(weight, shard) for (name, weight), shard in pairs}
        y = torch.func.functional_call(model, own, (x, phases))
        return y.detach(), *torch.autograd.grad(y.float().square().mean(), leaves)

    def like(weight, shard):
        is_sharded = isinstance(weight, DTensor)
        return DTensor.from_local(shard, mesh, weight.placements) if is_sharded else shard

    shards = [x.to_local() if isinstance(x, DTensor) else x for x in weights.values()]
    angles = torch.outer(torch.arange(length), torch.logspace(0, -4, head // 2))
    x, phases = random(2, length, width, seed=0), torch.polar(torch.ones_like(angles), angles)
    arguments = x.to(mesh.device_type, dtype), phases.to(mesh.device_type), *shards
    return step, [each.detach() for each in arguments]


def dumped(step, arguments, folder):
    """The ranks' FX dumps of a step that may compute gradients."""
    traced = make_fx(lambda tensors: step(*tensors))(list(arguments))
    text = traced.print_readable(print_output=False, include_stride=True, include_device=True)
    paths = [Path(folder, f"rank{rank}.txt") for rank in range(dist.get_world_size())]
    paths[dist.get_rank()].write_text(text)
    dist.barrier()
    return paths


def loaded(nodes, **options):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "plan.graph")
        path.write_text(f"commsat graph 2\nworld {dist.get_world_size()}\n{nodes}")
        return commsat.load(path, **options)


def assert_near(got, wanted, tolerance, what=None):
    for index, (a, b) in enumerate(zip(got, wanted, strict=True)):
        assert a.shape == b.shape and torch.equal(a.isneginf(), b.isneginf()), (what, index)
        a, b = (x.double().nan_to_num(math.nan, math.inf, 0) for x in (a, b))
        assert (a - b).norm() <= tolerance * b.norm(), (what, index, (a - b).norm() / b.norm())


def check_attention(dtype, device, lengths, offset, biased=False, kernel="any", **options):
    """Compares a graph's attention and its gradients with the plain formula in f64."""
    (queries, keys), width = lengths, options.pop("width", 16)
    q, gradient = random(2, 2, 4, queries, width)
    k, v = random(2, 2, 2, keys, width, seed=9)
    bias = random(1, 4, queries, keys).masked_fill(random(queries, 1) > 1, -math.inf)
    tensors = [x.to(device, dtype) for x in (q, k, v, gradient, bias)]

    q, k, v, gradient, bias = (x.double().requires_grad_() for x in tensors)
    scores = q @ k.repeat_interleave(2, 1).mT * 0.3 + (bias if biased else 0)
    if offset is not None:
        scores = scores + scores.new_full(lengths, -math.inf).triu(offset + 1)
    is_empty = scores.isneginf().all(3, keepdim=True)
    out = (scores.masked_fill(is_empty, 0).softmax(3) * ~is_empty) @ v.repeat_interleave(2, 1)
    wanted = out, scores.logsumexp(3, keepdim=True), *torch.autograd.grad(out, (q, k, v), gradient)

    name = {torch.float32: "f32", torch.float64: "f64", torch.float16: "f16"}.get(dtype, "bf16")
    inputs = zip(("q", "k", "v", "g", "b"), tensors, strict=True)
    rest = f'{"b, " * biased}scale=0.3, kernel="{kernel}"'
    rest += "" if offset is None else f", causal=true, offset={offset}"
    step = loaded(
        "".join(f"input {x}: {name}{list(tensor.shape)}\n" for x, tensor in inputs)
        + f"a = attention(q, k, v, {rest})\nout = get(a, index=0)\nlog_sum = get(a, index=1)\n"
        + f"back = attention_backward(q, k, v, out, log_sum, g, {rest})\n"
        + "output out, log_sum, get(back, index=0), get(back, index=1), get(back, index=2)",
        **options,
    )
    what = dtype, lengths, offset, biased, kernel
    assert_near(step(*tensors), wanted, 1e-5 if dtype.itemsize > 2 else 0.02, what)


SHAPES = [((9, 9), None), ((9, 9), 0), ((5, 12), 7), ((5, 12), 3), ((12, 5), -2), ((4, 6), -4)]
"""The numbers of queries and keys, and the offset if it is causal."""

BITS_AND_PERMUTES = """input x: i32[4, 6]
output all_reduce(x, op="band", group=world), all_reduce(gt(x, 0), op="bxor", group=world)
output reduce_scatter(x, op="bor", dim=1, group=world)
output permute(x, source={1, 0}, group=world), permute(x, source={-1, 0}, group=world)
"""


def check_bits_and_permutes(device, **options):
    """For two ranks."""
    rank, (a, b) = dist.get_rank(), (random(2, 4, 6, seed=0) * 1e6).int().to(device)
    wanted = a & b, (a > 0) ^ (b > 0), (a | b).chunk(2, 1)[rank], (b, a)[rank], a * rank
    got = loaded(BITS_AND_PERMUTES, **options)((a, b)[rank])
    torch.testing.assert_close(got, wanted)
