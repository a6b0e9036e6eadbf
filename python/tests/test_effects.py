"""The backend plans a graph as a whole, around the nodes that it keeps as they are."""

import json
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as fc
import torch.nn.functional as F
from commsat._backend import dump, nodes, partitions, splice
from commsat._backend.described import Described
from commsat._native import Optimizer, Program
from commsat._options import checked
from programs import blend, squash
from ranks import PLANNED, close, gather, launches, on_ranks, random, total, warnings_of_commsat
from torch._higher_order_ops.triton_kernel_wrap import triton_kernel_wrapper_functional
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.fx.experimental.proxy_tensor import make_fx

NO_KERNELS = {
    "fallback_by_default": True,
    "fallback_random": True,
    "reorder_for_peak_memory": False,
}
c10d = torch.ops._c10d_functional


@torch.library.custom_op("effects::layout", mutates_args=())
def layout(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    is_shared = x.untyped_storage().data_ptr() == y.untyped_storage().data_ptr()
    return torch.tensor([*x.stride(), *y.stride(), is_shared])


@torch.library.custom_op("effects::secret", mutates_args=())
def secret(x: torch.Tensor) -> torch.Tensor:
    """Nothing in its schema says that it communicates."""
    dist.all_reduce(x := x.clone())
    return x


@torch.library.custom_op("effects::own_all_reduce", mutates_args=())
def own_all_reduce(x: torch.Tensor) -> torch.Tensor:
    return secret(x)


layout.register_fake(lambda x, y: x.new_empty(x.ndim + y.ndim + 1, dtype=torch.int64))
secret.register_fake(torch.empty_like)
own_all_reduce.register_fake(torch.empty_like)


def compiled(step, dynamic=False, **options):
    options = {"objective": "bytes", "inductor": NO_KERNELS, **options}
    return torch.compile(step, backend="commsat", fullgraph=True, dynamic=dynamic, options=options)


def snapshot(graph):
    return [SimpleNamespace(target=node.target, meta=dict(node.meta)) for node in graph.nodes]


def planned(step, *arguments, **options):
    """Compares with eager PyTorch, and returns the graph's nodes before and after the plan."""
    graphs, apply = [], Described.apply

    def watched(self, *plans):
        graphs.append(snapshot(self.module.graph))
        apply(self, *plans)
        graphs.append(snapshot(self.module.graph))

    def run(function):
        torch.manual_seed(0)
        own = [x.clone() for x in arguments]
        return function(*own), own, torch.rand(())

    with mock.patch.object(Described, "apply", watched), warnings_of_commsat() as said:
        close(run(compiled(step, **options)), run(step))
    assert not said, said[0]
    return graphs


def names(graph, *words):
    """For each node whose target has one of `words` in its name, the first such word."""
    found = ([word for word in words if word in str(node.target)][:1] for node in graph)
    return " ".join(word for words in found for word in words)


def rewrite(module, partition):
    """Plans a partition of a graph that Inductor never sees, and returns the report."""
    text = dump.write(partition, {}, lambda _: "0")
    program = Program.from_dumps([text.text] * 2, {"0": [0, 1]}, {})
    outcome = Optimizer(checked({"objective": "bytes"})).optimize(program, False)
    splice.trace(outcome.plan().text(), partition, text, [0, 1]).apply()
    module.graph.lint()
    module.recompile()
    return json.loads(outcome.report())


@on_ranks(2)
def test_a_rewrite_spans_what_the_plan_keeps(rank):
    def step(x, y, state):
        whole = gather(x)
        heads = F.dropout(y, 0.5).view(1, 2, 4, 4)
        mixed = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True).view(8, 4)
        blend(squash(mixed), 0.5, state)
        chosen = torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,)) * torch.tensor([1, 2, 3, 4.0])
        turned = torch.view_as_real(torch.view_as_complex(chosen.view(8, 2, 2)) * 1j)
        return whole.T @ whole, turned, mixed.as_strided((3, 3), (1, 2), 1) + torch.rand(3)

    before, after = planned(step, random(64, 4), *random(2, 8, 4))
    assert names(after, "all_gather", "all_reduce") == "all_reduce"

    def kept(graph):
        words = "attention", "squash", "auto_functionalized", "cond", "rand"
        return sorted((str(x.target), str(x.meta)) for x in graph if names([x], *words))

    assert kept(after) == kept(before) and len(kept(after)) >= 5


