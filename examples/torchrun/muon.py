"""Train a small transformer under FSDP, with Muon for its MLPs and AdamW for the rest.

    torchrun --standalone --nproc-per-node 2 muon.py [--backend inductor]

Muon is written the plain way: it gathers each matrix, and every rank orthogonalizes all of it.
The script ends with the collectives that the profiler saw in one Muon step.
"""

import argparse
import json
import os
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard

VOCABULARY, WIDTH, HIDDEN, HEADS, LENGTH, BATCH = 64, 64, 1024, 4, 16, 8


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up = nn.Linear(WIDTH, HIDDEN, bias=False)
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(F.rms_norm(x, [WIDTH])).unflatten(-1, (3, HEADS, -1))
        q, k, v = heads.permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(F.rms_norm(x, [WIDTH]))))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks, self.head = nn.Sequential(Block(), Block()), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, text: Tensor) -> Tensor:
        x = self.blocks(self.tokens(text[:, :-1]) + self.places.weight)
        return F.cross_entropy(self.head(F.rms_norm(x, [WIDTH])).transpose(1, 2), text[:, 1:])


def orthogonalize(x: Tensor) -> Tensor:
    """Five Newton-Schulz steps."""
    is_tall = x.shape[0] > x.shape[1]
    x = x.T if is_tall else x
    x = x / (x.norm() + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    return x.T if is_tall else x


def muon_step(weights: list[DTensor], grads: list[DTensor], momenta: list[DTensor]) -> None:
    for weight, grad, momentum in zip(weights, grads, momenta, strict=True):
        momentum.lerp_(grad, 0.05)
        whole = orthogonalize(grad.lerp(momentum, 0.95).full_tensor())
        update = DTensor.from_local(whole, weight.device_mesh, [Replicate()])
        weight.add_(update.redistribute(placements=weight.placements), alpha=-0.02)


def batch(generator: torch.Generator) -> Tensor:
    """Arithmetic progressions, with a tenth of their terms replaced by noise."""
    start, stride = torch.randint(VOCABULARY, (2, BATCH, 1), generator=generator)
    text = (start + stride % 4 * torch.arange(LENGTH + 1)) % VOCABULARY
    noise = torch.randint(VOCABULARY, text.shape, generator=generator)
    return torch.where(torch.rand(text.shape, generator=generator) < 0.1, noise, text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", default="commsat", choices=["commsat", "inductor", "eager"])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--losses", type=Path, help="write the loss of each step here, as JSON")
    args = parser.parse_args()

    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    mesh = init_device_mesh("cuda" if has_gpus else "cpu", (int(os.environ["WORLD_SIZE"]),))
    torch.manual_seed(0)
    model = Transformer().to(mesh.device_type)
    fully_shard(model, mesh=mesh, shard_placement_fn=lambda p: Shard(p.shape.index(max(p.shape))))
    weights = [p for p in model.parameters() if HIDDEN in p.shape]
    momenta = [torch.zeros_like(weight) for weight in weights]
    adam = torch.optim.AdamW([p for p in model.parameters() if HIDDEN not in p.shape], lr=3e-3)

    # Matrices this small would take no time on the default cluster, so the plan minimizes bytes.
    options = {"objective": "bytes"} if args.backend == "commsat" else None
    muon = torch.no_grad()(torch.compile(muon_step, backend=args.backend, options=options))

    generator, losses = torch.Generator().manual_seed(dist.get_rank()), []
    for step in range(args.steps):
        model.zero_grad()
        loss = model(batch(generator).to(mesh.device_type))
        loss.backward()
        adam.step()
        muon(weights, [weight.grad for weight in weights], momenta)
        losses.append(loss.item())
        if dist.get_rank() == 0 and step % 20 == 0:
            print(f"step {step:3}: loss {losses[-1]:.4f}")

    with torch.profiler.profile() as profile:
        muon(weights, [weight.grad for weight in weights], momenta)
    names = [event.name for event in profile.events() if event.name.startswith(("gloo:", "nccl:"))]
    if dist.get_rank() == 0:
        print(f"collectives in a Muon step: {dict(Counter(names))}")
        if args.losses:
            args.losses.write_text(json.dumps(losses))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
