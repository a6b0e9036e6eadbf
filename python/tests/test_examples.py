"""The examples under torchrun, on gloo and, where there is a GPU, on NCCL."""

import os
import re
import subprocess
import sys

import pytest
from ranks import PATIENCE_SECONDS, ROOT


def torchrun(ranks, script, *arguments, status=0):
    launcher = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [
        sys.executable,
        "-m",
        *launcher,
        f"--nproc-per-node={ranks}",
        ROOT / script,
        *arguments,
    ]
    environment = {**os.environ, "NCCL_SOCKET_IFNAME": "lo"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as launched:
        try:
            output, _ = launched.communicate(timeout=PATIENCE_SECONDS)
        finally:
            # Unlike a kill, this lets torchrun end its ranks.
            launched.terminate()
    assert launched.returncode == status
    return output


def test_the_muon_example_learns_and_gathers_nothing():
    output = torchrun(2, "examples/torchrun/muon.py", "--steps=21")
    first, last, collectives = output.splitlines()
    assert float(last.split()[-1]) < float(first.split()[-1]) - 0.5
    assert "gloo:all_reduce" in collectives and "gather" not in collectives


def test_the_tensor_parallel_example_reduces_less_often():
    output = torchrun(2, "examples/torchrun/tensor_parallel.py")
    before, after = map(int, re.findall(r"{'gloo:all_reduce': (\d+)}", output))
    assert after <= before / 2


def test_the_backend_is_right_on_four_nccl_ranks(gpu):
    assert torchrun(4, "python/tests/on_nccl.py").count("agrees") == 6


def test_the_kernels_work_as_cuda_operators(gpu):
    assert torchrun(2, "python/tests/on_kernels.py").count("passes") == 6


def test_attention_and_permutes_work_on_a_gpu(gpu):
    assert torchrun(2, "python/tests/on_operators.py").count("passes") == 4


def test_a_cuda_operator_names_the_rank_that_it_waits_for(gpu):
    output = torchrun(2, "python/tests/on_kernels.py", "an_absent_rank_is_named", status=1)
    assert "commsat: rank 1 did not arrive" in output


def test_the_cuda_runtime_works_on_pytorchs_tensors(gpu):
    assert torchrun(2, "python/tests/on_cuda.py").count("passes") == 7


@pytest.mark.parametrize(
    "variable, value, check",
    [
        ("NCCL_COMM_BLOCKING", "0", "results_agree"),
        ("NVIDIA_TF32_OVERRIDE", "1", "products_stay_f32"),
    ],
)
def test_the_cuda_runtime_bears_the_users_variables(gpu, monkeypatch, variable, value, check):
    monkeypatch.setenv(variable, value)
    output = torchrun(2, "python/tests/on_cuda.py", check, "no_variable_changes")
    assert output.count("passes") == 2
