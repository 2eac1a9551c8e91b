"""The kernels' encoders and decoders against `_formats`, on the values where they could differ."""

import pytest
import torch
import triton
import triton.language as tl

from pdserve_kernels.cuda.triton.formats import load_rows, row_layout, store_rows
from pdserve_kernels.cuda.triton.launch import launch
from pdserve_kernels.formats import PackedMatrix, quantise
from pdserve_kernels.formats.rows import BFLOAT16, FLOAT32, FP8, MXFP4, MXFP8, NVFP4, fp8_with_tail
from tests.kernels.cuda.interpreted import bounds_checked, interpreted_ops

WIDTH, ROWS = 128, 512
each_format = pytest.mark.parametrize(
    "row_format", [MXFP8, NVFP4, MXFP4, FP8, fp8_with_tail(16), BFLOAT16, FLOAT32], ids=lambda rows: rows.name
)


@triton.jit
def convert_kernel(values, cache, layout: tl.constexpr, rows: tl.constexpr, encodes: tl.constexpr):
    row = tl.arange(0, rows)
    places = values + row[:, None] * layout.width + tl.arange(0, layout.width)[None, :]
    if encodes:
        store_rows(cache + row * layout.row_bytes, row >= 0, tl.load(places), layout)
    else:
        tl.store(places, load_rows(cache + row * layout.row_bytes, row >= 0, layout))


def convert(values, cache, row_format, *, encodes):
    with bounds_checked():
        launch(convert_kernel, (1,), values, cache, row_layout(row_format, WIDTH), ROWS, encodes)
    return cache if encodes else values


def encode(values, row_format):
    cache = torch.full((ROWS, row_format.row_bytes(WIDTH)), 0xFF, dtype=torch.uint8)
    return convert(values, cache, row_format, encodes=True)


def decode(cache, row_format):
    return convert(torch.empty(ROWS, WIDTH), cache, row_format, encodes=False)


@each_format
def test_encoders_write_the_same_bytes(row_format):
    """bfloat16's values hold every tie, both zeros and every exponent. Each is also nudged up and down."""
    every = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).float().nan_to_num(0, 0, 0)
    bounded = every.where(every.abs() <= 448, 0)[torch.randperm(len(every))].view(-1, 16)
    under_a_fixed_scale = [bounded.clamp(-top, top).index_fill(1, torch.tensor(0), top) for top in (6, 448)]
    for values in (every, every[torch.randperm(len(every))], *under_a_fixed_scale):
        for nudged in (values, values.nextafter(values * 2), values.nextafter(values * 0)):
            rows = nudged.view(ROWS, WIDTH)
            assert torch.equal(encode(rows, row_format), row_format.encode(rows))


@each_format
def test_nan_survives_encoding(row_format):
    values = torch.randn(ROWS, WIDTH)
    values[:, 5] = torch.nan
    found = row_format.decode(encode(values, row_format), WIDTH)
    torch.testing.assert_close(found, row_format.round(values), rtol=0, atol=0, equal_nan=True)
    assert found[:, 5].isnan().all()


@each_format
def test_decoders_read_the_same_values(row_format):
    cache = torch.randint(256, (ROWS, row_format.row_bytes(WIDTH)), dtype=torch.uint8)
    cache[0] = 0xFF
    found, expected = decode(cache, row_format), row_format.decode(cache, WIDTH)
    assert found[0].isnan().all()
    # Values pass through bfloat16, whose subnormals end at 2**-133.
    torch.testing.assert_close(found, expected, rtol=0, atol=2**-134, equal_nan=True)


@pytest.mark.parametrize("element", ["e4m3", "e2m1", "int4"])
def test_every_weight_code_is_multiplied_exactly(element):
    codes = torch.arange(256, dtype=torch.uint8).view(8, 32)
    codes = codes.masked_fill(codes & 0x7F == 0x7F, 0) if element == "e4m3" else codes
    inputs = 32 if element == "e4m3" else 64
    weight = PackedMatrix(
        codes, torch.randint(20, 230, (8, inputs // 32), dtype=torch.uint8), element, (1, 32)
    )
    ops = interpreted_ops(torch.bfloat16)
    found = ops.linear(torch.eye(inputs).bfloat16(), ops.pack(weight))
    assert torch.equal(found.float(), weight.dequantise().T)


@pytest.mark.parametrize("activations", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("element", ["e2m1", "int4"], ids=["nvfp4", "int4"])
def test_every_code_under_every_kind_of_scale_is_rounded_once(element, activations):
    codes = torch.tensor([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE], dtype=torch.uint8).repeat(127, 1)
    if element == "e2m1":  # every scale but NaN, subnormals too
        scales, factor = (
            torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn),
            torch.full((127,), 0.37),
        )
    else:
        scales, factor = torch.randn(127).bfloat16(), None
    weight = PackedMatrix(codes, scales[:, None], element, (1, 16), factor)
    ops = interpreted_ops(activations)
    found = ops.linear(torch.eye(16, dtype=activations), ops.pack(weight))
    assert torch.equal(found, weight.dequantise().T.to(activations))


@pytest.mark.parametrize("inputs", [64, 1088], ids=["whole", "split"])
def test_a_quantised_weight_takes_a_bias_and_a_residual_and_gives_logits(inputs):
    torch.manual_seed(0)
    ops, weight = interpreted_ops(torch.float32), quantise(torch.randn(20, inputs), "e4m3", (32, 32))
    x, bias, residual, matrix = torch.randn(3, inputs), torch.randn(20), torch.randn(3, 20), ops.pack(weight)
    product = x @ weight.dequantise().T
    found = ops.linear(x, matrix, bias=bias), ops.linear(x, matrix, bias=bias, residual=residual)
    torch.testing.assert_close(found, (product + bias, product + bias + residual), atol=1e-3, rtol=0)
    torch.testing.assert_close(
        ops.logits(x, matrix, residual=residual), product + residual, atol=1e-3, rtol=0
    )
