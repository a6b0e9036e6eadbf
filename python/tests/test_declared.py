"""Declared operators in the backend and in emitted Python, and `check_operator`."""

import contextlib
import os
import re
import tempfile
from collections import Counter
from pathlib import Path

import commsat
import pytest
import torch
import torch.distributed as dist
from commsat._backend.history import HISTORY
from ranks import NO_KERNELS, ROOT, close, gather, on_ranks, random, total, warnings_of_commsat
from torch import Tensor

MANUAL = (ROOT / "docs/operators.md").read_text()
BLOCKS = dict(re.findall(r"```\w+ file=(\S+)\n(.*?)```", MANUAL, re.DOTALL))
PAGE = {"__name__": __name__}
exec(BLOCKS["kernel.py"] + BLOCKS["in_place.py"], PAGE)
norm = PAGE["norm"]


@contextlib.contextmanager
def in_folder(**files):
    """A folder that has the manual's rule files and these."""
    before = os.getcwd()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name, text in (BLOCKS | {f"{stem}.rules": x for stem, x in files.items()}).items():
            Path(name).write_text(text)
        try:
            yield
        finally:
            os.chdir(before)


def calls(fast, step, *arguments):
    """Compares two runs with eager's, and counts the second's custom operators and collectives."""
    for _ in range(2):
        ours, theirs = ([x.clone() for x in arguments] for _ in range(2))
        with torch.profiler.profile() as profile, warnings_of_commsat() as said:
            got = fast(*ours)
        assert not said
        wanted = step(*theirs)
        tolerance = 0.03 if arguments[0].dtype == torch.bfloat16 else 1e-4
        torch.testing.assert_close((got, ours), (wanted, theirs), rtol=tolerance, atol=tolerance)
    names = (event.name for event in profile.events())
    return dict(Counter(x for x in names if re.match("(mylib|lab|vllm|_C|c10d)::", x)))


def compiled(step, rules, **options):
    options = {"rules": rules, "inductor": NO_KERNELS, **options}
    return torch.compile(step, backend="commsat", fullgraph=True, dynamic=False, options=options)


def operands(rows=8):
    return random(rows, 64), random(rows, 64, seed=7), random(64, seed=8)


def fused(name, count=1):
    return {f"mylib::{name}": count, "c10d::allreduce_": count}


@on_ranks(2)
def test_the_manual_has_a_fused_kernel_with_two_results_chosen_and_run(rank):
    with in_folder():
        exec(BLOCKS["model.py"] + BLOCKS["check.py"], PAGE)
        assert calls(PAGE["fast"], PAGE["layer"], *operands()) == fused("reduce_norm")
    assert "its definition" in PAGE["confirmed"]
    assert "`mylib.reduce_norm.default` runs the all_reduce" in str(commsat.report())


def layer(x, residual, weight, group=None):
    h = total(x, group) + residual
    return norm(h, weight, 1e-6), h


def two_layers(x, residual, weight):
    y, h = layer(x.sin(), residual, weight)
    z, _ = layer(y * x, h, weight)
    return z, h, x + residual


def same_twice(x, residual, weight):
    y = x.cos()
    return layer(y, y, weight)


def updating(x, residual, weight):
    y, h = layer(x, residual, weight)
    residual.copy_(h)
    return y


def transposed(x, residual, weight):
    return layer(x.T.contiguous().T, residual[:1].expand_as(x), weight)


@pytest.mark.parametrize("step", [layer, two_layers, same_twice, updating, transposed])
@on_ranks(2)
def test_a_kernel_that_writes_its_operands_changes_no_value_that_is_still_needed(rank, step):
    with in_folder():
        fast = compiled(step, "in_place.rules", inductor={})
        assert calls(fast, step, *operands()) == fused("reduce_norm_", 1 + (step is two_layers))


@on_ranks(2)
def test_a_kernel_that_costs_more_is_not_chosen(rank):
    with in_folder(dear=BLOCKS["kernel.rules"].replace("price 3", "price 300")):
        assert calls(compiled(layer, "dear.rules"), layer, *operands()) == {"c10d::allreduce_": 1}


@on_ranks(2)
def test_a_kernel_serves_any_number_of_rows(rank):
    with in_folder():
        options = {"rules": "in_place.rules", "inductor": NO_KERNELS}
        fast = torch.compile(layer, backend="commsat", fullgraph=True, options=options)
        for rows in (8, 12, 20):
            counted = calls(fast, layer, *operands(rows))
            # With no price for a symbolic size, the two kernels cost the same.
            assert counted in (fused("reduce_norm"), fused("reduce_norm_")), rows


