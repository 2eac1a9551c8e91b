"""Kernels in which a row needs only itself: norms and gates."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdserve_kernels.cuda.triton.chain import let_next_start, wait_for_previous
from pdserve_kernels.cuda.triton.launch import launch
from pdserve_kernels.cuda.triton.tiles import patches, span, whole_rows
from pdserve_kernels.interface import Norm

_TILE = 2048  # values for each program, so narrow rows share one


@triton.jit
def normalised(x, weight, eps, width):
    """Float32 `[rows, columns]`, with zeros beyond `width`."""
    return x * tl.rsqrt(tl.sum(x * x, 1) / width + eps)[:, None] * weight


@triton.jit(do_not_specialize=["rows"])
def rms_norm_kernel(
    x,
    weight,
    result,
    x_stride,
    rows,
    width,
    eps,
    tile_rows: tl.constexpr,
    tile_width: tl.constexpr,
    chained: tl.constexpr,
):
    row, column = span(0, tile_rows)[:, None], tl.arange(0, tile_width)[None, :]
    inside = (row < rows) & (column < width)
    let_next_start(chained)  # already, so that a product fetches its first weights meanwhile
    scales = tl.load(weight + column, column < width, 0.0)
    wait_for_previous(chained)
    values = tl.load(x + row * x_stride + column, inside, 0.0).to(tl.float32)
    tl.store(result + row * width + column, normalised(values, scales, eps, width), inside)


def rms_norm(x: Tensor, norm: Norm, dtype: torch.dtype) -> Tensor:
    rows, width = x.shape
    result = x.new_empty(rows, width, dtype=dtype)
    tile_width = triton.next_power_of_2(width)
    tile_rows = max(1, _TILE // tile_width)
    launch(
        rms_norm_kernel,
        (triton.cdiv(rows, tile_rows),),
        *(x, norm.weight, result, x.stride(0), rows, width, float(norm.eps), tile_rows, tile_width),
        num_warps=4 if tile_width <= 4096 else 8,
    )
    return result


@triton.jit(do_not_specialize=["rows"])
def layer_norm_kernel(
    x,
    weight,
    bias,
    result,
    x_stride,
    rows,
    width,
    eps,
    tile_rows: tl.constexpr,
    tile_width: tl.constexpr,
    chained: tl.constexpr,
):
    wait_for_previous(chained)
    let_next_start(chained)
    row, column = span(0, tile_rows)[:, None], tl.arange(0, tile_width)[None, :]
    inside = (row < rows) & (column < width)
    values = tl.load(x + row * x_stride + column, inside, 0.0).to(tl.float32)
    values = tl.where(inside, values - tl.sum(values, 1)[:, None] / width, 0.0)
    values = normalised(values, tl.load(weight + column, column < width, 0.0), eps, width)
    tl.store(result + row * width + column, values + tl.load(bias + column, column < width, 0.0), inside)


@triton.jit(do_not_specialize=["rows"])
def sigmoid_gate_kernel(
    x,
    gates,
    residual,
    result,
    x_stride,
    residual_stride,
    gate_stride,
    gate_step,
    rows,
    width,
    tile_rows: tl.constexpr,
    tile_width: tl.constexpr,
    chained: tl.constexpr,
):
    let_next_start(chained)
    wait_for_previous(chained)
    row, column = span(0, tile_rows)[:, None], span(1, tile_width)[None, :]
    inside = (row < rows) & (column < width)
    values = tl.load(x + row * x_stride + column, inside, 0.0).to(tl.float32)
    gate = tl.load(gates + row * gate_stride + column * gate_step, inside, 0.0).to(tl.float32)
    values *= tl.sigmoid(gate)
    if residual is not None:
        values += tl.load(residual + row * residual_stride + column, inside, 0.0).to(tl.float32)
    tl.store(result + row * width + column, values, inside)


def layer_norm(x: Tensor, norm: Norm, bias: Tensor, dtype: torch.dtype) -> Tensor:
    result = x.new_empty(x.shape, dtype=dtype)
    grid, tiles = whole_rows(*x.shape)
    sizes = (x.stride(0), *x.shape)
    launch(layer_norm_kernel, grid, x, norm.weight, bias, result, *sizes, float(norm.eps), **tiles)
    return result


def sigmoid_gate(x: Tensor, gates: Tensor, residual: Tensor | None, dtype: torch.dtype) -> Tensor:
    result = x.new_empty(x.shape, dtype=dtype)
    grid, tiles = patches(*x.shape)
    strides = (
        x.stride(0),
        0 if residual is None else residual.stride(0),
        gates.stride(0),
        int(gates.shape[1] > 1),
    )
    launch(sigmoid_gate_kernel, grid, x, gates, residual, result, *strides, *x.shape, **tiles)
    return result
