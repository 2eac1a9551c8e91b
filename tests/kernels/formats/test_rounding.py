"""Cache rows and packed matrices, value for value against transformers, mlx-lm and mlx-vlm."""

import functools
import struct

import mlx.core as mx
import numpy as np
import pytest
import torch
from mlx_lm.models import deepseek_v41 as mlx_lm
from mlx_vlm.models.deepseek_v41 import fakequant as mlx_vlm
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from pdserve_kernels.formats import MXFP4_BLOCK, PackedMatrix, quantise, row_format
from pdserve_kernels.formats.rows import BFLOAT16, FLOAT32, FP8, MXFP4, MXFP8, NVFP4, fp8_with_tail

V4_ROW = fp8_with_tail(64)
ALL = [FLOAT32, BFLOAT16, MXFP8, NVFP4, MXFP4, FP8, V4_ROW]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
E4M3 = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()


def name_of(rows):
    return getattr(rows, "name", "")


def with_neighbours(values):
    return torch.cat([values, values.nextafter(values * 2), values.nextafter(values * 0)])


def led_by(leaders, values, group):
    """Rows of one group each, whose first value sets the scale, and whose others are `values` times it."""
    values = torch.cat([values, -values])
    rest = torch.nn.functional.pad(values, (0, -len(values) % (group - 1))).view(-1, group - 1)
    return torch.cat([torch.cat([torch.ones(len(rest), 1) * top, rest * scale], 1) for top, scale in leaders])


def hard_rows(rows, *, boundaries):
    """Every tie and its neighbours, zeros, the floors, and random groups of every magnitude."""
    grid, generator = E2M1 if rows.element == "e2m1" else E4M3, torch.Generator().manual_seed(0)
    ties = with_neighbours(torch.cat([(grid[1:] + grid[:-1]) / 2, grid[:-1]]))
    scales = [2.0**-9, 2.0**-3, 1.0, 256.0] + (
        [0.40625, 448.0] if rows.scale == "e4m3" else [2.0**-20, 2.0**60]
    )
    exponents = torch.linspace(-125, 120, 600).round()[:, None]
    parts = [
        led_by([(grid[-1] * scale, scale) for scale in scales], ties, rows.group),
        torch.zeros(1, rows.group),
        torch.randn(600, rows.group, generator=generator) * 2**exponents,
        torch.randn(600, rows.group, generator=generator) * 10 ** torch.linspace(-6, 4, 600)[:, None],
    ]
    if boundaries:  # where the scale itself steps
        steps = (E4M3[1:] + E4M3[:-1]) / 2 if rows.scale == "e4m3" else 2.0 ** torch.arange(-30, 30)
        tops = with_neighbours(torch.cat([grid[-1] * steps, torch.tensor([rows.floor])]))[:, None]
        parts.append(tops * torch.linspace(-1, 0.9, rows.group))
    return torch.cat(parts)


def through(oracle, x):
    return torch.from_numpy(np.array(oracle(mx.array(x.numpy()))))


@pytest.fixture(autouse=True)
def rounding_is_on(monkeypatch):
    monkeypatch.setattr(mlx_vlm, "DISABLE", False)


@pytest.mark.parametrize(
    ("rows", "oracle"),
    [
        (MXFP8, mlx_vlm.fake_quant_fp8_ue8m0),
        (NVFP4, mlx_vlm.fake_quant_fp4_e4m3),
        (MXFP4, mlx_vlm.fake_quant_fp4_ue8m0),
        (FP8, functools.partial(mlx_vlm.fake_quant_fp8_ue8m0, block=128)),
    ],
    ids=name_of,
)
def test_rows_round_as_in_mlx_vlm(rows, oracle):
    x = hard_rows(rows, boundaries=True)
    assert torch.equal(rows.round(x), through(oracle, x))


@pytest.mark.parametrize(
    ("rows", "oracle"),
    [
        (MXFP8, mlx_lm._fake_quant_fp8),
        (NVFP4, functools.partial(mlx_lm._fake_quant_fp4, block_size=16, e4m3_scale=True)),
        (MXFP4, functools.partial(mlx_lm._fake_quant_fp4, block_size=32)),
    ],
    ids=name_of,
)
def test_rows_round_as_in_mlx_lm(rows, oracle):
    """Its float32 log2 picks too small a scale just above a power of two, so those groups are left out."""
    x = hard_rows(rows, boundaries=rows.scale == "e4m3")
    assert torch.equal(rows.round(x), through(oracle, x))