@on_ranks(2)
def test_a_kernel_that_does_not_write_as_declared_is_not_run(rank):
    wrong = BLOCKS["in_place.rules"].replace('use "kernel.rules"', "")
    wrong = BLOCKS["kernel.rules"].split("///")[0] + wrong.replace('norm_"', 'norm"')
    with in_folder(wrong=wrong), warnings_of_commsat() as said:
        close(compiled(layer, "wrong.rules", check_rules=False)(*operands()), layer(*operands()))
    assert rank or "which is not what its declaration says" in said[0]


@on_ranks(2)
def test_a_kernel_runs_in_training(rank):
    def step(x, residual, weight):
        h = dist._functional_collectives.all_reduce(x, "sum", dist.group.WORLD) + residual
        return norm(h, weight, 1e-6), h

    def trained(forward):
        def run(x, residual, weight):
            y, h = forward(x, residual, weight.requires_grad_())
            return y, h, *torch.autograd.grad((y * h).sum(), weight)

        return run

    with in_folder():
        fast = trained(compiled(step, "in_place.rules"))
        assert calls(fast, trained(step), *operands()) == fused("reduce_norm_")


@on_ranks(4)
def test_a_kernel_gets_the_group_of_the_collective_that_it_replaces(rank):
    rows = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2]
    columns = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][rank % 2]

    def step(x, residual, weight):
        return layer(layer(x, residual, weight, rows)[0], x, weight, columns)

    with in_folder():
        assert calls(compiled(step, "kernel.rules"), step, *operands()) == fused("reduce_norm", 2)


@pytest.mark.parametrize("rules", ["kernel.rules", "in_place.rules"])
@on_ranks(2)
def test_a_rank_that_recompiles_alone_still_calls_the_kernel(rank, rules):
    def step(x, residual, weight, own):
        return *layer(x, residual, weight), own.sum()

    with in_folder():
        fast, name = compiled(step, rules), "reduce_norm" + "_" * (rules != "kernel.rules")
        assert calls(fast, step, *operands(), random(3)) == fused(name)
        assert calls(fast, step, *operands(), random(3 + rank)) == fused(name)
    assert [len(site.variants) for site in HISTORY.sites.values()] == [1 + rank]


@pytest.mark.parametrize("rules", ["kernel.rules", "in_place.rules"])
@on_ranks(2)
def test_emitted_python_calls_the_kernel_and_a_captured_call_is_read_back(rank, rules):
    name = "reduce_norm" + "_" * (rules != "kernel.rules")

    def direct(x, residual, weight):
        x, residual = x.clone(), residual.clone()
        operator = getattr(torch.ops.mylib, name)
        return operator(x, residual, weight, 1e-6, dist.group.WORLD.group_name) or (x, residual)

    shared = [tempfile.mkdtemp() if rank == 0 else None]
    dist.broadcast_object_list(shared)
    for step in (layer, direct):
        with in_folder():
            commsat.capture(step, operands(), shared[0])
            plan = commsat.optimize(shared[0], rules=rules, verify=True)
            assert calls(commsat.load(plan), layer, *operands()) == fused(name)
        dist.barrier()


@torch.library.custom_op("lab::quantize", mutates_args=())
def quantize(x: Tensor, smooth: Tensor | None = None, top: float = 127) -> tuple[Tensor, Tensor]:
    x = x if smooth is None else x * smooth
    scale = x.abs().amax(-1, keepdim=True) / top
    return (x / scale).round().to(torch.int8), scale


