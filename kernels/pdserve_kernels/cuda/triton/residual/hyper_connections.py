"""Hyper-connections: how the streams of the residual feed a sublayer, and take its result."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdserve_kernels.cuda.triton.chain import let_next_start, wait_for_previous
from pdserve_kernels.cuda.triton.launch import launch
from pdserve_kernels.cuda.triton.rowwise import normalised
from pdserve_kernels.cuda.triton.tiles import BRIEF_WARPS, splits_for
from pdserve_kernels.interface import HyperConnectionWeights, Mix, Norm, Projection, Update

_SPLIT_COLUMNS, _PROJECTED_ROWS, _RESIDENT = 64, 16, 4
_EXPANDED_COLUMNS = 1024
_UPDATE = ["post", "carry", "post_stride", "carry_stride"]


@triton.jit
def _load_streams(streams, column, inside, hidden, count: tl.constexpr):
    loaded = ()
    for i in tl.static_range(count):
        loaded += (tl.load(streams + i * hidden + column, inside, 0.0),)  # type: ignore[assignment]
    return loaded


@triton.jit
def _expanded(loaded, y, post, carry):
    count: tl.constexpr = len(loaded)
    totals = ()
    for j in tl.static_range(count):
        total = y.to(tl.float32) * tl.load(post + j)
        for i in tl.static_range(count):
            total = tl.fma(loaded[i].to(tl.float32), tl.load(carry + i * count + j), total)
        totals += (total.to(y.dtype),)  # type: ignore[assignment]
    return totals


@triton.jit(do_not_specialize=["rows", "outputs", *_UPDATE])
def project_streams_kernel(
    y,
    post,
    carry,
    y_stride,
    post_stride,
    carry_stride,
    streams,
    weight,
    expanded,
    parts,  # float32 [rows, splits, outputs + 1]: products, then the sum of squares
    stride,
    rows,
    hidden,
    outputs,
    count: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_outputs: tl.constexpr,
    tile_width: tl.constexpr,
    chained: tl.constexpr,
):
    """A program keeps the weights for some columns of each stream, and takes rows through them."""
    split, splits, output = tl.program_id(1), tl.num_programs(1), tl.arange(0, tile_outputs)[:, None]
    column = split * tile_width + tl.arange(0, tile_width)[None, :]
    is_narrow: tl.constexpr = streams.dtype.element_ty == tl.bfloat16
    terms: tl.constexpr = 2 * tile_outputs if is_narrow else tile_outputs
    own_weights = weight + tl.arange(0, terms)[:, None] * count * hidden
    weights = _load_streams(own_weights, column, column < hidden, hidden, count)
    wait_for_previous(chained)
    let_next_start(chained)
    for first in tl.range(tl.program_id(0) * tile_rows, rows, tl.num_programs(0) * tile_rows, num_stages=1):
        row = (first + tl.arange(0, tile_rows)).to(tl.int64)
        own, inside = tl.minimum(row, rows - 1)[:, None], (row < rows)[:, None] & (column < hidden)
        x = _load_streams(streams + own * stride, column, inside, hidden, count)
        if y is not None:
            result = tl.load(y + own * y_stride + column, inside, 0.0)
            x = _expanded(x, result, post + own * post_stride, carry + own * carry_stride)
        total = tl.zeros([terms, tile_rows], tl.float32)
        squares = tl.zeros([tile_rows, tile_width], tl.float32)
        for j in tl.static_range(count):
            if y is not None:
                tl.store(expanded + (own * count + j) * hidden + column, x[j], inside)
            values = x[j].to(tl.float32)
            squares = tl.fma(values, values, squares)
            total = tl.dot(
                weights[j], tl.trans(x[j] if is_narrow else values), total, input_precision="tf32x3"
            )
        if is_narrow:
            total = tl.reshape(
                tl.sum(tl.reshape(total, [tile_outputs // 8, 2, 8, tile_rows]), 1), [tile_outputs, tile_rows]
            )
        part = parts + (row * splits + split) * (outputs + 1)
        tl.store(part[None, :] + output, total, (row < rows)[None, :] & (output < outputs))
        tl.store(part + outputs, tl.sum(squares, 1), row < rows)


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


@triton.jit(do_not_specialize=["pre", "pre_stride", "outputs", *_UPDATE])
def collapse_kernel(
    y,
    post,
    carry,
    y_stride,
    post_stride,
    carry_stride,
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
    """An update only changes the shares, and adds one for `y`."""
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, tile_width)[None, :]
    share = tl.arange(0, 2 * tile_count)  # and the sum of squares
    if weight is not None:
        scales = tl.load(weight + column, column < hidden, 0.0)
    if base is not None:
        bases, steepness = tl.load(base + share, share < count, 0.0), tl.load(scale)
    wait_for_previous(chained)
    let_next_start(chained)
    loaded = _load_streams(streams + row * stride, column, column < hidden, hidden, count)
    if y is not None:
        loaded += (tl.load(y + row * y_stride + column, column < hidden, 0.0),)
    if base is not None:
        output = tl.where(share < count, share, outputs)
        sums = _summed((pre, pre_stride, outputs), row, output, share <= count, tile_splits)
        factor = tl.rsqrt(_picked(sums, count) / inputs + norm_eps)
        shares = tl.sigmoid(sums * (factor * steepness) + bases) + pre_eps
    total = tl.zeros([1, tile_width], tl.float32)
    for i in tl.static_range(len(loaded)):
        if y is None:
            own = tl.load(pre + row * pre_stride + i) if base is None else _picked(shares, i)
        else:
            own, into = 0.0, carry + row * carry_stride + i * count if i < count else post + row * post_stride
            for j in tl.static_range(count):
                own = tl.fma(tl.load(into + j), tl.load(pre + row * pre_stride + j), own)
        total = tl.fma(loaded[i].to(tl.float32), own, total)
    if weight is not None:
        total = normalised(total, scales, eps, hidden)
    tl.store(result + row * hidden + column, total, column < hidden)


@triton.jit(do_not_specialize=_UPDATE)
def expand_streams_kernel(
    y,
    post,
    carry,
    y_stride,
    post_stride,
    carry_stride,
    streams,
    result,
    stride,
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
    own = tl.load(y + row * y_stride + column, column < hidden, 0.0)
    loaded = _load_streams(streams + row * stride, column, column < hidden, hidden, count)
    totals = _expanded(loaded, own, post + row * post_stride, carry + row * carry_stride)
    for j in tl.static_range(count):
        tl.store(result + (row * count + j) * hidden + column, totals[j], column < hidden)


class Streams:
    activation_dtype: torch.dtype

    def pack(self, weight: Tensor) -> Tensor:
        """Two bfloat16s hold 16 bits of a weight, which is far more than such streams have."""
        padded = torch.nn.functional.pad(weight, (0, 0, 0, _tile_outputs(len(weight)) - len(weight)))
        if self.activation_dtype != torch.bfloat16:
            return padded
        eights = padded.view(-1, 8, weight.shape[1])  # so far apart, both terms of a sum end in one thread
        high = eights.bfloat16()
        return torch.stack([high, (eights - high).bfloat16()], dim=1).view(-1, weight.shape[1])

    def project(
        self, streams: Tensor, mixer: HyperConnectionWeights, update: Update | None = None
    ) -> Projection:
        rows, outputs, hidden = len(streams), len(mixer.base), streams.shape[1] // mixer.streams
        tile_width = _SPLIT_COLUMNS if streams.dtype == torch.bfloat16 else _SPLIT_COLUMNS // 2
        splits, row_tiles = triton.cdiv(hidden, tile_width), triton.cdiv(rows, _PROJECTED_ROWS)
        parts = streams.new_empty(rows, splits, outputs + 1, dtype=torch.float32)
        expanded = streams.new_empty(streams.shape) if update else streams
        launch(
            project_streams_kernel,
            (min(row_tiles, splits_for(splits, row_tiles, _RESIDENT)), splits),
            *(*_update(update), streams, mixer.weight, expanded, parts, streams.stride(0), rows, hidden),
            *(outputs, mixer.streams, _PROJECTED_ROWS, _tile_outputs(outputs), tile_width),
        )
        return Projection(expanded, parts, mixer)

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

    def collapse(
        self,
        streams: Tensor,
        pre: Tensor | Projection,
        norm: Norm | None = None,
        update: Update | None = None,
    ) -> Tensor:
        if isinstance(pre, Projection):
            shares, count, splits = _arguments(pre), pre.mixer.streams, pre.sums.shape[1]
        else:
            shares, count, splits = (pre, pre.stride(0), 0, None, None, 0, 0.0, 0.0), pre.shape[1], 1
        rows, hidden = len(streams), streams.shape[1] // count
        result = streams.new_empty(rows, hidden)
        launch(
            collapse_kernel,
            (rows,),
            *_update(update),
            *(*shares, streams, norm and norm.weight, result, streams.stride(0), hidden),
            *(float(norm.eps if norm else 0), count, *map(triton.next_power_of_2, (count, splits, hidden))),
            num_warps=BRIEF_WARPS,
        )
        return result

    def expand(self, streams: Tensor, update: Update) -> Tensor:
        result, (rows, hidden) = streams.new_empty(streams.shape), update.result.shape
        launch(
            expand_streams_kernel,
            (rows * triton.cdiv(hidden, _EXPANDED_COLUMNS),),
            *(
                *_update(update),
                streams,
                result,
                streams.stride(0),
                hidden,
                update.post.shape[1],
                _EXPANDED_COLUMNS,
            ),
        )
        return result


def _tile_outputs(outputs: int) -> int:
    return max(32, 1 << (outputs - 1).bit_length())


def _update(update: Update | None) -> tuple[object, ...]:
    if update is None:
        return None, None, None, 0, 0, 0
    parts = (update.result, update.post, update.carry)
    return *parts, *(part.stride(0) for part in parts)


def _arguments(projection: Projection) -> tuple[object, ...]:
    parts, mixer = projection.sums, projection.mixer
    outputs, inputs = len(mixer.base), mixer.weight.shape[1]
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
