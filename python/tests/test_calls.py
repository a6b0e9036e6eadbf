"""What no rule touched stays PyTorch's own call, in the backend and in emitted Python."""

import json
import re

import commsat
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from commsat._backend.described import Described
from ranks import ROOT, gather, on_ranks, profiled, random, total


def rewritten(step, *arguments):
    """What the compiled `step` returns, and its graph's nodes before and after the plan."""
    graphs, apply = [], Described.apply

    def watched(self, *plans):
        graphs.append(list(self.module.graph.nodes))
        apply(self, *plans)
        graphs.append(list(self.module.graph.nodes))

    Described.apply = watched
    try:
        options = {"objective": "bytes"}
        got = torch.compile(step, backend="commsat", fullgraph=True, options=options)(*arguments)
    finally:
        Described.apply = apply
    return got, *graphs


@on_ranks(2)
def test_the_backend_keeps_calls_with_their_metadata(rank):
    def step(x, w, a, b):
        with torch.fx.traceback.annotate({"part": "router"}):
            weights, experts = (x @ w).softmax(-1).topk(2)
        scales = torch.exp2(torch.log2(448 / x.abs().amax(1)).floor())
        spread = F.layer_norm(x, [8]).sum(1).unsqueeze(1)
        return weights, experts, scales, spread, total(a) + total(b)

    def described(nodes):
        calls = [n for n in nodes if getattr(n.target, "namespace", "") == "aten"]
        keys = ("original_aten", "stack_trace", "custom", "from_node")
        work = [n for n in calls if not n.target.is_view and n.target.__name__ != "add.Tensor"]
        return sorted((str(n.target), *(str(n.meta.get(key)) for key in keys)) for n in work)

    x = random(16, 8)
    x[0] = 448 / 2**13
    arguments = (x, random(8, 4), random(8), random(8))
    got, before, after = rewritten(step, *arguments)
    torch.testing.assert_close(got, step(*arguments))
    assert got[2][0] == 2**13
    assert sum("all_reduce" in str(node.target) for node in after) == 1
    assert described(after) == described(before)
    assert any("router" in entry[3] for entry in described(after) if "topk" in entry[0])