def test_a_v4_row_rounds_its_body_as_mlx_vlm_would_and_keeps_its_tail():
    groups = hard_rows(V4_ROW, boundaries=True)
    x = groups[: len(groups) // 8 * 8].view(-1, 512)
    body = through(functools.partial(mlx_vlm.fake_quant_fp8_ue8m0, block=64), x[:, :448].contiguous())
    assert torch.equal(V4_ROW.round(x), torch.cat([body, x[:, 448:].bfloat16().float()], 1))


def test_rows_have_the_published_sizes():
    sizes = [rows.row_bytes(width) for rows, width in [(MXFP8, 512), (NVFP4, 512), (MXFP4, 128), (FP8, 128)]]
    assert [*sizes, V4_ROW.row_bytes(512)] == [528, 288, 68, 132, 584]


@pytest.mark.parametrize(
    ("rows", "values", "stored"),
    [
        (MXFP8, [896, -2, 0, 3], bytes([0x7E, 0xB8, 0, 0x3C, 128, 0, 0, 0])),
        (FP8, [896, -2, 0, 3], bytes([0x7E, 0xB8, 0, 0x3C]) + struct.pack("<f", 2)),
        (MXFP4, [3, -0.25, 0, 1, 0, 0, 0, -2], bytes([0x97, 0x40, 0, 0xE0, 126, 0, 0, 0])),
        (NVFP4, [9, -0.75, 0, 3, 0, 0, 0, -6], bytes([0x97, 0x40, 0, 0xE0, 0x3C, 0, 0, 0])),
        (
            fp8_with_tail(2),
            [448, 0, 0, 1, 1, -3],
            bytes([0x7E, 0, 0, 0x38, 0x80, 0x3F, 0x40, 0xC0, 127, 0, 0, 0]),
        ),
    ],
    ids=name_of,
)
def test_the_byte_layout(rows, values, stored):
    encoded = rows.encode(torch.tensor(values, dtype=torch.float32))
    assert bytes(encoded.tolist()) == stored
    assert rows.decode(encoded, len(values)).tolist() == values


@pytest.mark.parametrize("rows", ALL, ids=name_of)
def test_rows_decode_from_a_strided_pool_and_poison_shows(rows):
    x = torch.randn(3, 5, 128, generator=torch.Generator().manual_seed(0))
    size = rows.row_bytes(128)
    pool = torch.full((3, 64 + 6 * size), 0xFF, dtype=torch.uint8)[:, 64:].view(3, 6, size)
    pool[:, :5] = rows.encode(x)
    decoded = row_format(rows.name).decode(pool, 128)
    assert torch.equal(decoded[:, :5], rows.round(x))
    assert decoded[:, 5].isnan().all()


@pytest.mark.parametrize("rows", ALL, ids=name_of)
def test_rounding_does_not_hide_a_nan(rows):
    x = torch.ones(128)
    x[3] = torch.nan
    assert rows.round(x)[3].isnan()


def random_matrix(element, block, shape, *, e8m0):
    """Any code, and any scale that leaves the product finite."""
    generator, grid = torch.Generator().manual_seed(0), (-(-shape[0] // block[0]), -(-shape[1] // block[1]))
    columns = shape[1] // 2 if element == "e2m1" else shape[1]
    values = torch.randint(256, (shape[0], columns), generator=generator, dtype=torch.uint8)
    if element == "e4m3":
        values[values & 0x7F == 0x7F] = 0
    scales = torch.linspace(0, 246, grid[0] * grid[1]).to(torch.uint8).view(grid)
    return PackedMatrix(values, scales if e8m0 else torch.rand(grid, generator=generator), element, block)


def by_transformers(matrix):
    values = matrix.values.view(torch.int8 if matrix.element == "e2m1" else torch.float8_e4m3fn)
    scales = matrix.scales.view(torch.float8_e8m0fnu) if matrix.scales.dtype == torch.uint8 else matrix.scales
    return Fp8Dequantize(None)._dequantize_one(values, scales, torch.float32)


@pytest.mark.parametrize("e8m0", [True, False])
@pytest.mark.parametrize(
    ("element", "block"),
    [("e4m3", (128, 128)), ("e4m3", (32, 32)), ("e4m3", (16, 64)), ("e4m3", (1, 32)), ("e2m1", MXFP4_BLOCK)],
)
def test_matrices_dequantise_as_in_transformers(element, block, e8m0):
    matrix = random_matrix(element, block, (256, 384), e8m0=e8m0)
    expected = by_transformers(matrix)
    assert torch.equal(matrix.dequantise(), expected)

    stack = matrix.empty_stack(2, torch.device("cpu"))
    stack[0], stack[1] = PackedMatrix(matrix.values * 0, matrix.scales, element, block), matrix
    assert torch.equal(stack.dequantise(), torch.stack([expected * 0, expected]))
    assert torch.equal(stack[1].dequantise(), expected)


def test_partial_blocks_are_a_corner_of_whole_ones():
    whole = random_matrix("e4m3", (128, 128), (256, 384), e8m0=True)
    corner = PackedMatrix(whole.values[:130, :300], whole.scales, "e4m3", (128, 128))
    assert torch.equal(corner.dequantise(), by_transformers(whole)[:130, :300])


def test_mxfp4_weights_are_quantised_as_mlx_vlm_rounds():
    weight = torch.randn(8, 64, generator=torch.Generator().manual_seed(0))
    assert torch.equal(
        quantise(weight, "e2m1", MXFP4_BLOCK).dequantise(), through(mlx_vlm.fake_quant_fp4_ue8m0, weight)
    )
