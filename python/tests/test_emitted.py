"""Emitted Python against what PyTorch computed, and against commsat's own CPU back end."""

import ast
import json
import re
import subprocess
import sys
import time

import commsat
import pytest
import torch
import torch.distributed as dist
from ranks import ROOT, close, on_ranks, profiled, random
from safetensors.torch import load_file, save_file

FIXTURES = [
    job.parent
    for job in sorted(ROOT.glob("tests/fixtures/cases/*/*/job.json"))
    if (job.parents[1] / "expected").exists()
]


def world_of(job, **_):
    return json.loads((job / "job.json").read_text())["world_size"]


def assert_like(got, wanted, tolerance, what):
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), what
    bound = 0
    if wanted.is_floating_point() and wanted.numel():
        # One unit in the last place, since PyTorch does not round a scalar tensor as a graph does.
        tolerance = max(tolerance, torch.finfo(wanted.dtype).eps)
        got, wanted = got.double(), wanted.double()
        bound = tolerance * wanted.nan_to_num(0, 0, 0).abs().max().item()
    torch.testing.assert_close(
        got, wanted, rtol=0, atol=bound, equal_nan=True, msg=lambda m: f"{what}: {m}"
    )


@pytest.mark.parametrize("job", FIXTURES, ids=lambda job: f"{job.parent.name}/{job.name}")
@on_ranks(world_of)
def test_a_plan_gives_what_pytorch_gave(rank, job):
    inputs = load_file(job.parent / "inputs" / f"rank{rank}.safetensors")
    outputs = commsat.load(commsat.optimize(job, objective="bytes"))(**inputs)
    got = inputs | {f"out{index}": output for index, output in enumerate(outputs)}
    tolerance = json.loads((job.parent / "case.json").read_text())["tolerance"]
    for name, wanted in load_file(job.parent / "expected" / f"rank{rank}.safetensors").items():
        assert_like(torch.as_tensor(got[name]), wanted, tolerance, name)


def graph(folder, world, body):
    path = (
        folder
        / f"{torch.distributed.get_rank() if torch.distributed.is_initialized() else ''}.graph"
    )
    path.write_text(f"commsat graph 1\nworld {world}\n{body}")
    return path


COLLECTIVES = """
group mixed = [[2, 0, 3, 1]]
group pair = [[3, 1]]
input x: f32[4, 8]
input odd: f32[4]
ragged = slice(x, dim=1, start=0, end={3, 0, 1, 2})
whole = cast(mul(x, 20), dtype=i16)
launched = all_to_all(x, split_dim=1, concat_dim=0, group=mixed)
eight = cast(x, dtype=f8e4m3fn)
output wait(launched), all_gather(x, dim=1, group=mixed), all_gather(x, dim=0, group=pair)
output all_gather(ragged, dim=1, group=mixed, sizes={3, 0, 1, 2})
output reduce_scatter(x, op="avg", dim=1, group=mixed), broadcast(x, root=1, group=mixed)
output all_to_all_v(x, send=[0, 1, 3, 0], group=mixed,
    receive=[{1, 0, 0, 3}, {1, 0, 0, 3}, {1, 0, 0, 3}, {1, 0, 0, 3}])
output all_reduce(odd, op="max", group=world), all_reduce(odd, op="min", group=pair)
output all_reduce(cast(odd, dtype=bf16), op="min", group=world)
output all_reduce(x, op="prod", group=pair)
output all_reduce(whole, op="sum", group=world), all_gather(whole, dim=0, group=world)
output all_reduce(gt(x, 1), op="max", group=world), all_gather(gt(x, 0), dim=0, group=world)
output all_gather(eight, dim=1, group=world), all_reduce(eight, op="sum", group=pair), neg(eight)
output amax(ragged, dims=[1]), sum(whole, dims=[0]), prod(x, dims=[0, 1]), sum(x, dims=[])
output shard(x, dim=1, group=mixed, sizes={1, 2, 5, 0}), by_rank(x, neg(x), pick={0, 1, 1, 0})
output div(2, x), fmod(3, x), maximum(0.5, x), where(gt(x, 0), gt(x, 1), 1)
output argmax(gt(x, 0), dim=1)
strided = slice(x, dim=1, start=0, end=8, step=2)
output addmm(odd, reshape(x, shape=[2, 4, 4]), strided, alpha=2, beta=-1)
output index_add(x, sub(iota(size=4), 2), x, dim=0), index_select(x, neg(iota(size=3)), dim=1)
"""


@on_ranks(2)
def test_an_input_that_is_still_arriving_is_awaited(rank, tmp_path):
    path = tmp_path / f"rank{rank}.graph"
    path.write_text("commsat graph 1\nworld 2\ninput x: f32[4]\noutput neg(x)")
    step, group = commsat.load(path), dist.group.WORLD.group_name
    time.sleep(rank * 0.3)
    (y,) = step(torch.ops._c10d_functional.all_reduce(torch.ones(4), "sum", group))
    assert y.tolist() == [-2] * 4


@on_ranks(4)
def test_hard_cases_match_the_cpu_back_end(rank, tmp_path):
    odd = torch.tensor([float("nan") if rank == 1 else rank, -rank, float("-inf"), -0.5 * rank])
    inputs, path = {"x": random(4, 8), "odd": odd}, graph(tmp_path, 4, COLLECTIVES)
    save_file(inputs, tmp_path / f"rank{rank}.safetensors")
    torch.distributed.barrier()
    if rank == 0:
        run = ["run", path, "--inputs", tmp_path, "--outputs", tmp_path / "out"]
        subprocess.run([sys.executable, "-m", "commsat", *run], check=True)
    torch.distributed.barrier()
    wanted = load_file(tmp_path / "out" / f"rank{rank}.safetensors")
    outputs = commsat.load(path)(**inputs)
    assert len(outputs) == len(wanted)
    for index, output in enumerate(outputs):
        assert_like(output, wanted[f"out{index}"], 1e-6, f"output {index}")


