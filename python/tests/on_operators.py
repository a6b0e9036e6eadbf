"""Tests attention, complex numbers and permutes on a GPU, under torchrun with two ranks."""

import itertools
import os
import shutil
import sys
import tempfile

import commsat
import torch
import torch.distributed as dist
from operator_programs import (
    SHAPES,
    assert_near,
    check_attention,
    check_bits_and_permutes,
    dumped,
    llama,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.attention import SDPBackend, sdpa_kernel


def each_kernel_of_pytorch():
    kernels = [(torch.bfloat16, name) for name in ("flash", "efficient", "cudnn")]
    kernels += [(torch.float32, "any"), (torch.float64, "any")]
    for (dtype, kernel), (lengths, offset) in itertools.product(kernels, SHAPES):
        check_attention(dtype, "cuda", lengths, offset, kernel=kernel)
    for dtype in torch.float16, torch.float32:
        check_attention(dtype, "cuda", (5, 12), 3, biased=True)


def attention_in_blocks():
    check_attention(torch.float32, "cuda", (12, 5), -2, biased=True, runtime="cuda")
    check_attention(torch.bfloat16, "cuda", (2048, 2100), 52, runtime="cuda", width=64)


def bits_and_permutes():
    for runtime in "torch", "cuda":
        check_bits_and_permutes("cuda", runtime=runtime)


def llama_forward_and_backward():
    mesh = init_device_mesh("cuda", (2,))
    for backend in SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION:
        step, arguments = llama(mesh, torch.bfloat16)
        dist.broadcast_object_list(folder := [tempfile.mkdtemp()])
        with sdpa_kernel(backend):
            wanted, job = step(*arguments), dumped(step, arguments, folder[0])
        plan = commsat.optimize(job, world_size=2, verify=True)
        for runtime in "torch", "cuda":
            assert_near(commsat.load(plan, runtime=runtime)(*arguments), wanted, 0.03, runtime)
        dist.barrier()
        shutil.rmtree(folder[0], ignore_errors=True)


CHECKS = each_kernel_of_pytorch, attention_in_blocks, bits_and_permutes, llama_forward_and_backward


def main():
    rank = int(os.environ["RANK"])
    os.environ.update({"NCCL_HOSTID": f"rank{rank}", "NCCL_IB_DISABLE": "1"})
    torch.cuda.set_device(0)
    dist.init_process_group("nccl")
    for check in [globals()[name] for name in sys.argv[1:]] or CHECKS:
        check()
        if rank == 0:
            print(f"{check.__name__} passes", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
