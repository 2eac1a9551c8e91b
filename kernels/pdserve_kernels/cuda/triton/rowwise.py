"""Kernels in which a row needs only itself: norms and gates."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from pdserve_kernels.cuda.triton.chain import let_next_start, wait_for_previous
from pdserve_kernels.cuda.triton.launch import launch
from pdserve_kernels.cuda.triton.moe.sums import sum_of_experts
from pdserve_kernels.cuda.triton.tiles import patches, span, whole_rows
from pdserve_kernels.interface import Norm

_TILE = 2048  # values for each program, so narrow rows share one


@triton.jit
def normalised(x, weight, eps, width):
    """Float32 `[rows, columns]`, with zeros beyond `width`."""
    return x * tl.rsqrt(tl.sum(x * x, 1) / width + eps)[:, None] * weight


@gluon.jit(do_not_specialize=["rows"])
def rms_norm_kernel(
    x,
    weight,
    result,
    routed,
    residual,
    residual_stride,
    x_stride,
    rows,
    width,
    eps,
    top: gl.constexpr,
    tile_rows: gl.constexpr,
    tile_width: gl.constexpr,
    layout: gl.constexpr,
    chained: gl.constexpr,
):
    """It is in Gluon to fix the order of its sum, whether or not it first adds up experts into `x`."""
    let_next_start(chained)  # already, so that a product fetches its first weights meanwhile
    row = (
        tl.program_id(0).to(tl.int64) * tile_rows
        + gl.arange(0, tile_rows, gl.SliceLayout(1, layout))[:, None]
    )
    column = gl.arange(0, tile_width, gl.SliceLayout(0, layout))[None, :]
    inside = (row < rows) & (column < width)
    scales = tl.load(weight + column, column < width, 0.0)
    if routed is None:
        wait_for_previous(chained)
        values = tl.load(x + row * x_stride + column, inside, 0.0)
    else:
        values = sum_of_experts(
            routed, residual, residual_stride, row, row < rows, column, width, top, chained
        )
        values = values.to(x.dtype.element_ty)
        tl.store(x + row * x_stride + column, values, inside)
    tl.store(result + row * width + column, normalised(values.to(tl.float32), scales, eps, width), inside)


def rms_norm(x: Tensor, norm: Norm, dtype: torch.dtype, terms: tuple[Any, ...] = (None, None, 0)) -> Tensor:
    """With the first arguments of `sum_of_experts` as `terms`, it fills `x` with that sum."""
    rows, width = x.shape
    result = x.new_empty(rows, width, dtype=dtype)
    tile_width = triton.next_power_of_2(width)
    tile_rows, warps = max(1, _TILE // tile_width), 4 if tile_width < _TILE else 8
    launch(
        rms_norm_kernel,
        (triton.cdiv(rows, tile_rows),),
        *(x, norm.weight, result, *terms, x.stride(0), rows, width, float(norm.eps)),
        *(terms[0][1].shape[1] if terms[0] else 0, tile_rows, tile_width, _by_rows(tile_width, warps)),
        num_warps=warps,
    )
    return result


@functools.cache
def _by_rows(width: int, warps: int) -> gl.BlockedLayout:
    each = min(8, width)
    lanes = min(32, width // each)
    across = min(warps, width // (each * lanes))
    return gl.BlockedLayout([1, each], [32 // lanes, lanes], [warps // across, across], [1, 0])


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
