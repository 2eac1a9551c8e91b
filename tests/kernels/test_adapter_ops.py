"""Linear layers with LoRA: in C and in Triton against the reference, in any batch, and compiled."""

import pytest
import torch

from pdserve_kernels.cuda.triton import launch
from pdserve_tools.selftest.cases import adapters
from pdserve_tools.selftest.cases.adapters import Layer
from pdserve_tools.selftest.cases.case import TOLERANCE
from tests.kernels.ahead_of_time import ADAPTER_KERNELS, SHARED_BYTES, compile_all, record
from tests.kernels.cuda.interpreted import assert_matches_reference, interpreted_ops
from tests.kernels.cuda.miscompiles import assert_products_fill_their_operands
from tests.kernels.same_adapter_bits import assert_rows_keep_their_bits

LAYERS = [Layer(600, (24, 8), (20, 4), has_addends=True), Layer(48, (16, 16), (4,), "silu")]


def test_the_native_kernels(native, dtype):
    errors = {str(case): case.error(native, dtype) for case in adapters.EDGE_CASES}
    assert not {case: error for case, error in errors.items() if not error <= TOLERANCE[dtype]}
    for layer in LAYERS:
        assert_rows_keep_their_bits(native, dtype, layer, 140, (1, 5, 33))


@pytest.mark.parametrize("case", adapters.EDGE_CASES, ids=str)
def test_the_triton_kernels(case):
    assert_matches_reference(case, torch.float32)


@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_the_triton_kernels_give_a_row_the_same_bits_among_few_and_many(layer):
    assert_rows_keep_their_bits(interpreted_ops(torch.bfloat16), torch.bfloat16, layer, 130, (5,))


def test_every_kernel_compiles_and_fits():
    kernels = compile_all(record(adapters.MODEL_CASES), launch.META_CAPABILITY)
    assert {kernel.name for kernel in kernels} > ADAPTER_KERNELS
    for kernel in kernels:
        assert kernel.shared_bytes <= SHARED_BYTES[launch.META_CAPABILITY], kernel.name
        assert kernel.spilled_bytes <= 64, kernel.name
        assert_products_fill_their_operands(kernel.name, kernel.ttgir)