@on_ranks(2)
def test_kept_calls_serve_every_size(rank):
    def step(x, a, b):
        tail = x[-(len(x) // 3) :]
        return tail.log10().ceil(), tail.topk(2, dim=0).values, total(a) - total(b)

    fast = torch.compile(step, backend="commsat", dynamic=True, options={"objective": "bytes"})
    for rows in (9, 13):
        arguments = (10.0 ** torch.arange(float(rows)), random(8), random(8))
        fast(*arguments)
        got, launched = profiled(fast, *arguments)
        torch.testing.assert_close(got, step(*arguments))
        assert launched == {"allreduce": 1}


def planned(step, arguments, folder, edit=str):
    """The plan of `step` after a trip through its file, and the ATen operators that it calls."""
    commsat.capture(step, arguments, folder / "job")
    path = folder / f"{dist.get_rank()}.graph"
    path.write_text(edit(commsat.optimize(folder / "job", objective="bytes").graph))
    source = commsat._native.Program.read([path], "{}").python(None)
    return commsat.load(path), re.findall(r"= torch\.ops\.aten\.(\w+)", source)


def same_bits(got, wanted):
    torch.testing.assert_close(list(got), list(wanted), rtol=0, atol=0, equal_nan=True)


@on_ranks(2)
def test_emitted_python_gives_the_bits_of_what_no_rule_touched(rank, tmp_path):
    def step(x, table, tokens, a, b):
        heads = x.view(1, 2, 4, 8)
        hidden = F.embedding(tokens.view(2, 2), table).view(4, 8)
        return (
            *torch.native_layer_norm(x, [8], table[0], table[1], 1e-5),
            x.round().topk(3).indices,
            F.scaled_dot_product_attention(heads, heads, heads, is_causal=True),
            F.gelu(hidden).softmax(-1).var(1).unsqueeze(1),
            x.clone().add_(table, alpha=0.3 + 0.4 * rank),
            torch.log10(x.abs()),
            total(a) + total(b),
        )

    arguments = (random(8, 8), random(8, 8) * 3, torch.tensor([7, 0, 2, 2]), *random(2, 8))
    run, calls = planned(step, arguments, tmp_path)
    same_bits(run(*arguments)[:-1], step(*arguments)[:-1])
    wanted = "add embedding gelu native_layer_norm softmax topk var"
    assert sorted(calls) == wanted.split()


@on_ranks(2)
def test_a_call_that_moves_whole_to_uneven_shards_stays_one_call(rank, tmp_path):
    def step(x):
        whole = gather(F.pad(x, [0, 0, 0, 4 - len(x)]))[:7]
        return whole.softmax(1).split(4)[rank]

    x = random(4 - rank, 64)
    run, calls = planned(step, (x,), tmp_path)
    same_bits(run(x), [x.softmax(1)])
    assert calls == ["softmax"]


@on_ranks(2)
def test_a_changed_translation_is_not_taken_for_its_call(rank, tmp_path):
    x = random(4, 8)
    run, calls = planned(lambda x: x.mean(1), (x,), tmp_path, lambda g: g.replace(", 8) ", ", 2) "))
    same_bits(run(x), [x.sum(1) / 2])
    assert calls == []


@on_ranks(2)
def test_sorts_with_one_translation_keep_their_own_promises(rank, tmp_path):
    def step(x, a, b):
        loose = (x + a.sum() * 0).topk(40, sorted=False).indices
        stable = (x + a.sum() * 0).sort(descending=True, stable=True).indices[:, :40]
        return loose, stable, total(a) + total(b)

    arguments = (random(4, 300).round(), *random(2, 8))
    run, _ = planned(step, arguments, tmp_path)
    same_bits(run(*arguments)[1:2], step(*arguments)[1:2])


@on_ranks(1)
def test_ties_are_broken_in_one_way_for_all_users_of_a_sort(rank, tmp_path):
    path = tmp_path / "plan.graph"
    path.write_text("""commsat graph 2
        world 1
        input x: f32[300]
        order = argsort(x, dim=0, descending=true)
        top = slice(order, dim=0, start=0, end=40) from "aten.topk.default" [f32[300], 40]
        output top, slice(order, dim=0, start=20, end=40)""")
    top, later = commsat.load(path)(torch.zeros(300))
    same_bits([top[20:]], [later])


@on_ranks(2)
def test_a_foreach_call_stays_one_call(rank, tmp_path):
    def step(weights, grads):
        norms = torch._foreach_norm(grads)
        torch._foreach_mul_(weights, 0.9)
        torch._foreach_addcdiv_(weights, grads, weights, [0.1, 0.2, 0.3])
        return total(torch.stack(norms))

    def arguments():
        return [[random(n, 2, seed=seed) for n in (2, 3, 4)] for seed in (rank, 2)]

    (ours, grads), theirs = arguments(), arguments()
    run, calls = planned(step, (ours, grads), tmp_path)
    same_bits([*run(*ours, *grads), *ours], [step(*theirs), *theirs[0]])
    assert sorted(calls) == ["_foreach_addcdiv", "_foreach_mul", "_foreach_norm", "stack"]


def load_dump(folder, inputs, *lines):
    (folder / "dump.txt").write_text("\n    ".join([f"def forward(self, {inputs}):", *lines, ""]))
    (folder / "job.json").write_text(json.dumps({"world_size": 1, "graphs": {"0": "dump.txt"}}))
    return commsat.load(folder)


@pytest.mark.parametrize(
    "call",
    [
        "slice.Tensor(x, 0, n)",
        "slice.Tensor(x, 0, 1, n)",
        "slice.Tensor(x, 0, half)",
        "slice.Tensor(x, 0, n, less)",
        "select.int(x, 0, n)",
        "select.int(x, 0, half)",
        "narrow.default(x, 0, n, 1)",
        "constant_pad_nd.default(x, [n, 1])",
    ],
)
@on_ranks(1)
def test_a_symbolic_bound_may_have_either_sign(rank, tmp_path, call):
    lines = ["a = s0 // 4", "b = a * 2", "half = b - s0", "less = s0 - 6", "n = s1 + 0"]
    inputs = 's1: "Sym(s1)", s0: "Sym(s0)", x: "f32[s0]"'
    run = load_dump(tmp_path, inputs, *lines, f"y = torch.ops.aten.{call}", "return (y,)")
    for size, n in [(4, -3), (5, 0), (8, 3), (9, -1)]:
        known = {"x": torch.arange(float(size)), "n": n, "less": size - 6}
        wanted = eval(
            f"torch.ops.aten.{call}", {"torch": torch, "half": size // 4 * 2 - size}, known
        )
        same_bits(run(s1=n, x=known["x"]), [wanted])


def test_attention_from_a_cpu_runs_on_other_devices():
    class Elsewhere(torch.Tensor):
        is_cpu = False

    helpers = {}
    exec((ROOT / "src/emit/torch/attention.py").read_text(), helpers)
    attention, q, kv = (
        helpers["_attention_for_cpu"],
        random(1, 4, 3, 8, seed=0),
        torch.randn(2, 1, 2, 5, 8),
    )
    mask = torch.zeros(3, 5).index_fill(0, torch.tensor(1), -torch.inf)
    for options in ({"is_causal": True}, {"attn_mask": mask, "scale": 0.5}):
        got = attention(q.as_subclass(Elsewhere), *kv, **options)
        torch.testing.assert_close(
            [x.as_subclass(torch.Tensor) for x in got], list(attention(q, *kv, **options))
        )