@on_ranks(2)
def test_splits_may_depend_on_data(rank):
    step = commsat.load(ROOT / "tests/fixtures/cases/host_integers/fx")
    tokens = torch.arange(15.0).view(5, 3) + 100 * rank
    (got,) = step(tokens, torch.tensor([[5, 0], [2, 3]][rank]))
    first, second = torch.arange(15.0), torch.arange(15.0) + 100
    close(got, [torch.cat([first, second[:6]]), second[6:]][rank])


@on_ranks(2)
def test_opaque_operators_are_called_as_they_came(rank):
    @torch.library.custom_op("fixtures::accumulate", mutates_args=["total"])
    def accumulate(total: torch.Tensor, x: torch.Tensor) -> None:
        total.add_(x)

    both, total = [random(4, 2, seed=seed).abs() for seed in (0, 1)], torch.ones(4, 2)
    step = commsat.load(commsat.optimize(ROOT / "tests/fixtures/cases/opaque_operators/export"))
    torch.manual_seed(0)
    factor, product, shifted = step(both[rank], total)
    torch.manual_seed(0)
    close(total, 1 + torch.rand(4, 2))
    close(factor.T @ factor, sum(x.T @ x for x in both))
    close((product, shifted), (both[rank].sin().cumprod(0), total + rank))


@on_ranks(2)
def test_updates_do_not_disturb_each_other_or_the_outputs(rank, tmp_path):
    body = "input a: f32[2, 2]\ninput b: f32[2, 2]\nt = transpose(a, perm=[1, 0])\n"
    step = commsat.load(graph(tmp_path, 2, body + "update a = b\nupdate b = t\noutput t"))
    a, b = random(2, 2, seed=0), random(2, 2, seed=1)
    new_a, new_b = a.clone(), b.clone()
    (output,) = step(new_a, b=new_b)
    close((new_a, new_b, output), (b, a.T, a.T))


@on_ranks(2)
def test_a_bucket_is_one_launch(rank, tmp_path):
    body = "input a: f32[2]\ninput b: f32[3]\n"
    body += 'output all_reduce(a, op="sum", group=world), all_reduce(b, op="sum", group=world)'
    step = commsat.load(commsat.optimize(graph(tmp_path, 2, body)))
    got, launched = profiled(step, torch.ones(2), torch.ones(3) * rank)
    close(got, (torch.full([2], 2.0), torch.ones(3)))
    assert launched == {"allreduce": 1}


@on_ranks(2)
def test_wrong_calls_are_refused(rank, tmp_path):
    step = commsat.load(graph(tmp_path, 2, "input x: f32[2, <s0>]\noutput mul(x, <div(s0, 2)>)"))
    close(step(torch.ones(2, 7)), (torch.full([2, 7], 3.0),))
    with pytest.raises(ValueError, match=r"`x` must be torch.float32 \[2, None\], not .* \[3, 7\]"):
        step(torch.ones(3, 7))
    with pytest.raises(TypeError, match=r"takes \['x'\], but got 0 by position and \['y'\]"):
        step(y=torch.ones(2, 7))
    with pytest.raises(ValueError, match="the plan is for 3 ranks, but the job has 2"):
        commsat.load(graph(tmp_path, 3, "output 1"))


@on_ranks(1)
def test_names_cannot_become_code(rank, tmp_path):
    attack = json.dumps('"\nimport injected\r\\\'\u2028"""')
    body = f"""
        input lambda: f32[2]
        input torch: i64[]
        input _pad: f32[2]
        input é: f32[2]
        step = item(torch, symbol={attack}) @ {attack}
        rank = pad(add(lambda, mul(_pad, é)), dim=0, after=1) @ {attack}
        same = call(target="_operator.eq", args=[{attack}, {attack}], result=unknown, purity="pure")
        output mul(rank, step), same
    """
    plan = commsat.optimize(graph(tmp_path, 1, body))
    plan.save(tmp_path / "plan.py")
    imports = [
        n
        for n in ast.walk(ast.parse((tmp_path / "plan.py").read_text()))
        if isinstance(n, ast.Import)
    ]
    assert not any("injected" in ast.dump(node) for node in imports)
    inputs = dict.fromkeys(["lambda", "_pad", "é"], torch.ones(2)) | {"torch": torch.tensor(3)}
    close(commsat.load(plan)(**inputs), (torch.tensor([6.0, 6.0, 0.0]), True))


@pytest.mark.parametrize(
    ("target", "argument", "why"),
    [
        ("aten.neg.default(); exit", "1", "is no operator"),
        ("torch.load", '"x"', "is no operator"),
        ("_operator.attrgetter", '"x"', "is no operator"),
        ("load_library.__call__", '"x"', "is no operator"),
        ("aten.neg.__globals__", "1", "is no operator"),
        ("aten.neg.default", 'global("torch.load")', "is no operator"),
        ("aten.neg.default", "eval(1)", "no form for the argument"),
        ("aten.neg.default", "<exit>", "gives the size `exit` its value"),
        ("aten.as_strided.default", "1", "depends on strides"),
    ],
)
def test_only_operators_can_be_called(tmp_path, target, argument, why):
    body = f'y = call(target="{target}", args=[{argument}], result=f32[], purity="pure")\noutput y'
    with pytest.raises(commsat.Error, match=re.escape(why)):
        commsat.optimize(graph(tmp_path, 1, body)).save(tmp_path / "plan.py")
    assert not (tmp_path / "plan.py").exists()
