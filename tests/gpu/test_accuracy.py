"""The Triton kernels in bfloat16 err no more than 1.5 times what an oracle does in bfloat16.

The same models show that a token's logits do not depend on its step.
"""

import shutil

import pytest
import torch

from pdserve_kernels.select import load_ops
from tests.gpu.accuracy_cases import REAL_CASES, TINY_CASES, WORKLOAD
from tests.gpu.comparison import failed_phases, free_memory, run_oracle
from tests.gpu.logits import Workload, served_logits

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

CUDA = torch.device("cuda", 0)
# With so many rows, kernels on a graph's branches share multiprocessors, which shows races within them.
CROWD = Workload((1,) * 125, chunk=251, steps=9)
CASES = TINY_CASES + [
    pytest.param(case, marks=pytest.mark.xdist_group(group))
    for group, cases in REAL_CASES.items()
    for case in cases
]


@pytest.fixture
def folder(case, tmp_path):
    yield case.write(tmp_path / "model")
    shutil.rmtree(tmp_path / "model")
    free_memory()


@pytest.mark.parametrize("case", CASES, ids=str)
def test_our_error_is_near_the_oracles_own(case, folder, record_property):
    baseline = run_oracle(case.oracle, folder, WORKLOAD, CUDA, rounding=case.rounding)
    ours = served_logits(folder, load_ops("triton", CUDA, torch.bfloat16), WORKLOAD, rounding=case.rounding)
    errors = baseline.errors(ours, WORKLOAD)
    summary = "; ".join(f"{phase}: {each}" for phase, each in errors.items())
    print(f"accuracy of {case} against {case.oracle}: {summary}")
    record_property("accuracy", f"{case} against {case.oracle}: {summary}")
    assert not failed_phases(errors), summary
    assert_same_as_prompts(folder, WORKLOAD, ours, case.rounding)
    if case not in TINY_CASES:
        crowd = served_logits(folder, load_ops("triton", CUDA, torch.bfloat16), CROWD, rounding=case.rounding)
        assert_same_as_prompts(folder, CROWD, crowd, case.rounding)


def assert_same_as_prompts(folder, workload, logits, rounding):
    # All chunks have one shape, as a graph that is first recorded in mid-prompt would write its rings twice.
    as_prompts = Workload(tuple(length + workload.steps for length in workload.prompts), chunk=251, steps=0)
    again = served_logits(folder, load_ops("triton", CUDA, torch.bfloat16), as_prompts, rounding=rounding)
    differing = (again != logits).any(dim=1).nonzero().flatten().tolist()
    assert not differing, f"{len(differing)} positions have other bits in other steps, first {differing[:9]}"
