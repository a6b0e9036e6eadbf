"""`commsat.fully_shard` beside FSDP2."""

import copy
import dataclasses
import functools
import inspect
import pickle
from collections import Counter
from unittest import mock

import commsat
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from commsat._backend import offer, unseen
from commsat._fsdp import roll_call
from ranks import NO_KERNELS, on_ranks, profiled, random, warnings_of_commsat
from torch import nn
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._inductor.compile_fx import compile_fx
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, parallel
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

WIDTH, HIDDEN, WORDS = 6, 9, 11
"""The last two are odd, so that shards are uneven."""


class Block(nn.Module):
    def __init__(self, hidden=HIDDEN):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(1))
        self.up, self.down = nn.Linear(WIDTH, hidden), nn.Linear(hidden, WIDTH, bias=False)

    def forward(self, x):
        return x + self.gain * (self.up(x).tanh() @ self.down.weight.T)


class Model(nn.Module):
    def __init__(self, block=Block, call=lambda block, x: block(x)):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
        self.blocks, self.call = nn.ModuleList([block(), block()]), call

    def forward(self, words):
        x = self.embed(words)
        for block in self.blocks:
            x = self.call(block, x)
        return self.head(x)


class Graphs(list):
    """A backend that records the graphs as Inductor partitions them, and runs them as they are."""

    __hash__, __eq__, __ne__ = object.__hash__, object.__eq__, object.__ne__

    def __call__(self, module, inputs):
        def record(graph, _, **flags):
            self.append(graph)
            return make_boxed_func(graph.forward)

        with torch._functorch.config.patch(enable_autograd_cache=False):
            return compile_fx(module, inputs, record)

    def collectives(self):
        kinds = ("all_gather", "reduce_scatter", "all_reduce")
        targets = [[str(node.target) for node in graph.graph.nodes] for graph in self]
        return [Counter(k for name in names for k in kinds if k in name) for names in targets]

    def saves_a_gathered_weight(self):
        def is_gathered(node):
            sources = node.all_input_nodes
            return "all_gather" in str(node.target) or bool(
                sources and all(map(is_gathered, sources))
            )

        return any(map(is_gathered, self[0].graph.output_node().all_input_nodes))


@functools.cache
def mesh_of(**axes):
    return init_device_mesh("cpu", tuple(axes.values()), mesh_dim_names=tuple(axes))


def by_block(shard, model):
    for part in [*model.blocks, model]:
        shard(part)


def pair(make=Model, apply=by_block, **options):
    """The same model, sharded by commsat and by FSDP2."""
    options.setdefault("mesh", mesh_of(shard=dist.get_world_size()))
    models = []
    for shard in commsat.fully_shard, fsdp.fully_shard:
        torch.manual_seed(0)
        models.append(make())
        apply(functools.partial(shard, **options), models[-1])
    return models


def words(seed=None):
    return (random(5, seed=seed).abs() * 100).long() % WORDS


def backward(model, x=None):
    output = model(words() if x is None else x)
    output.float().square().mean().backward()
    return output


def same(ours, theirs, **tolerance):
    if hasattr(theirs, "placements"):
        assert (ours.placements, ours.device_mesh) == (theirs.placements, theirs.device_mesh)
        assert ours.shape == theirs.shape
        ours, theirs = ours.to_local(), theirs.to_local()
    torch.testing.assert_close(ours, theirs, **tolerance)


def same_state(ours, theirs, **tolerance):
    assert list(ours.state_dict()) == list(theirs.state_dict())
    for a, b in zip(ours.parameters(), theirs.parameters(), strict=True):
        same(a.detach(), b.detach(), **tolerance)
        same(a.grad, b.grad, **tolerance)


def train_alike(ours, theirs, x=None, steps=2, **tolerance):
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (ours, theirs)]
    for _ in range(steps):
        same(backward(ours, x), backward(theirs, x), **tolerance)
        same_state(ours, theirs, **tolerance)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def recorded(*modules, **options):
    graphs = Graphs()
    for module in modules:
        module.compile(backend=graphs, fullgraph=True, **options)
    return graphs


