"""The native kernels multiply by a quantised matrix's own codes."""

from dataclasses import replace

import pytest
import torch

from pdserve_kernels.cpu import Library, NativeOps
from pdserve_kernels.formats import concatenate, elements, quantise
from pdserve_kernels.interface import Experts, Routing
from pdserve_kernels.reference import ReferenceOps

REFERENCE = ReferenceOps(torch.device("cpu"), torch.float32)
FORMATS = {
    "FP8 by block": ("e4m3", (32, 128), "float32"),
    "FP8 by row": ("e4m3", (1, 0), "bfloat16"),
    "NVFP4": ("e2m1", (1, 16), "e4m3"),
    "MXFP4": ("e2m1", (1, 32), "e8m0"),
    "INT4": ("int4", (1, 24), "float16"),
    "INT8": ("int8", (1, 256), "float16"),
}


def drawn(name, outputs, inputs):
    element, (height, width), scale = FORMATS[name]
    weight = torch.randn(outputs, inputs) * torch.rand(outputs, 1) / inputs**0.5
    matrix = quantise(weight, element, (height, width or inputs), scale=scale)
    if element in elements.ZERO:
        zeros = elements.ZERO[element] + torch.randint(-3, 4, matrix.scales.shape)
        matrix = replace(matrix, zeros=zeros.to(torch.uint8))
    return matrix


@pytest.fixture(params=[None, "portable"])
def ops(request):
    torch.manual_seed(0)
    return NativeOps(Library(request.param), torch.bfloat16)


@pytest.mark.parametrize("name", FORMATS)
def test_products_are_right_and_a_row_has_the_same_bits_in_any_batch(ops, name):
    gate, up, x = drawn(name, 75, 298), drawn(name, 75, 298), torch.randn(55, 298)

    def products(ops, rows):
        plain = ops.linear(x[:rows], ops.pack(gate), residual=x[:rows, :75])
        return torch.cat([plain, ops.gated_linear(x[:rows], ops.pack_gated(gate, up))], dim=1)

    torch.testing.assert_close(whole := products(ops, 55), products(REFERENCE, 55), atol=1e-5, rtol=1e-5)
    assert all(torch.equal(products(ops, rows), whole[:rows]) for rows in (1, 3, 7))
    assert ops.pack(drawn(name, 64, 512)).data.nbytes <= 1.51 * 64 * 512


@pytest.mark.parametrize("name", FORMATS)
def test_experts_are_right(ops, name):
    def stack(outputs, inputs):
        matrices = [drawn(name, outputs, inputs) for _ in range(3)]
        stacked = matrices[0].empty_stack(3, ops.device)
        for index, matrix in enumerate(matrices):
            stacked[index] = matrix
        return stacked

    experts, x = Experts(stack(40, 144), stack(40, 144), stack(144, 40), 10.0), torch.randn(9, 144)
    routing = Routing(torch.rand(9, 3).argsort()[:, :2].int().contiguous(), torch.rand(9, 2))
    found, expected = (each.moe.experts(x, each.moe.pack(experts), routing) for each in (ops, REFERENCE))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("name", FORMATS)
def test_cutting_and_joining_change_no_value(name):
    matrix = drawn(name, 80, 288)
    parts = [matrix.part(rows, range(48, 240)) for rows in (range(40, 80), range(8, 20), range(80))]
    expected = torch.cat([matrix.dequantise()[rows, 48:240] for rows in (slice(40, 80), slice(8, 20), ...)])
    assert torch.equal(concatenate(parts).dequantise(), expected)
