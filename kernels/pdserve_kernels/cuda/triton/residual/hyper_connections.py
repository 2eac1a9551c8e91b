"""Hyper-connections: how the streams of the residual feed a sublayer, and take its result."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdserve_kernels.cuda.triton.chain import let_next_start, wait_for_previous
from pdserve_kernels.cuda.triton.launch import launch
from pdserve_kernels.cuda.triton.rowwise import normalised
from pdserve_kernels.cuda.triton.tiles import patches, span, whole_rows
from pdserve_kernels.interface import HyperConnectionWeights, Mix, Norm

_MOST_SPLITS = tl.constexpr(32)
_LEAST_SPLIT_INPUTS = 512
_PRODUCT_ROWS, _PRODUCT_INPUTS = tl.constexpr(64), tl.constexpr(64)
_MIX_ROWS = tl.constexpr(8)


@triton.jit(do_not_specialize=["rows", "outputs"])
def mix_products_kernel(
    streams, weight, parts, stride, rows, inputs, outputs, tile_outputs: tl.constexpr, chained: tl.constexpr
):
    """`parts` is `[rows, splits, outputs + 1]`: float32 products, then the sum of squares."""
    wait_for_previous(chained)
    let_next_start(chained)
    row, output = span(0, _PRODUCT_ROWS)[:, None], tl.arange(0, tile_outputs)[None, :]
    split, splits, steps = tl.program_id(1), tl.num_programs(1), tl.cdiv(inputs, _PRODUCT_INPUTS)
    total = tl.zeros([_PRODUCT_ROWS, tile_outputs], tl.float32)
    squares = tl.zeros([_PRODUCT_ROWS, _PRODUCT_INPUTS], tl.float32)
    for step in range(steps * split // splits, steps * (split + 1) // splits):
        column = step * _PRODUCT_INPUTS + tl.arange(0, _PRODUCT_INPUTS)
        across, down = column[None, :], column[:, None]
        x = tl.load(streams + row * stride + across, (row < rows) & (across < inputs), 0.0)
        weights = tl.load(weight + output * inputs + down, (output < outputs) & (down < inputs), 0.0)
        if x.dtype == tl.bfloat16:  # two bfloat16s hold 16 bits of a weight, which is far more than `x` has
            high = weights.to(tl.bfloat16)
            total = tl.dot(x, (weights - high.to(tl.float32)).to(tl.bfloat16), tl.dot(x, high, total))
        else:
            total = tl.dot(x.to(tl.float32), weights, total, input_precision="tf32x3")
        squares += x.to(tl.float32) * x.to(tl.float32)
    part = parts + (row * splits + split) * (outputs + 1)
    tl.store(part + output, total, (row < rows) & (output < outputs))
    tl.store(part + outputs, tl.sum(squares, 1)[:, None], row < rows)


@triton.jit
def _summed(parts, is_part, output, is_output):
    return tl.sum(tl.load(parts + output[:, None, :], is_part & is_output[:, None, :], 0.0), 1)


@triton.jit
def _logits(parts, is_part, output, is_output, factor, base):
    return _summed(parts, is_part, output, is_output) * factor + tl.load(base + output, is_output, 0.0)


@triton.jit(do_not_specialize=["rows", "splits", "outputs", "iterations"])
def mix_kernel(
    parts,
    base,
    scale,
    result,
    rows,
    splits,
    inputs,
    outputs,
    iterations,
    norm_eps,
    eps,
    count: tl.constexpr,
    tile_count: tl.constexpr,
    chained: tl.constexpr,
):
    wait_for_previous(chained)
    let_next_start(chained)
    row, split = span(0, _MIX_ROWS)[:, None], tl.arange(0, _MOST_SPLITS)[None, :]
    is_part = ((row < rows) & (split < splits))[:, :, None]
    parts += ((row * splits + split) * (outputs + 1))[:, :, None]
    factor = tl.rsqrt(tl.sum(tl.load(parts + outputs, is_part, 0.0), 1) / inputs + norm_eps)
    stream, target = tl.arange(0, tile_count)[None, :], result + row * outputs
    pre = _logits(parts, is_part, stream, stream < count, factor * tl.load(scale), base)
    tl.store(target + stream, tl.sigmoid(pre) + eps, (row < rows) & (stream < count))
    if outputs == count:  # before the head
        return
    post = _logits(parts, is_part, stream + count, stream < count, factor * tl.load(scale + 1), base)
    tl.store(target + count + stream, 2 * tl.sigmoid(post), (row < rows) & (stream < count))

    cell = tl.arange(0, tile_count * tile_count)[None, :]
    i, j = cell // tile_count, cell % tile_count
    output, is_cell = (i + 2) * count + j, (i < count) & (j < count)
    logits = _logits(parts, is_part, output, is_cell, factor * tl.load(scale + 2), base)
    logits = tl.reshape(tl.where(is_cell, logits, -float("inf")), [_MIX_ROWS, tile_count, tile_count])
    inside = tl.reshape(is_cell, [1, tile_count, tile_count])
    carry = tl.exp(logits - tl.max(logits, 2)[:, :, None])
    carry = tl.where(inside, carry / tl.sum(carry, 2)[:, :, None] + eps, 0.0)
    guard = tl.where(inside, eps, 1.0)  # a padded cell stays 0, whatever `eps` is
    carry /= tl.sum(carry, 1)[:, None, :] + guard
    for _ in range(1, iterations):
        carry /= tl.sum(carry, 2)[:, :, None] + guard
        carry /= tl.sum(carry, 1)[:, None, :] + guard
    tl.store(target + output, tl.reshape(carry, [_MIX_ROWS, tile_count * tile_count]), (row < rows) & is_cell)


@triton.jit(do_not_specialize=["pre", "pre_stride", "rows"])
def collapse_kernel(
    streams,
    pre,
    weight,
    result,
    stride,
    pre_stride,
    rows,
    hidden,
    eps,
    count: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_width: tl.constexpr,
    chained: tl.constexpr,
):
    wait_for_previous(chained)
    let_next_start(chained)
    row, column = span(0, tile_rows)[:, None], tl.arange(0, tile_width)[None, :]
    inside = (row < rows) & (column < hidden)
    total = tl.zeros([tile_rows, tile_width], tl.float32)
    for i in tl.static_range(count):
        stream = tl.load(streams + row * stride + i * hidden + column, inside, 0.0).to(tl.float32)
        total += stream * tl.load(pre + row * pre_stride + i, row < rows, 0.0)
    if weight is not None:
        total = normalised(total, tl.load(weight + column, column < hidden, 0.0), eps, hidden)
    tl.store(result + row * hidden + column, total, inside)


@triton.jit(do_not_specialize=["post", "carry", "post_stride", "carry_stride", "rows"])
def expand_streams_kernel(
    y,
    streams,
    post,
    carry,
    result,
    y_stride,
    stride,
    post_stride,
    carry_stride,
    rows,
    hidden,
    count: tl.constexpr,
    tile_count: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_width: tl.constexpr,
    chained: tl.constexpr,
):
    wait_for_previous(chained)
    let_next_start(chained)
    # The new streams are the first axis, so a thread makes all of them from the values that it loaded.
    j = tl.arange(0, tile_count)[:, None, None]
    row, column = span(0, tile_rows)[None, :, None], span(1, tile_width)[None, None, :]
    inside, is_share = (row < rows) & (column < hidden), (row < rows) & (j < count)
    total = tl.load(y + row * y_stride + column, inside, 0.0).to(tl.float32)
    total *= tl.load(post + row * post_stride + j, is_share, 0.0)
    for i in tl.static_range(count):
        stream = tl.load(streams + row * stride + i * hidden + column, inside, 0.0).to(tl.float32)
        total += stream * tl.load(carry + row * carry_stride + i * count + j, is_share, 0.0)
    tl.store(result + (row * count + j) * hidden + column, total, inside & is_share)


class Streams:
    def mix(self, streams: Tensor, mixer: HyperConnectionWeights) -> Mix:
        rows, count, (outputs, inputs) = len(streams), mixer.streams, mixer.weight.shape
        row_tiles = triton.cdiv(rows, _PRODUCT_ROWS.value)
        splits = max(1, min(_MOST_SPLITS.value, inputs // _LEAST_SPLIT_INPUTS))
        parts = streams.new_empty(rows, splits, outputs + 1, dtype=torch.float32)
        result = parts.new_empty(rows, outputs)
        launch(
            mix_products_kernel,
            (row_tiles, splits),
            *(streams, mixer.weight, parts, streams.stride(0), rows, inputs, outputs),
            max(32, triton.next_power_of_2(outputs)),
        )
        launch(
            mix_kernel,
            (triton.cdiv(rows, _MIX_ROWS.value),),
            *(parts, mixer.base, mixer.scale, result, rows, splits, inputs, outputs, mixer.iterations),
            *(float(mixer.norm_eps), float(mixer.eps), count, triton.next_power_of_2(count)),
        )
        return Mix(*result.tensor_split([count, 2 * count], dim=1))

    def collapse(self, streams: Tensor, pre: Tensor, norm: Norm | None = None) -> Tensor:
        rows, count = pre.shape
        result = streams.new_empty(rows, streams.shape[1] // count)
        grid, tiles = whole_rows(*result.shape)
        launch(
            collapse_kernel,
            grid,
            *(streams, pre, norm and norm.weight, result, streams.stride(0), pre.stride(0), *result.shape),
            *(float(norm.eps if norm else 0), count),
            **tiles,
        )
        return result

    def expand(self, y: Tensor, streams: Tensor, mix: Mix) -> Tensor:
        result, count = streams.new_empty(streams.shape), mix.post.shape[1]
        inputs = (y, streams, mix.post, mix.carry)
        grid, tiles = patches(*y.shape)
        launch(
            expand_streams_kernel,
            grid,
            *(*inputs, result, *(each.stride(0) for each in inputs), *y.shape),
            *(count, triton.next_power_of_2(count)),
            **tiles,
        )
        return result