@on_ranks(2)
def test_eager_and_compiled_calls_take_turns(rank):
    ours, theirs = pair()
    assert inspect.signature(ours.forward) == inspect.signature(theirs.forward)
    assert isinstance(ours, fsdp.FSDPModule) and type(ours).__name__ == type(theirs).__name__
    graphs = recorded(ours)
    train_alike(ours, theirs)
    # The backward graph gathers all but the embedding and the biases again.
    assert graphs.collectives() == [{"all_gather": 10}, {"all_gather": 7, "reduce_scatter": 10}]
    assert not graphs.saves_a_gathered_weight()

    for _ in range(2):
        # This leaves the root's weights gathered, and they must not be used after the next step.
        with torch.compiler.set_stance("force_eager"), torch.no_grad():
            same(ours(words()), theirs(words()))
        for model in ours, theirs:
            backward(model)
            torch.optim.SGD(model.parameters(), 0.1).step()
            model.zero_grad()
    with torch.compiler.set_stance("force_eager"):
        train_alike(ours, theirs)


@on_ranks(2)
def test_the_backend_merges_the_collectives(rank):
    ours, theirs = pair(Block, lambda shard, model: shard(model))
    ours.compile(backend="commsat", options={"objective": "bytes"})
    with warnings_of_commsat() as said:
        train_alike(ours, theirs, random(4, WIDTH))
    assert not said
    assert sum(profiled(backward, ours, random(4, WIDTH))[1].values()) <= 3


@pytest.mark.parametrize("order", ["compile first", "wrap first", "shard first"])
@on_ranks(2)
def test_identical_blocks_share_a_graph(rank, order):
    graphs = Graphs()

    def apply(shard, model):
        is_ours = shard.func is commsat.fully_shard
        for index, block in enumerate(model.blocks):
            if is_ours and order == "compile first":
                block.compile(backend=graphs, fullgraph=True)
            if is_ours and order == "wrap first":
                block = model.blocks[index] = torch.compile(block, backend=graphs, fullgraph=True)
            assert shard(block) is block
            if is_ours and order == "shard first":
                block.compile(backend=graphs, fullgraph=True, dynamic=True)
        shard(model.embed)
        shard(model)
        first = getattr(model.blocks[0], "_orig_mod", model.blocks[0])
        model.embed.set_modules_to_forward_prefetch([first])

    ours, theirs = pair(apply=apply)
    same(backward(ours), backward(theirs))
    for a, b in zip(ours.parameters(), theirs.parameters(), strict=True):
        same(a.grad, b.grad)
    assert graphs.collectives() == [{"all_gather": 4}, {"all_gather": 3, "reduce_scatter": 4}]
    assert not graphs.saves_a_gathered_weight()
    # The embedding does not prefetch for a block that gathers its weights itself.
    assert profiled(ours, words())[1] == {"allgather": 2 + 2 * 4}


@on_ranks(2)
def test_weights_are_kept_on_request(rank):
    ours, theirs = pair(reshard_after_forward=False)
    graphs = recorded(ours)
    train_alike(ours, theirs)
    assert graphs.saves_a_gathered_weight() and graphs.collectives()[1] == {"reduce_scatter": 10}
    ours.set_reshard_after_forward(True)
    train_alike(ours, theirs)
    assert graphs.collectives()[3]["all_gather"] == 7


def keeps_products():
    kept = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
    return create_selective_checkpoint_contexts(kept)


CHECKPOINTED = {
    "inside": lambda: Model(lambda: checkpoint_wrapper(Block())),
    "outside": lambda: Model(call=lambda block, x: checkpoint(block, x, use_reentrant=False)),
    "selective": lambda: Model(
        call=lambda block, x: checkpoint(block, x, use_reentrant=False, context_fn=keeps_products)
    ),
}


@pytest.mark.parametrize("where", CHECKPOINTED)
@on_ranks(2)
def test_activation_checkpointing(rank, where):
    ours, theirs = pair(CHECKPOINTED[where])
    if where == "selective":
        # FSDP2 cannot run inside a selective checkpoint.
        theirs = pair()[1]
    else:
        train_alike(ours, theirs, steps=1)
    graphs = recorded(ours)
    train_alike(ours, theirs)
    assert graphs.collectives()[0] == {"all_gather": 10} and not graphs.saves_a_gathered_weight()


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    words: torch.Tensor


class TakesBatch(Block):
    def forward(self, batch):
        assert batch.words.dtype == torch.long
        return super().forward(batch.x)


