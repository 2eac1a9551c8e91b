"""The kernels' edge cases under NVIDIA's compute-sanitizer, which sees what a right result can hide."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

SHARES = 3
RUN_EDGE_CASES = """
import sys, torch
from pdserve_tools.selftest.cases.catalogue import EDGE_CASES
from pdserve_kernels.select import load_ops
for dtype in (torch.bfloat16, torch.float32):
    ops = load_ops("triton", torch.device("cuda", 0), dtype)
    for case in EDGE_CASES[int(sys.argv[1]) :: int(sys.argv[2])]:
        print(case, dtype, flush=True)
        case.call(ops, dtype).run()
        torch.cuda.synchronize()
"""
READ_PAST_THE_END = """
import torch
from pdserve_kernels.interface import Norm
from pdserve_kernels.select import load_ops
ops = load_ops("triton", torch.device("cuda", 0), torch.float32)
x = torch.ones(4, 128, device="cuda")
ops.rms_norm(x, Norm(torch.ones(100, device="cuda"), 1e-6))
torch.cuda.synchronize()
"""


def sanitized(program, *arguments):
    tool = shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:/usr/local/cuda/bin")
    assert tool, "compute-sanitizer is not on PATH; it comes with the CUDA toolkit"
    # Only Triton's kernels are instrumented. Without torch's caching, each tensor is an allocation.
    options = [
        "--error-exitcode=9",
        "--print-limit=5",
        "--padding=256",
        "--kernel-name",
        "regex=^[a-z_]+_kernel$",
    ]
    return subprocess.run(
        [tool, "--tool=memcheck", *options, sys.executable, "-c", program, *map(str, arguments)],
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


@pytest.mark.parametrize("share", range(SHARES))
def test_no_edge_case_makes_a_stray_or_misaligned_access(share):
    done = sanitized(RUN_EDGE_CASES, share, SHARES)
    assert done.returncode == 0 and "ERROR SUMMARY: 0 errors" in done.stdout, done.stdout[-4000:]


def test_a_read_past_the_end_is_caught():
    done = sanitized(READ_PAST_THE_END)
    assert done.returncode and "Invalid __global__ read" in done.stdout, done.stdout[-4000:]
