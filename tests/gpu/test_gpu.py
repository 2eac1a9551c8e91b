"""The checks of `pdserve selftest` on a real GPU, and the edge cases that it leaves out for time."""

import pytest
import torch

from pdserve_api.rules.unsupported import ARCHITECTURES
from pdserve_kernels.select import load_ops
from pdserve_tools.selftest.cases.case import TOLERANCE
from pdserve_tools.selftest.cases.catalogue import EDGE_CASES, MODEL_CASES
from pdserve_tools.selftest.checks import check_op
from pdserve_tools.selftest.model import check_model
from pdserve_tools.selftest.transfer import check_transfer

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

CUDA = torch.device("cuda", 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("case", EDGE_CASES, ids=str)
def test_edge_cases(case, dtype):
    assert case.error(load_ops("triton", CUDA, dtype), dtype) <= TOLERANCE[dtype]


@pytest.mark.parametrize("case", MODEL_CASES, ids=str)
def test_model_cases(case):
    passed, detail = check_op(load_ops("triton", CUDA, torch.bfloat16), [case])
    assert passed, detail


def test_a_replay_computes_anew_what_an_eager_run_does():
    """Each graph is dropped before the next is captured, in the same pool."""
    ops = load_ops("triton", CUDA, torch.bfloat16)
    for case in MODEL_CASES:
        run = case.call(ops, torch.bfloat16).run
        captured = ops.capture(run)
        captured()  # the first call runs eagerly
        result = captured()
        (result if isinstance(result, torch.Tensor) else result[0]).zero_()
        torch.testing.assert_close(captured(), run(), equal_nan=True, msg=str(case))


def test_each_call_of_a_captured_function_takes_effect_once():
    count = torch.zeros(1, device=CUDA)
    captured = load_ops("triton", CUDA, torch.bfloat16).capture(lambda: count.add_(1).clone())
    assert [captured().item() for _ in range(3)] == [1, 2, 3]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_tiny_model_eagerly_and_by_replay(architecture):
    passed, detail = check_model(CUDA, architecture)
    assert passed, detail


def test_a_transfer_between_device_buffers():
    passed, detail = check_transfer(CUDA, "mooncake", "tcp")
    assert passed, detail