@pytest.mark.parametrize(
    "dtypes",
    [(torch.bfloat16, torch.float32, torch.float64), (torch.bfloat16,), (torch.float16,) * 2],
)
@on_ranks(2)
def test_mixed_precision(rank, dtypes):
    policy = fsdp.MixedPrecisionPolicy(*dtypes)
    ours, theirs = pair(TakesBatch, lambda shard, model: shard(model), mp_policy=policy)
    graphs = recorded(ours)
    train_alike(ours, theirs, Batch(random(4, WIDTH), words()), rtol=0.03, atol=3e-3)
    sent = [n for graph in graphs for n in graph.graph.nodes if "c10d" in str(n.target)]
    gathers = {n.meta["val"].dtype for n in sent if "all_gather" in str(n.target)}
    reductions = {n.meta["val"].dtype for n in sent if "reduce_scatter" in str(n.target)}
    assert gathers == {dtypes[0]} and (len(dtypes) == 1 or reductions == {dtypes[1]})
    assert not graphs.saves_a_gathered_weight()


@on_ranks(2)
def test_tied_frozen_and_ignored_parameters(rank):
    def make():
        model = Model()
        model.head.weight = model.embed.weight
        model.blocks[0].up.requires_grad_(False)
        return model

    def columns(param):
        # PyTorch 2.11 divides columns only evenly.
        is_allowed = param.size(-1) % 2 == 0 or torch.__version__ >= "2.16"
        return Shard(-1) if param.ndim == 2 and is_allowed else None

    def apply(shard, model):
        ignored = {model.blocks[1].gain}
        shard([model.embed, model.head])
        for block in model.blocks:
            shard(block, shard_placement_fn=columns, ignored_params=ignored)
        shard(model, ignored_params=ignored)

    ours, theirs = pair(make, apply)
    assert ours.head.weight is ours.embed.weight
    graphs = recorded(ours)
    train_alike(ours, theirs)
    assert not graphs.saves_a_gathered_weight()
    # As in a chunked loss, a module is called eagerly though its root never was.
    x = random(3, WIDTH)
    same(ours.blocks[1](x), theirs.blocks[1](x))
    with torch.compiler.set_stance("force_eager"):
        same(ours(words()), theirs(words()))


@pytest.mark.parametrize("shards", [2, 1], ids=["HSDP", "data parallel"])
@on_ranks(lambda shards: 2 * shards)
def test_replicas(rank, shards):
    ours, theirs = pair(mesh=mesh_of(replicate=2, shard=shards))
    graphs = recorded(ours)
    train_alike(ours, theirs)
    sharded = {"all_gather": 7, "reduce_scatter": 10} if shards > 1 else {}
    assert graphs.collectives()[1] == {"all_reduce": 10, **sharded}


@on_ranks(4)
def test_tensor_and_sequence_parallelism(rank):
    mesh = mesh_of(shard=2, model=2)

    def make():
        model = nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 10), nn.Tanh(), nn.Linear(10, 6))
        plan = {
            "0": parallel.SequenceParallel(sequence_dim=0),
            "1": parallel.ColwiseParallel(input_layouts=Shard(0)),
            "3": parallel.RowwiseParallel(output_layouts=Replicate()),
        }
        return parallel.parallelize_module(model, mesh["model"], plan)

    ours, theirs = pair(make, lambda shard, model: shard(model), mesh=mesh["shard"])
    graphs = recorded(ours)
    train_alike(ours, theirs, random(4, 6))
    assert graphs.collectives()[1]["reduce_scatter"] >= 6


@on_ranks(2)
def test_gradient_accumulation(rank):
    ours, theirs = pair()
    recorded(*ours.blocks)
    for model in ours, theirs:
        for part in [*model.blocks, model]:
            part.set_force_sum_reduction_for_comms(True)
            part.set_gradient_divide_factor(3.0)

    def accumulate(model, when):
        """Trainers choose before the forward pass, and pipeline schedules after it."""
        model.zero_grad()
        launched = []
        for index, syncs in enumerate([True, False, False, True]):
            if when == "before":
                model.set_requires_gradient_sync(syncs)
            loss = model(words(seed=2 * index + rank)).square().mean()
            model.set_requires_gradient_sync(syncs)
            launched.append("reduce_scatter" in profiled(loss.backward)[1])
        return launched

    assert accumulate(ours, "before") == accumulate(theirs, "before") == [True, False, False, True]
    same_state(ours, theirs)
    assert accumulate(ours, "after")[2:] == accumulate(theirs, "after")[2:]
    same_state(ours, theirs)


