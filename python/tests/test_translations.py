"""`commsat run` against PyTorch, on hard values and on indices that PyTorch refuses."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file


def exported(folder, step, *arguments):
    """A function that gives the outputs of `commsat run` for `step`, or raises its error."""

    class Step(torch.nn.Module):
        def forward(self, *x):
            return step(*x)

    torch.export.save(torch.export.export(Step(), arguments), folder / "step.pt2")

    def run(*tensors):
        inputs = {f"x_{index}": x for index, x in enumerate(tensors)}
        save_file(inputs, folder / "rank0.safetensors")
        command = [sys.executable, "-m", "commsat", "run", folder / "step.pt2", "--world-size=1"]
        command += ["--inputs", folder, "--outputs", folder / "out"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            raise IndexError(done.stderr)
        outputs = load_file(folder / "out" / "rank0.safetensors")
        return [outputs[f"out{index}"] for index in range(len(outputs))]

    return run


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_logarithms_of_powers_are_whole(tmp_path, dtype):
    twos, tens = torch.arange(-120, 120, dtype=dtype), torch.arange(11, dtype=dtype)
    powers = [
        torch.tensor([float(base ** int(n)) for n in ns], dtype=dtype)
        for base, ns in [(2, twos), (10, tens)]
    ]
    arguments = (*powers, twos)
    run = exported(tmp_path, lambda a, b, n: (a.log2(), b.log10(), n.exp2()), *arguments)
    torch.testing.assert_close(run(*arguments), [twos, tens, powers[0]], rtol=0, atol=0)


@pytest.mark.parametrize("name", ["sigmoid_backward", "tanh_backward"])
def test_the_slope_of_a_saturated_curve_does_not_cancel(tmp_path, name):
    y = 1 - torch.logspace(-6, -2, 50)
    arguments, step = (torch.ones(50), y), getattr(torch.ops.aten, name)
    (got,) = exported(tmp_path, step, *arguments)(*arguments)
    torch.testing.assert_close(
        got, step(torch.ones(50).double(), y.double()).float(), rtol=2e-7, atol=0
    )


ROW = torch.tensor([1])
INDEXING = {
    "columns": lambda x, i: x[ROW, i],
    "rows": lambda x, i: x.T[i, ROW],
    "put": lambda x, i: x.index_put((ROW, i), x[0, :1]),
    "gather": lambda x, i: x.gather(1, i[None]),
    "scatter": lambda x, i: x.T.scatter(0, i[None], 9.0),
    "scatter_add": lambda x, i: x.scatter_add(1, i.expand(2, 1)[:1], x),
    "index_select": lambda x, i: x.index_select(1, i),
    "index_add": lambda x, i: x.index_add(1, i, x[:, :1]),
    "embedding": lambda x, i: F.embedding(i, x.T),
    "one_hot": lambda x, i: F.one_hot(i, 4),
    "nll_loss": lambda x, i: F.nll_loss(x[:1], i),
}


@pytest.mark.parametrize("name", INDEXING)
def test_an_index_is_checked_against_its_own_dimension(tmp_path, name):
    step, x = INDEXING[name], torch.arange(12.0).view(3, 4)
    run = exported(tmp_path, step, x, torch.tensor([0]))
    for index in torch.tensor([[-5], [-1], [3], [4]]):
        try:
            wanted = step(x, index)
        except (IndexError, RuntimeError):
            with pytest.raises(IndexError, match="is out of range for a size of 4"):
                run(x, index.clone())
        else:
            torch.testing.assert_close(run(x, index.clone()), [wanted])


def test_the_gradients_of_a_transformer_run(tmp_path):
    aten, (g, x), weight = torch.ops.aten, torch.randn(2, 3, 4, 6), torch.randn(6)

    def step(g, x, weight):
        factor = aten._fused_rms_norm(x, [6], weight, 1e-5)[1]
        return (
            *aten._fused_rms_norm_backward(g, x, [6], factor, weight, [True, True]),
            aten.silu_backward(g, x),
            aten._softmax_backward_data(g, x.softmax(1), 1, x.dtype),
            aten._log_softmax_backward_data(g, x.log_softmax(-1), -1, x.dtype),
            aten.slice_backward(g, [3, 9, 6], -2, 1, 8, 2),
            aten.select_backward(g, [3, 4, 2, 6], 2, -1),
        )

    def gradients(function, *inputs):
        return torch.autograd.functional.vjp(function, inputs, g)[1]

    wanted = [
        *gradients(lambda x, weight: F.rms_norm(x, [6], weight, 1e-5), x, weight),
        *gradients(F.silu, x),
        *gradients(lambda x: x.softmax(1), x),
        *gradients(lambda x: x.log_softmax(-1), x),
        *gradients(lambda x: x[:, 1:8:2], torch.zeros(3, 9, 6)),
        *gradients(lambda x: x[:, :, -1], torch.zeros(3, 4, 2, 6)),
    ]
    torch.testing.assert_close(exported(tmp_path, step, g, x, weight)(g, x, weight), wanted)