@on_ranks(2)
def test_gathers_are_prefetched_past_attention_and_dropout(rank, tmp_path):
    def step(x, *shards):
        for shard in shards:
            heads = (x @ gather(shard)).view(1, 2, 4, 8)
            x = F.dropout(F.scaled_dot_product_attention(heads, heads, heads), 0.25).view(8, 8)
        return x

    (costs := tmp_path / f"{rank}.toml").write_text("collective = 100\ncall = 100\n")
    options = {"objective": "time", "costs": costs, "passes": ["raise", "sink", "fill"]}
    _, after = planned(step, random(8, 8), *random(3, 4, 8), **options)
    order = names(after, "all_gather", "wait", "attention").split()
    assert order[: order.index("attention")].count("all_gather") > 1, order
    assert order[: order.index("attention")].count("wait") == 1, order


@on_ranks(2)
def test_a_kept_call_sees_the_memory_that_it_saw(rank):
    def step(x, y, z):
        a, b, copy = total(x), total(y), gather(z).chunk(2)[rank].clone()
        blend(z, 0.5, copy)
        blend(z[1:, 1:], 0.5, (partly := total(x + y))[1:, 1:])
        seen = layout(a[:, ::2], b.T), layout(b.T, total(y)), layout(a[:1].expand(3, 4), z)
        inside, returned = (total(w)[1:].as_strided((2, 2), (1, 4), 1) for w in (x * y, x - y))
        return *seen, copy, z + 1, inside + 1, returned, partly

    _, after = planned(step, *random(3, 4, 4), inductor={})
    assert names(after, "all_gather", "all_reduce") == "all_reduce"


@on_ranks(2)
def test_a_bucket_spans_writes_to_inputs(rank):
    def step(a, b, c):
        return a.copy_(total(b)), b.copy_(total(c)), total(a)

    graph = make_fx(step, tracing_mode="fake")(*(x.clone() for x in random(3, 4)))
    first, second = partitions.find(graph.graph)
    assert len(first.collectives()) == 2 and len(second.collectives()) == 1

    rewrite(graph, first)
    assert names(graph.graph.nodes, "all_reduce", "copy_") == "all_reduce copy_ copy_ all_reduce"
    a, b, c = (x.clone() for x in random(3, 4))
    wanted = [total(b), total(c), total(total(b))]
    close((list(graph(a, b, c)), [a, b]), (wanted, wanted[:2]))


@on_ranks(2)
def test_attention_is_priced_by_its_arithmetic(rank):
    def time_us(is_causal):
        def step(x):
            attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
            return attention(x, x, x, 0.0, is_causal)[0], total(x[0, 0, 0])

        x = torch.empty(1, 1, 1, 64).expand(1, 8, 16384, 64)
        graph = make_fx(step, tracing_mode="fake")(x)
        return rewrite(graph, *partitions.find(graph.graph))["before"]["time_us"]

    assert 1.9 < time_us(False) / time_us(True) < 2


@on_ranks(2)
def test_triton_kernels_keep_their_nodes_and_their_own_buffers(rank):
    def step(a, b):
        outs = [torch.empty(4, 4).T for _ in range(2)]
        return [
            kernel(
                kernel_idx=0,
                constant_args_idx=0,
                grid=[(1,)],
                tma_descriptor_metadata={},
                kwargs={"x": total(x)[:, ::2], "out": out, "stride": 4},
                tensors_to_clone=["out"],
            )["out"]
            for x, out in zip((a, b), outs, strict=True)
        ]

    kernel = triton_kernel_wrapper_functional
    graph = make_fx(step, tracing_mode="fake")(*(x.clone() for x in random(2, 4, 4)))
    rewrite(graph, *partitions.find(graph.graph))
    assert names(graph.graph.nodes, "all_reduce", "full") == "all_reduce"
    given = [x.kwargs["kwargs"] for x in graph.graph.find_nodes(op="call_function", target=kernel)]
    layouts = [(x["x"].meta["val"].stride(), x["out"].meta["val"].stride()) for x in given]
    assert layouts == [((4, 2), (1, 4))] * 2
    assert nodes.base_of(given[0]["out"]) is not nodes.base_of(given[1]["out"])


