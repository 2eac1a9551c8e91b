"""Hyper-connections: how the streams of the residual feed a sublayer, and take its result."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdserve_kernels.cuda.triton.chain import let_next_start, wait_for_previous
from pdserve_kernels.cuda.triton.launch import launch
from pdserve_kernels.cuda.triton.rowwise import normalised
from pdserve_kernels.cuda.triton.tiles import splits_for
from pdserve_kernels.interface import HyperConnectionWeights, Mix, Norm, Projection

_SPLIT_INPUTS, _PROJECTED_ROWS = 512, 16
_EXPANDED_COLUMNS = 1024


@triton.jit(do_not_specialize=["rows", "outputs"])
def project_streams_kernel(
    streams,
    weight,
    parts,  # float32 [rows, splits, outputs + 1]: products, then the sum of squares
    stride,
    rows,
    inputs,
    outputs,
    tile_rows: tl.constexpr,
    tile_outputs: tl.constexpr,
    tile_inputs: tl.constexpr,
    chained: tl.constexpr,
):
    """A program keeps its split of the weight, and takes rows through it."""
    split, splits, output = tl.program_id(1), tl.num_programs(1), tl.arange(0, tile_outputs)[:, None]
    column = split * tile_inputs + tl.arange(0, tile_inputs)[None, :]
    weights = tl.load(weight + output * inputs + column, (output < outputs) & (column < inputs), 0.0)
    is_narrow: tl.constexpr = streams.dtype.element_ty == tl.bfloat16
    if is_narrow:  # two bfloat16s hold 16 bits of a weight, which is far more than the streams have
        high = weights.to(tl.bfloat16)
        both = tl.join(high, (weights - high.to(tl.float32)).to(tl.bfloat16))
        # Eight rows apart, both terms of a sum end in one thread.
        both = tl.permute(tl.reshape(both, [tile_outputs // 8, 8, tile_inputs, 2]), [0, 3, 1, 2])
        weights = tl.reshape(both, [2 * tile_outputs, tile_inputs])
    wait_for_previous(chained)
    let_next_start(chained)
    for first in range(tl.program_id(0) * tile_rows, rows, tl.num_programs(0) * tile_rows):
        row = (first + tl.arange(0, tile_rows)).to(tl.int64)
        x = tl.load(streams + row[:, None] * stride + column, (row < rows)[:, None] & (column < inputs), 0.0)
        if is_narrow:
            terms = tl.reshape(tl.dot(weights, tl.trans(x)), [tile_outputs // 8, 2, 8, tile_rows])
            total = tl.reshape(tl.sum(terms, 1), [tile_outputs, tile_rows])
        else:
            total = tl.dot(weights, tl.trans(x.to(tl.float32)), input_precision="tf32x3")
        part = parts + (row * splits + split) * (outputs + 1)
        tl.store(part[None, :] + output, total, (row < rows)[None, :] & (output < outputs))
        tl.store(part + outputs, tl.sum(x.to(tl.float32) * x.to(tl.float32), 1), row < rows)


@triton.jit
def _summed(projection, row, output, is_output, tile_splits: tl.constexpr):
    parts, splits, outputs = projection
    split = tl.arange(0, tile_splits)[:, None]
    part = parts + (row * splits + split) * (outputs + 1) + output[None, :]
    return tl.sum(tl.load(part, (split < splits) & is_output[None, :], 0.0), 0)


@triton.jit
def _picked(x, index):
    return tl.sum(tl.where(tl.arange(0, x.shape[0]) == index, x, 0.0))


@triton.jit(do_not_specialize=["splits", "outputs", "iterations"])
def mix_kernel(
    parts,
    splits,
    outputs,
    base,
    scale,
    inputs,
    norm_eps,
    eps,
    result,
    iterations,
    count: tl.constexpr,
    tile_count: tl.constexpr,
    tile_splits: tl.constexpr,
    chained: tl.constexpr,
):
    """One warp takes a row. Before the head, there is only `pre`."""
    wait_for_previous(chained)
    let_next_start(chained)
    row, projection = tl.program_id(0).to(tl.int64), (parts, splits, outputs)
    share = tl.arange(0, 4 * tile_count)  # `pre`, `post`, and the sum of squares
    is_share, is_squares = share < tl.minimum(2 * count, outputs), share == 2 * count
    sums = _summed(projection, row, tl.where(is_squares, outputs, share), is_share | is_squares, tile_splits)
    cell = tl.arange(0, tile_count * tile_count)
    i, j = cell // tile_count, cell % tile_count
    output, is_cell = (i + 2) * count + j, (i < count) & (j < count)
    is_output = is_cell & (outputs > count)
    logits, bases = (
        _summed(projection, row, output, is_output, tile_splits),
        tl.load(base + output, is_output, 0.0),
    )
    factor = tl.rsqrt(_picked(sums, 2 * count) / inputs + norm_eps)
    logits = logits * (factor * tl.load(scale + 2, outputs > count, 0.0)) + bases
    sums = sums * (factor * tl.load(scale + share // count, is_share, 0.0)) + tl.load(
        base + share, is_share, 0.0
    )
    shares = tl.where(share < count, tl.sigmoid(sums) + eps, 2 * tl.sigmoid(sums))

    logits = tl.reshape(tl.where(is_cell, logits, -float("inf")), [tile_count, tile_count])
    inside = tl.reshape(is_cell, [tile_count, tile_count])
    carry = tl.exp(logits - tl.max(logits, 1)[:, None])
    carry = tl.where(inside, carry / tl.sum(carry, 1)[:, None] + eps, 0.0)
    guard = tl.where(inside, eps, 1.0)  # a padded cell stays 0, whatever `eps` is
    carry /= tl.sum(carry, 0)[None, :] + guard
    for _ in range(1, iterations):
        carry /= tl.sum(carry, 1)[:, None] + guard
        carry /= tl.sum(carry, 0)[None, :] + guard
    tl.store(result + row * outputs + share, shares, is_share)
    tl.store(result + row * outputs + output, tl.reshape(carry, [tile_count * tile_count]), is_output)


@triton.jit(do_not_specialize=["pre", "pre_stride", "outputs"])
def collapse_kernel(
    pre,  # with a `base`, these three are a projection's parts, splits and outputs
    pre_stride,
    outputs,
    base,
    scale,
    inputs,
    norm_eps,
    pre_eps,
    streams,
    weight,
    result,
    stride,
    hidden,
    eps,
    count: tl.constexpr,
    tile_count: tl.constexpr,
    tile_splits: tl.constexpr,
    tile_width: tl.constexpr,
    chained: tl.constexpr,
):
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, tile_width)[None, :]
    share = tl.arange(0, 2 * tile_count)  # and the sum of squares
    if weight is not None:
        scales = tl.load(weight + column, column < hidden, 0.0)
    if base is not None:
        bases, steepness = tl.load(base + share, share < count, 0.0), tl.load(scale)
    wait_for_previous(chained)
    let_next_start(chained)
    loaded = ()
    for i in tl.static_range(count):
        stream = tl.load(streams + row * stride + i * hidden + column, column < hidden, 0.0)
        loaded += (stream,)  # type: ignore[assignment]
    if base is not None:
        output = tl.where(share < count, share, outputs)
        sums = _summed((pre, pre_stride, outputs), row, output, share <= count, tile_splits)
        factor = tl.rsqrt(_picked(sums, count) / inputs + norm_eps)
        shares = tl.sigmoid(sums * (factor * steepness) + bases) + pre_eps
    total = tl.zeros([1, tile_width], tl.float32)
    for i in tl.static_range(count):
        total += loaded[i].to(tl.float32) * (
            tl.load(pre + row * pre_stride + i) if base is None else _picked(shares, i)
        )
    if weight is not None:
        total = normalised(total, scales, eps, hidden)
    tl.store(result + row * hidden + column, total, column < hidden)


@triton.jit(do_not_specialize=["post", "carry", "post_stride", "carry_stride"])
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
    hidden,
    count: tl.constexpr,
    tile_width: tl.constexpr,
    chained: tl.constexpr,
):
    wait_for_previous(chained)
    let_next_start(chained)
    across = tl.cdiv(hidden, tile_width)
    row = (tl.program_id(0) // across).to(tl.int64)
    column = tl.program_id(0) % across * tile_width + tl.arange(0, tile_width)
    own, totals = tl.load(y + row * y_stride + column, column < hidden, 0.0).to(tl.float32), ()
    for j in tl.static_range(count):
        total = own * tl.load(post + row * post_stride + j)
        for i in tl.static_range(count):  # the compiler loads each stream once
            stream = tl.load(streams + row * stride + i * hidden + column, column < hidden, 0.0)
            total = tl.fma(stream.to(tl.float32), tl.load(carry + row * carry_stride + i * count + j), total)
        totals += (total,)  # type: ignore[assignment]
    for j in tl.static_range(count):
        tl.store(result + (row * count + j) * hidden + column, totals[j], column < hidden)


class Streams:
    def project(self, streams: Tensor, mixer: HyperConnectionWeights) -> Projection:
        rows, (outputs, inputs) = len(streams), mixer.weight.shape
        tile_inputs = _SPLIT_INPUTS if streams.dtype == torch.bfloat16 else _SPLIT_INPUTS // 4
        splits = triton.cdiv(inputs, tile_inputs)
        parts = streams.new_empty(rows, splits, outputs + 1, dtype=torch.float32)
        row_tiles = triton.cdiv(rows, _PROJECTED_ROWS)
        launch(
            project_streams_kernel,
            (min(row_tiles, splits_for(splits, row_tiles, resident=2)), splits),
            *(streams, mixer.weight, parts, streams.stride(0), rows, inputs, outputs),
            *(_PROJECTED_ROWS, max(32, triton.next_power_of_2(outputs)), tile_inputs),
            num_stages=3,  # so that two programs share a multiprocessor
        )
        return Projection(parts, mixer)

    def mix(self, projection: Projection) -> Mix:
        (rows, splits, _), mixer = projection.sums.shape, projection.mixer
        result, count = projection.sums.new_empty(rows, len(mixer.base)), mixer.streams
        launch(
            mix_kernel,
            (rows,),
            *(*_arguments(projection), result, mixer.iterations),
            *(count, triton.next_power_of_2(count), triton.next_power_of_2(splits)),
            num_warps=1,
        )
        return Mix(*result.tensor_split([count, 2 * count], dim=1))

    def collapse(self, streams: Tensor, pre: Tensor | Projection, norm: Norm | None = None) -> Tensor:
        if isinstance(pre, Projection):
            shares, count, splits = _arguments(pre), pre.mixer.streams, pre.sums.shape[1]
        else:
            shares, count, splits = (pre, pre.stride(0), 0, None, None, 0, 0.0, 0.0), pre.shape[1], 1
        rows, hidden = len(streams), streams.shape[1] // count
        result = streams.new_empty(rows, hidden)
        launch(
            collapse_kernel,
            (rows,),
            *(*shares, streams, norm and norm.weight, result, streams.stride(0), hidden),
            *(float(norm.eps if norm else 0), count, *map(triton.next_power_of_2, (count, splits, hidden))),
            num_warps=8,
        )
        return result

    def expand(self, y: Tensor, streams: Tensor, mix: Mix) -> Tensor:
        result, count = streams.new_empty(streams.shape), mix.post.shape[1]
        inputs = (y, streams, mix.post, mix.carry)
        launch(
            expand_streams_kernel,
            (len(y) * triton.cdiv(y.shape[1], _EXPANDED_COLUMNS),),
            *(*inputs, result, *(each.stride(0) for each in inputs), y.shape[1], count, _EXPANDED_COLUMNS),
        )
        return result


def _arguments(projection: Projection) -> tuple[object, ...]:
    parts, mixer = projection.sums, projection.mixer
    outputs, inputs = mixer.weight.shape
    return (
        parts,
        parts.shape[1],
        outputs,
        mixer.base,
        mixer.scale,
        inputs,
        float(mixer.norm_eps),
        float(mixer.eps),
    )
