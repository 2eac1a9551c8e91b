"""Int8 weights, against ggml's Q8_0 as the gguf package computes it."""

import gguf
import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from pdserve_kernels.select import KernelError
from tests.kernels.cases import ints

# Every tile height, ragged panels and groups, several blocks of rows, and several chunks of packing.
SHAPES = [(rows, 131, 37) for rows in range(8)] + [(2, 1, 1), (3, 192, 64), (55, 9, 1400), (1, 4200, 32)]


@pytest.fixture
def ops(make_ops, isa):
    return make_ops(isa, torch.int8)


def q8_0(weight):
    padded = functional.pad(weight.float(), (0, -weight.shape[1] % 32)).numpy()
    kind = gguf.GGMLQuantizationType.Q8_0
    return torch.from_numpy(gguf.dequantize(gguf.quantize(padded, kind), kind))[:, : weight.shape[1]]


def rows_of(count, width):
    """With NaN on both sides of each."""
    return functional.pad(torch.randn(count, width), (1, 2), value=torch.nan)[:, 1:-2]


@pytest.mark.parametrize("source", [torch.float32, torch.bfloat16])
def test_the_weights_are_those_of_q8_0(ops, source):
    weight = (torch.randn(70, 100) * torch.logspace(-9, 5, 70)[:, None]).to(source)
    weight[3] = 0
    weight[4, :32] = torch.cat([torch.arange(-15, 16) + 0.5, torch.tensor([127])])  # ties
    assert torch.equal(ops.embed(ints(range(70)), ops.pack(weight)), q8_0(weight))


def test_linear_and_gated_linear(ops):
    for rows, outputs, inputs in SHAPES:
        x, residual, bias = rows_of(rows, inputs), rows_of(rows, outputs), torch.randn(outputs)
        gate, up = torch.randn(2, outputs, inputs) / inputs**0.5
        product = x @ q8_0(up).T
        result = ops.linear(x, ops.pack(up), bias=bias, residual=residual)
        assert_close(result, product + bias + residual, atol=2e-4, rtol=0)
        expected = functional.silu(x @ q8_0(gate).T) * product
        assert_close(ops.gated_linear(x, ops.pack_gated(gate, up)), expected, atol=5e-4, rtol=0)


def test_the_largest_products_do_not_overflow(ops):
    weight = torch.tensor([[127.0], [-127.0]]).expand(2, 96)
    assert_close(ops.linear(-torch.ones(1, 96), ops.pack(weight)), -weight.sum(1)[None])


def test_an_outlier_costs_only_its_own_group_any_precision(ops):
    x, weight = torch.randn(1, 96), torch.randn(40, 96)
    x[0, 0], weight[:, :32] = 1e6, 0
    assert_close(ops.linear(x, ops.pack(weight)), x @ q8_0(weight).T, atol=2e-3, rtol=0)


def test_a_row_has_the_same_bits_in_every_batch(ops):
    x, weight = torch.randn(61, 1400), ops.pack(torch.randn(70, 1400))
    together = ops.linear(x, weight)
    for threads, size in [(1, 1), (2, 2), (1, 3), (2, 5), (1, 13)]:
        ops.set_threads(threads)
        assert torch.equal(torch.cat([ops.linear(part, weight) for part in x.split(size)]), together)


def test_a_row_that_is_not_finite_gives_nan_and_one_of_zeros_gives_zeros(ops):
    x = torch.zeros(4, 70)
    x[0, 5], x[1, 69], x[2] = torch.nan, torch.inf, 1e-44
    result = ops.linear(x, ops.pack(torch.randn(20, 70)))
    assert result[:2].isnan().all()
    assert not result[2:].any()


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e7])
def test_a_weight_that_no_scale_can_hold_is_refused(ops, value):
    with pytest.raises(KernelError, match="finite weights"):
        ops.pack(torch.tensor([[1.0, value]]))