@on_ranks(2)
def test_only_a_call_that_may_communicate_holds_collectives_back(rank):
    def step(a, b, c):
        return total(a), secret(a), total(b), own_all_reduce(b), total(c), total(a * c)

    _, after = planned(step, *random(3, 4))
    order = names(after, "own_all_reduce", "all_reduce")
    assert order == "all_reduce own_all_reduce all_reduce"


@on_ranks(2)
def test_overlap_that_the_user_wrote_is_priced(rank):
    def exposed_us(waits_late):
        def step(x):
            sent = c10d.all_reduce(x[0], "sum", dist.group.WORLD.group_name)
            if waits_late:
                return x @ x, c10d.wait_tensor(sent)
            return c10d.wait_tensor(sent), x @ x

        graph = make_fx(step, tracing_mode="fake")(torch.empty(4096, 4096))
        return rewrite(graph, *partitions.find(graph.graph))["before"]["exposed_us"]

    assert exposed_us(waits_late=True) == 0 < exposed_us(waits_late=False)


@on_ranks(2)
def test_sizes_that_are_read_from_data(rank):
    def step(x, counts, a, b):
        first, world = total(a), dist.group.WORLD
        send, receive = counts.tolist(), fc.all_to_all_single(counts, None, None, world).tolist()
        rows = fc.all_to_all_single(x, receive, send, world)
        rows = torch.cat(rows.split(receive)[::-1]).sin()
        back = fc.all_to_all_single(rows, send, receive, world)
        return back, rows[rows[:, 0] > 0].sum(0), first + total(b), len(rows)

    counts = torch.tensor([[16, 0], [9, 7]][rank])
    flags = {"capture_scalar_outputs": True, "capture_dynamic_output_shape_ops": True}
    with torch._dynamo.config.patch(flags):
        _, after = planned(step, random(16, 2), counts, *random(2, 4), inductor={})
    assert names(after, "all_reduce") == "all_reduce"


@on_ranks(2)
def test_a_copy_to_another_device_is_read_in_the_order_of_the_program(rank):
    def step(a, b):
        early = a.to("meta", non_blocking=True)
        late = total(b).to("meta")
        return early.sum(), late

    graph = make_fx(step, tracing_mode="fake")(torch.empty(4), torch.empty(4))
    (partition,) = partitions.find(graph.graph)
    assert [call.purity.name for call in partition.calls.values()] == ["ORDERED"] * 3


@on_ranks(2)
def test_splits_that_each_rank_spells_in_its_own_way(rank):
    def step(x, receive, send):
        rows = fc.all_to_all_single(x, receive, send, dist.group.WORLD)
        return rows.view(-1, 2) * 2, total(x.sum(0)) + total(x.amax(0))

    fast = compiled(step, dynamic=None)
    with warnings_of_commsat() as said:
        for table in [[20, 12], [14, 18]], [[9, 23], [17, 15]], [[30, 2], [5, 27]]:
            splits = [row[rank] for row in table], table[rank]
            assert launches(fast, step, random(32, 4), *splits) == {"alltoall": 1, **PLANNED}
    assert said == []


@pytest.mark.skipif(not hasattr(torch.compiler.config, "compile_on_one_rank"), reason="too old")
@on_ranks(2)
def test_groups_that_are_objects(rank):
    def step(*xs):
        return sum(x.redistribute(mesh, [Replicate()]).to_local() for x in xs)

    mesh = init_device_mesh("cpu", (2,))
    with torch.compiler.config.patch(compile_on_one_rank=True):
        fast = compiled(step, inductor={})
        xs = [DTensor.from_local(x.clone(), mesh, [Partial()]) for x in random(2, 4, 4)]
        assert launches(fast, step, *xs) == PLANNED


@on_ranks(2)
def test_a_rank_that_recompiles_alone_keeps_its_calls_in_their_places(rank):
    def step(x, up, down, a):
        heads = (x @ gather(up)).view(1, 2, -1, 4)
        mixed = F.scaled_dot_product_attention(heads, heads, heads).reshape(-1, 8)
        y = squash(mixed) @ gather(down) * secret(a)
        return y, total(y.sum(0)), own_all_reduce(a), total(x.sum(0))

    fast = compiled(step, dynamic=None)
    for lengths in [(4, 4), (4, 6), (7, 6)]:
        launched = launches(fast, step, random(lengths[rank], 8), *random(2, 4, 8), random(8))
        assert launched == {"allgather": 1, "allreduce": 4}, lengths
