"""Sinks, rings, softmax routing and the like: in C and in Triton against the reference, and compiled."""

import pytest
import torch

from pdserve_kernels.cuda.triton import launch
from pdserve_tools.selftest.cases import decoders
from pdserve_tools.selftest.cases.case import TOLERANCE
from tests.kernels.ahead_of_time import DECODER_KERNELS, SHARED_BYTES, compile_all, record
from tests.kernels.cuda.interpreted import assert_matches_reference
from tests.kernels.cuda.miscompiles import assert_products_fill_their_operands


def test_the_native_kernels(native, dtype):
    errors = {str(case): case.error(native, dtype) for case in decoders.NATIVE_CASES}
    assert not {case: error for case, error in errors.items() if not error <= TOLERANCE[dtype]}


@pytest.mark.parametrize("case", decoders.EDGE_CASES, ids=str)
def test_the_triton_kernels(case):
    assert_matches_reference(case, torch.float32)


def test_every_kernel_compiles_and_fits():
    kernels = compile_all(record(decoders.MODEL_CASES), launch.META_CAPABILITY)
    assert {kernel.name for kernel in kernels} > DECODER_KERNELS
    for kernel in kernels:
        assert kernel.shared_bytes <= SHARED_BYTES[launch.META_CAPABILITY], kernel.name
        assert kernel.spilled_bytes <= 64, kernel.name
        assert_products_fill_their_operands(kernel.name, kernel.ttgir)