@on_ranks(2)
def test_a_pipeline_stage_reduces_after_its_last_microbatch(rank):
    from torch.distributed import pipelining

    group = mesh_of(shard=2, stage=1).get_group("stage")
    ours, theirs = pair(Block, lambda shard, model: shard(model))
    recorded(ours)
    for model in ours, theirs:
        stage = pipelining.PipelineStage(model, 0, 1, torch.device("cpu"), group=group)
        schedule = pipelining.Schedule1F1B(stage, 3, nn.functional.mse_loss)
        for _ in range(2):
            schedule.step(random(6, WIDTH), target=random(6, WIDTH, seed=7))
    same_state(ours, theirs)


@on_ranks(2)
def test_meta_device_and_checkpoints(rank, tmp_path):
    def on_meta():
        with torch.device("meta"):
            return Model()

    def initialized(model):
        model.to_empty(device="cpu")
        for module in model.modules():
            for name, _ in module.named_parameters(recurse=False):
                nn.init.constant_(getattr(module, name), 0.5)
        return model, torch.optim.AdamW(model.parameters())

    ours, theirs = pair()
    recorded(ours)
    fresh = [initialized(model) for model in pair(on_meta)]
    recorded(fresh[0][0])
    # Each kind of model loads what the other kind has saved.
    for index, (saver, (loader, optimizer)) in enumerate(zip((theirs, ours), fresh, strict=True)):
        adam, folder = torch.optim.AdamW(saver.parameters()), tmp_path / str(index)
        backward(saver)
        adam.step()
        adam.zero_grad()
        dcp.save(dict(zip("mo", get_state_dict(saver, adam), strict=True)), checkpoint_id=folder)
        state = dict(zip("mo", get_state_dict(loader, optimizer), strict=True))
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(loader, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
        for model, step in (saver, adam.step), (loader, optimizer.step):
            backward(model)
            step()
        same_state(loader, saver)


@on_ranks(2)
def test_capture_sees_the_gathers(rank, tmp_path):
    ours, theirs = pair(lambda: nn.Linear(WIDTH, HIDDEN), lambda shard, model: shard(model))
    x = random(4, WIDTH)
    plan = commsat.optimize(commsat.capture(lambda x: ours(x), (x,), tmp_path / "job"))
    assert plan.report["before"]["collectives"] == {"all_gather": 2}
    same(commsat.load(plan)(x)[0], theirs(x))


@on_ranks(2)
def test_graph_breaks(rank):
    class Breaks(Block):
        def forward(self, x):
            torch._dynamo.graph_break()
            return super().forward(x)

    kinds = iter([Breaks, Block] * 2)
    ours, theirs = pair(lambda: Model(lambda: next(kinds)()))
    graphs = Graphs()
    ours.compile(backend=graphs)
    train_alike(ours, theirs)
    assert [x["all_gather"] for x in graphs.collectives() if x] == [4, 3]


@on_ranks(2)
def test_all_ranks_reach_the_recompile_limit(rank):
    ours, theirs = pair(Block, lambda shard, model: shard(model))
    ours.compile(backend="aot_eager", dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=1):
        for rows in 2, 3, 4, 2:
            train_alike(ours, theirs, random(rows, WIDTH), steps=1)


@on_ranks(2)
def test_one_rank_at_the_recompile_limit_sends_nothing(rank):
    ours, _ = pair(Block, lambda shard, model: shard(model))
    ours.compile(backend="aot_eager", dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=1):
        ours(random(2, WIDTH))
        if rank == 0:
            with (
                mock.patch.object(roll_call, "PATIENCE_SECONDS", 0.2),
                pytest.raises(commsat.Error, match="stopped compiling the sharded `FSDPBlock`"),
            ):
                ours(random(3, WIDTH))


def encoder_layer(dropout=0.0):
    return nn.TransformerEncoderLayer(WIDTH, 2, HIDDEN, dropout, batch_first=True)


@on_ranks(2)
def test_one_rank_meets_a_short_batch(rank):
    ours, theirs = pair(encoder_layer, lambda shard, model: shard(model))
    ours.compile(backend="commsat", options={"objective": "bytes", "inductor": NO_KERNELS})
    for rows in (4, 4), (4, 3), (4, 4):
        train_alike(ours, theirs, random(rows[rank], 5, WIDTH), steps=1)
    # Batches of the usual length are back on the plan.
    assert sum(profiled(backward, ours, random(4, 5, WIDTH))[1].values()) <= 3


@pytest.mark.parametrize("reshard", [False, True])
@on_ranks(2)
def test_graphs_of_unlike_sizes_with_no_plan(rank, reshard):
    def layers():
        return nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.GELU()) for _ in range(3)))

    ours, theirs = pair(layers, lambda shard, model: shard(model), reshard_after_forward=reshard)
    ours.compile(backend="commsat", options={"inductor": NO_KERNELS})
    with mock.patch.object(offer, "check", side_effect=commsat.Error("no plan")):
        train_alike(ours, theirs, random([1, 256][rank], 32))


