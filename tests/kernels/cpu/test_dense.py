"""The ops that need no cache, against torch's own."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from tests.kernels.cases import ints, random_norm, strided

# Every tile height, ragged panels, odd widths, and more than one block of rows.
SHAPES = [(rows, 131, 37) for rows in (0, 1, 2, 3, 4, 5, 6, 7, 13)] + [(2, 1, 1), (3, 192, 64), (55, 9, 1400)]


def test_linear(ops, dtype):
    for rows, outputs, inputs in SHAPES:
        x, residual, bias = strided(rows, inputs), strided(rows, outputs), torch.randn(outputs)
        weight = torch.randn(outputs, inputs) / inputs**0.5
        packed, product = ops.pack(weight), x @ weight.to(dtype).float().T
        assert_close(ops.linear(x, packed), product)
        assert_close(ops.linear(x, packed, bias=bias, residual=residual), product + bias + residual)
        assert_close(ops.logits(x, packed, residual=residual), product + residual)


def test_gated_linear(ops, dtype):
    for rows, outputs, inputs in SHAPES:
        x, (gate, up) = strided(rows, inputs), (torch.randn(2, outputs, inputs) / inputs**0.5).to(dtype)
        expected = functional.silu(x @ gate.float().T) * (x @ up.float().T)
        assert_close(ops.gated_linear(x, ops.pack_gated(gate, up)), expected, atol=3e-5, rtol=1e-5)


def test_silu_from_end_to_end_of_its_range(ops):
    gate = torch.cat([torch.linspace(-120, 120, 961), torch.tensor([-1e30, 1e30])]).bfloat16()[:, None]
    result = ops.gated_linear(torch.ones(1, 1), ops.pack_gated(gate, torch.ones_like(gate)))
    assert_close(result, functional.silu(gate.double()).float().T, atol=1e-30, rtol=1e-6)


@pytest.mark.parametrize("source", [torch.float32, torch.bfloat16])
def test_embed_returns_the_packed_rows(ops, dtype, source):
    weight, ids = torch.randn(33, 70).to(source).T, ints([69, 0, 17, 17, 64])
    assert torch.equal(ops.embed(ids, ops.pack(weight)), weight.to(dtype).float()[ids])


def test_packing_copies(ops):
    weight = torch.ones(3, 4)
    packed = ops.pack(weight)
    weight.zero_()
    assert ops.embed(ints([2]), packed).tolist() == [[1, 1, 1, 1]]


@pytest.mark.parametrize(("rows", "width"), [(0, 8), (1, 1), (3, 37), (40, 576)])
def test_rms_norm(sampler, rows, width):
    x, norm = strided(rows, width), random_norm(width)
    assert_close(sampler.rms_norm(x, norm), functional.rms_norm(x, [width], norm.weight, norm.eps))


def test_take_rows_and_concat(sampler):
    x, y, index = strided(5, 7), strided(5, 19), ints([4, 0, 4])
    assert torch.equal(sampler.take_rows(x, index), x[index])
    assert sampler.take_rows(x, ints([])).shape == (0, 7)
    assert torch.equal(sampler.concat([x, y, x]), torch.cat([x, y, x], dim=1))
