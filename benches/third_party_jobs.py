"""Train other projects' models under commsat, and compare them with eager PyTorch.

    pip install transformers==5.27.1 accelerate torchtitan==0.2.2
    torchrun --standalone --nproc-per-node 2 benches/third_party_jobs.py llama   # or experts, titan

The models are tiny and randomly initialized, and run on CPU ranks. commsat appears in them only as
the backend's name, so its options come from the environment. The script fails if a loss or a first
gradient differs from eager PyTorch's, or if commsat warns, as it does when it drops a graph.
"""

from __future__ import annotations

import argparse
import logging
import tempfile
from collections.abc import Callable
from dataclasses import replace
from logging.handlers import BufferingHandler
from typing import Any, NamedTuple

import commsat
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh, parallel

STEPS, BATCH, LENGTH, VOCABULARY = 20, 4, 128, 2048
SIZES: dict[str, Any] = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "use_cache": False,
}


class Job(NamedTuple):
    model: nn.Module
    loss: Callable[[Tensor], Tensor]
    """Of a batch of tokens."""


def llama(backend: str | None) -> Job:
    """Transformers has no sequence parallelism of its own, so the styles are PyTorch's."""
    from transformers import LlamaConfig, LlamaForCausalLM

    model = LlamaForCausalLM(LlamaConfig(**SIZES))
    whole, part = Replicate(), Shard(1)
    plan = {
        "model.layers.0": parallel.PrepareModuleInput(
            input_layouts=whole, desired_input_layouts=part, use_local_output=True
        ),
        "model.layers.*.input_layernorm": parallel.SequenceParallel(),
        "model.layers.*.self_attn": parallel.PrepareModuleInput(
            input_kwarg_layouts={"hidden_states": part},
            desired_input_kwarg_layouts={"hidden_states": whole},
        ),
        "model.layers.*.self_attn.[qkv]_proj": parallel.ColwiseParallel(),
        "model.layers.*.self_attn.o_proj": parallel.RowwiseParallel(output_layouts=part),
        "model.layers.*.post_attention_layernorm": parallel.SequenceParallel(),
        "model.layers.*.mlp": parallel.PrepareModuleInput(
            input_layouts=part, desired_input_layouts=whole
        ),
        "model.layers.*.mlp.gate_proj": parallel.ColwiseParallel(),
        "model.layers.*.mlp.up_proj": parallel.ColwiseParallel(),
        "model.layers.*.mlp.down_proj": parallel.RowwiseParallel(output_layouts=part),
        "model.norm": parallel.SequenceParallel(),
        "lm_head": parallel.ColwiseParallel(input_layouts=part, output_layouts=whole),
    }
    parallel.parallelize_module(model, init_device_mesh("cpu", (dist.get_world_size(),)), plan)
    return language_model(model, backend)


def experts(backend: str | None) -> Job:
    """Mixtral, with the tensor and expert parallelism that Transformers applies on loading."""
    from transformers import MixtralConfig, MixtralForCausalLM
    from transformers.distributed import DistributedConfig

    ranks = dist.get_world_size()
    with tempfile.TemporaryDirectory() as own:
        # Only the first rank saves.
        folders = [own]
        dist.broadcast_object_list(folders)
        MixtralForCausalLM(MixtralConfig(**SIZES, num_local_experts=4)).save_pretrained(folders[0])
        dist.barrier()
        model = MixtralForCausalLM.from_pretrained(
            folders[0], distributed_config=DistributedConfig(tp_size=ranks, ep_size=ranks)
        )
        dist.barrier()
    return language_model(model.train(), backend)


def language_model(model: nn.Module, backend: str | None) -> Job:
    if backend:
        model.compile(backend=backend)
    return Job(model, lambda tokens: model(input_ids=tokens, labels=tokens).loss)


def titan(backend: str | None) -> Job:
    """The debug model with two layers, of which torchtitan checkpoints the second."""
    from torchtitan.config import JobConfig
    from torchtitan.distributed import parallel_dims
    from torchtitan.models.llama3 import Transformer, llama3_args, parallelize_llama

    # torchtitan takes a machine without accelerators for one with CUDA.
    parallel_dims.device_type = "cpu"
    ranks, config = dist.get_world_size(), JobConfig()
    config.training.seq_len = LENGTH
    config.parallelism.disable_loss_parallel = True
    config.compile.enable, config.compile.backend = backend is not None, backend
    model = Transformer(replace(llama3_args["debugmodel"], n_layers=2, max_seq_len=LENGTH))
    with torch.no_grad():
        model.init_weights()
    dims = parallel_dims.ParallelDims(
        dp_replicate=1, dp_shard=1, cp=1, tp=ranks, pp=1, ep=1, etp=1, world_size=ranks
    )
    parallelize_llama(model, dims, config)
    # With any backend, PyTorch 2.16 fails to differentiate a block whose input is still in flight.
    model.tok_embeddings.register_forward_hook(lambda module, tokens, rows: rows.clone())

    def loss(tokens: Tensor) -> Tensor:
        logits = model(tokens)[:, :-1]
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())

    return Job(model, loss)


JOBS = {job.__name__: job for job in (llama, experts, titan)}


def train(name: str, backend: str | None) -> tuple[Tensor, list[Tensor]]:
    """The losses, and this rank's first gradients, whose scale AdamW would hide."""
    torch.manual_seed(0)
    model, loss_of = JOBS[name](backend)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    data = torch.Generator().manual_seed(1)
    losses: list[Tensor] = []
    for step in range(STEPS):
        # Sequences that count upwards can be learnt in a few steps.
        tokens = torch.randint(LENGTH, (BATCH, 1), generator=data) + torch.arange(LENGTH)
        loss = loss_of(tokens)
        loss.backward()
        if step == 0:
            gradients = [local(x.grad).clone() for x in model.parameters() if x.grad is not None]
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses), gradients


def local(x: Tensor) -> Tensor:
    return x.full_tensor() if isinstance(x, DTensor) else x


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("--backend", default="commsat")
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    warnings = BufferingHandler(capacity=1000)
    warnings.setLevel(logging.WARNING)
    logging.basicConfig()
    logging.getLogger("commsat").addHandler(warnings)

    wanted, wanted_gradients = train(arguments.job, None)
    losses, gradients = train(arguments.job, arguments.backend)
    pairs = zip(gradients, wanted_gradients, strict=True)
    loss_error = (losses - wanted).abs().max()
    gradient_error = max(float((a - b).norm() / b.norm()) for a, b in pairs)
    if dist.get_rank() == 0:
        print(commsat.report(), end="\n\n")
        print(f"the loss falls from {losses[0]:.3f} to {losses[-1]:.3f} in {STEPS} steps")
        print(f"largest difference from eager PyTorch's loss: {loss_error:.1e}")
        print(f"largest relative error of a first gradient: {gradient_error:.1e}", flush=True)
    dist.barrier()
    dist.destroy_process_group()
    if not (loss_error < 1e-3 and gradient_error < 1e-4):
        raise SystemExit("the results differ from eager PyTorch's")
    if warnings.buffer:
        raise SystemExit("commsat has warned")


if __name__ == "__main__":
    main()