@on_ranks(2)
def test_other_backends_gather_alike_for_unlike_sizes(rank):
    def layers():
        return nn.Sequential(*(nn.Sequential(Block(), nn.LayerNorm(WIDTH)) for _ in range(3)))

    def sent(rows):
        torch._dynamo.reset()
        ours, theirs = pair(layers, lambda shard, model: shard(model))
        graphs = recorded(ours)
        train_alike(ours, theirs, random(rows, WIDTH), steps=1)
        launches = (node for node in graphs[1].graph.nodes if "c10d" in str(node.target))
        return [(node.target, node.meta["val"].shape) for node in launches]

    assert sent(1) == sent(256) == sent([1, 256][rank])


@on_ranks(2)
def test_checkpointed_dropout(rank):
    ours, theirs = pair(lambda: checkpoint_wrapper(encoder_layer(0.5)), lambda shard, x: shard(x))
    ours.compile(backend="commsat", options={"inductor": {**NO_KERNELS, "fallback_random": True}})
    x = random(2, 5, WIDTH)
    for model in ours, theirs:
        torch.manual_seed(rank)
        backward(model, x)
    same_state(ours, theirs)


@on_ranks(2)
def test_refusals(rank):
    model = Model()
    model.head.weight = model.embed.weight
    with pytest.raises(commsat.Error, match="CPUOffloadPolicy"):
        commsat.fully_shard(model, offload_policy=fsdp.CPUOffloadPolicy())
    embed = commsat.fully_shard(model.embed)
    assert embed.weight.device_mesh.shape == (2,)
    with pytest.raises(commsat.Error, match="`head.weight` is tied"):
        commsat.fully_shard(model)
    with pytest.raises(commsat.Error, match="set_all_reduce_hook"):
        embed.set_all_reduce_hook(print)
    with pytest.raises(commsat.Error, match="has not used"):
        embed.set_reduce_scatter_unused_params(True)
    for duplicate in copy.deepcopy, pickle.dumps:
        with pytest.raises(commsat.Error, match="cannot be copied or pickled"):
            duplicate(model)
    assert type(commsat.fully_shard(nn.Sequential(Block(), Block()))[:1]) is nn.Sequential


@on_ranks(2)
def test_a_job_with_collectives_in_hooks_is_told_once(rank):
    def backend(module, inputs):
        unseen.warn_if_hooks_communicate(inputs)
        return module.forward

    def told(model, *compiled):
        torch._dynamo.reset()
        for module in compiled:
            module.compile(backend=backend, dynamic=False)
        with warnings_of_commsat() as said:
            for rows in 2, 3:
                backward(model, random(rows, WIDTH))
        return said

    unseen._warn.cache_clear()
    plain, inner = Block(), Block()
    assert not told(plain, plain)
    (said,) = told(nn.parallel.DistributedDataParallel(plain), plain)
    assert "DistributedDataParallel" in said and "(ranks, 1)" in said
    (said,) = told(fsdp.fully_shard(inner), inner)
    assert "commsat.fully_shard in place of" in said
    outer = commsat.fully_shard(nn.Sequential(Block()))
    (said,) = told(outer, outer[0])
    assert "not compiled whole" in said