@torch.library.custom_op("lab::project", mutates_args=())
def project(x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    return x @ w if bias is None else x @ w + bias


@torch.library.custom_op("lab::halve", mutates_args=("x", "out"))
def halve(x: Tensor, out: Tensor) -> None:
    out.copy_(x.sum(-1, keepdim=True))
    x.mul_(0.5)


quantize.register_fake(
    lambda x, *rest: (torch.empty_like(x, dtype=torch.int8), x.new_empty(*x.shape[:-1], 1))
)
project.register_fake(lambda x, w, bias=None: x @ w)

LAB = """
operator quantize(x, smooth = none, top: number = 127) {
    torch "lab.quantize"
    type tensor(i8, shape(x)), tensor(dtype(x), replaced(shape(x), -1, 1))
    independent x along range(ndim(x) - 1)
}
operator project(x, w, bias = none) {
    torch "lab.project"
    where not given(bias)
    type matmul(x, w)
    linear x
}
operator halve(x: written, out: written) {
    torch "lab.halve"
    independent x, out along 0
}
"""


def sent():
    """The bytes that the latest graph sends, before and after."""
    report = commsat._report.RECORDS[-1].findings["parts"][0]["report"]
    return report["before"]["wire_bytes"], report["after"]["wire_bytes"]


@on_ranks(2)
def test_properties_carry_collectives_through_custom_operators(rank):
    def quantized(x, smooth):
        return quantize(gather(x), smooth, 7)

    def projected(x, w):
        return project(total(x), w)

    def biased(x, w):
        return project(total(x), w, w[0])

    def halved(x, _):
        whole, sums = gather(x), x.new_zeros(16, 1)
        halve(whole, sums)
        return sums

    smooth, w = (commsat.replicated(random(*shape, seed=3)) for shape in ([64], [64, 2]))
    cases = [(quantized, smooth, 8 * 68), (projected, w, 64), (halved, w, 32), (biased, w, 2048)]
    with in_folder(lab=LAB):
        for step, shared, after in cases:
            fast, x = compiled(step, "lab.rules", objective="bytes"), random(8, 64)
            close(fast(x, shared), step(x, shared))
            assert sent() == (2048, after), step.__name__


def checked(operator, *args, edit=("", ""), **kwargs):
    assert edit[0] in LAB
    with in_folder(lab=LAB.replace(*edit)):
        return commsat.check_operator(operator, args, kwargs, rules="lab.rules")


def test_true_declarations_are_confirmed_with_no_job():
    x, w = torch.randn(6, 4, 8), torch.randn(8, 3)
    assert checked(quantize, x, top=7.5) == [
        "its schema",
        "its results' types",
        "`purity pure`",
        "`independent x along range(ndim(x) - 1)`",
    ]
    assert "`linear x`" in checked("lab::project", x.bfloat16(), w.bfloat16())
    defined = ("independent x, out along 0", "writes x = div(x, 2) writes out = sum(x, dims=[-1])")
    before = x.clone()
    assert "its definition" in checked(torch.ops.lab.halve, x, x[..., :1], edit=defined)
    assert torch.equal(x, before)


@pytest.mark.parametrize(
    ("operator", "edit", "message"),
    [
        ("quantize", ("range(ndim(x) - 1)", "-1"), "along dimension -1 is false: result"),
        ("quantize", ("independent x along range(ndim(x) - 1)", "pointwise"), "`pointwise` along"),
        (
            "quantize",
            ("tensor(i8,", "tensor(u8,"),
            r"result 0 is i8\[4, 8\], but is declared as u8",
        ),
        ("quantize", ("smooth = none, ", ""), r"its parameters are \(x, smooth, top\), not"),
        ("quantize", ("top: number", "top: integer"), "`top` has the type float"),
        ("quantize", ("tensor(i8, shape(x)), ", ""), "it returns 2 tensors, not 1"),
        ("project", ("", ""), "`project` needs `not given\\(bias\\)`"),
        ("project", ("where not given(bias)", ""), "`linear x` in `x` is false"),
        ("project", ("where not given(bias)", "equals matmul(x, w)"), "its definition is false"),
        ("project", ("lab.project", "lab.other"), "the rules do not declare `lab.project.default`"),
        ("halve", ("x: written, out", "x, out"), "it writes `x`, which is not `written`"),
        ("halve", ("x, out along", "x along"), "on half of the operands"),
        ("absent", ("", ""), "PyTorch has no operator `lab.absent`"),
    ],
)
def test_a_false_declaration_is_refuted(operator, edit, message):
    x = torch.randn(4, 8)
    others = {"project": [torch.randn(8, 3), torch.randn(3)], "halve": [torch.zeros(4, 1)]}
    with pytest.raises(commsat.Error, match=message):
        checked(f"lab.{operator}", x, *others.get(operator, ()), edit=edit)


def test_a_missing_or_wrong_fake_is_refuted():
    @torch.library.custom_op("faked::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    def check():
        with in_folder(faked='operator double(x) { torch "faked.double" equals mul(x, 2) }'):
            return commsat.check_operator(double, [torch.randn(4)], rules="faked.rules")

    with pytest.raises(commsat.Error, match="no fake implementation"):
        check()
    double.register_fake(lambda x: x.new_empty(2))
    with pytest.raises(commsat.Error, match=r"makes result 0 torch.float32 \[2\], not"):
        check()
    double.register_fake(torch.empty_like)
    assert "its definition" in check()


def test_an_example_that_shows_nothing_is_refused():
    with pytest.raises(commsat.Error, match="this example cannot test `independent"):
        checked(quantize, torch.randn(1, 8))
    with in_folder(), pytest.raises(commsat.Error, match="check it on every rank of a job"):
        commsat.check_operator("mylib.reduce_norm", [], rules="kernel.rules")


@on_ranks(2)
def test_a_false_collective_is_refuted_on_all_ranks(rank):
    example = (*operands(), 1e-6, dist.group.WORLD.group_name)
    with in_folder(wrong=BLOCKS["kernel.rules"].replace('"sum"', '"max"')):
        assert commsat.check_operator("mylib.reduce_norm_", example, rules="in_place.rules")
        with pytest.raises(commsat.Error, match="on rank 0, its definition is false"):
            commsat.check_operator("mylib.reduce_norm", example, rules="wrong.rules")
        example = (*example[:3], object() if rank else 1e-6, example[4])
        with pytest.raises(commsat.Error, match="the ranks differ in `eps`"):
            commsat.check_operator("mylib.reduce_norm", example, rules="kernel.rules")


def llama_norm(h, weight, eps):
    wide = h.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(h.dtype)


@torch.library.custom_op(
    "_C::fused_add_rms_norm",
    mutates_args=("input", "residual"),
    schema="(Tensor(a!) input, Tensor(b!) residual, Tensor? weight, float epsilon) -> ()",
)
def fused_add_rms_norm(input, residual, weight, epsilon):
    """A stand-in for vLLM's kernel, as is the next."""
    residual += input
    input.copy_(llama_norm(residual, 1 if weight is None else weight, epsilon))


@torch.library.custom_op(
    "vllm::flashinfer_trtllm_fused_allreduce_norm",
    mutates_args=("allreduce_in", "residual", "norm_out", "quant_out", "scale_out"),
)
def allreduce_norm(
    allreduce_in: Tensor,
    residual: Tensor,
    rms_gamma: Tensor,
    rms_eps: float,
    world_size: int,
    launch_with_pdl: bool,
    fp32_acc: bool,
    max_token_num: int,
    pattern_code: int,
    norm_out: Tensor | None = None,
    quant_out: Tensor | None = None,
    scale_out: Tensor | None = None,
    scale_factor: Tensor | None = None,
    weight_bias: float = 0.0,
) -> None:
    assert (world_size, pattern_code, norm_out) == (dist.get_world_size(), 1, None)
    assert len(allreduce_in) <= max_token_num
    dist.all_reduce(allreduce_in)
    residual += allreduce_in
    allreduce_in.copy_(llama_norm(residual, rms_gamma, rms_eps))


def with_vllm_kernel(x, residual, weight):
    x, residual = total(x), residual.clone()
    fused_add_rms_norm(x, residual, weight, 1e-6)
    return x, residual


def as_in_llama(x, residual, weight):
    h = residual + total(x)
    return llama_norm(h, weight, 1e-6), h


def with_torch_norm(x, residual, weight):
    h = total(x) + residual
    return torch.nn.functional.rms_norm(h, weight.shape, weight, 1e-6), h


@pytest.mark.parametrize("step", [with_vllm_kernel, as_in_llama, with_torch_norm])
@on_ranks(2)
def test_the_flashinfer_pack_fuses_each_spelling_of_a_norm(rank, step):
    wanted = {"vllm::flashinfer_trtllm_fused_allreduce_norm": 1, "c10d::allreduce_": 1}
    tensors = [x.bfloat16() for x in operands()]
    assert calls(compiled(step, "flashinfer"), step, *tensors) == wanted


@on_ranks(2)
def test_the_optional_packs_describe_the_stand_ins(rank):
    x, residual, weight = (x.bfloat16() for x in operands())
    examples = [
        (fused_add_rms_norm, (x, residual, weight, 1e-6)),
        (fused_add_rms_norm, (x, residual, None, 1e-6)),
        (allreduce_norm, (x, residual, weight, 1e-6, 2, True, True, 64, 1)),
    ]
    for operator, example in examples:
        assert "its definition" in commsat.check_operator(operator, example, rules="flashinfer")
