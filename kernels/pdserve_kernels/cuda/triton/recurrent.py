"""Computes the delta rule in three launches: all positions' terms, a scan through them, and the ring."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from pdserve_kernels.cuda.triton.activations import softplus
from pdserve_kernels.cuda.triton.chain import let_next_start, wait_for_previous
from pdserve_kernels.cuda.triton.launch import launch
from pdserve_kernels.cuda.triton.tiles import span
from pdserve_kernels.interface import Batch
from pdserve_kernels.interface.recurrent import UNIT_EPS, DeltaRule, DeltaState

_UNIT_EPS = tl.constexpr(UNIT_EPS)
_TILE_HEADS, _TILE_VALUES = tl.constexpr(4), tl.constexpr(16)
_MATRIX = gl.BlockedLayout([1, 4], [4, 8], [1, 1], [1, 0])
_BY_VALUE, _BY_KEY = tl.constexpr(gl.SliceLayout(1, _MATRIX)), tl.constexpr(gl.SliceLayout(0, _MATRIX))
_BY_LANE = tl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))
_PREFETCHED = tl.constexpr(6)  # positions
_OF_A_STEP = ["row_starts", "lengths", "request_slots", "ends", "ends_stride", "heads", "lag"]
_OF_ROWS = [*_OF_A_STEP, "row_sequences", "strengths", "strengths_stride", "ring_rows"]


@triton.jit
def _locate(sequence, row_starts, lengths, request_slots):
    """A sequence's first row, first position, length and slot."""
    start, length = tl.load(row_starts + sequence), tl.load(lengths + sequence)
    first = length - (tl.load(row_starts + sequence + 1) - start)
    return start.to(tl.int64), first, length, tl.load(request_slots + sequence).to(tl.int64)


@triton.jit
def _old_end(end, first, lag):
    """A new request's slot may hold anything."""
    return tl.minimum(tl.maximum(tl.load(end), tl.maximum(first - lag, 0)), first)


@triton.jit
def _head_start(part: tl.constexpr, head, heads, group: tl.constexpr):
    """Where a head's query, key or value lies in a row, in heads."""
    return part * (heads // group) + (head if part == 2 else head // group)


@triton.jit
def _input(own, record, is_own, is_earlier, inside):
    """As the ring holds it, or will."""
    fresh = tl.load(own, inside & is_own, 0.0).to(record.dtype.element_ty).to(tl.float32)
    return fresh + tl.load(record, inside & is_earlier, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=[*_OF_ROWS, "rows"])
def delta_terms_kernel(
    qkv,
    decays,
    strengths,
    qkv_stride,
    decays_stride,
    strengths_stride,
    ring,
    slot_stride,
    head_stride,
    ring_rows,
    row_sequences,
    group: tl.constexpr,
    by_column: tl.constexpr,
    row_starts,
    lengths,
    request_slots,
    ends,
    ends_stride,
    heads,
    lag,
    width: tl.constexpr,
    columns: tl.constexpr,
    tile_width: tl.constexpr,
    terms,
    filters,
    decay_rates,
    decay_bias,
    decay_floor,
    rows,
    taps: tl.constexpr,
    chained: tl.constexpr,
):
    """`terms` has, for each sequence, `lag` lines for what it may replay and then one for each row."""
    wait_for_previous(chained)
    let_next_start(chained)
    task = tl.program_id(0)
    is_row = task < rows
    sequence = tl.where(is_row, tl.load(row_sequences + task, is_row, 0), (task - rows) // lag)
    start, first, length, slot = _locate(sequence, row_starts, lengths, request_slots)
    row = tl.where(is_row, task, start - 1 - (task - rows) % lag)
    position = first + (row - start).to(tl.int32)
    if position < _old_end(ends + slot * ends_stride, first, lag) or first == length:
        return

    head, column = span(1, _TILE_HEADS)[:, None], tl.arange(0, tile_width)[None, :]
    is_head, channel = head < heads, head * width + column
    inside = is_head & (column < width)
    records = ring + slot * slot_stride + head * head_stride
    line = terms + ((row + (sequence + 1) * lag) * heads + head) * columns
    for part in tl.static_range(3):
        x = tl.zeros([_TILE_HEADS, tile_width], tl.float32)
        for tap in tl.static_range(taps):
            at = position - (taps - 1 - tap)
            own = (
                qkv
                + (start + at - first) * qkv_stride
                + _head_start(part, head, heads, group) * width
                + column
            )
            record = records + at % ring_rows * columns + part * width + column
            weights = tl.load(filters + (part * taps + tap) * heads * width + channel, inside, 0.0)
            x += weights * _input(own, record, at >= first, (at < first) & (at >= 0), inside)
        x *= tl.sigmoid(x)
        if part < 2:
            x *= tl.rsqrt(tl.sum(x * x, 1) + _UNIT_EPS)[:, None]
        tl.store(line + part * width + column, x, inside)

    record, is_replayed = records + position % ring_rows * columns, position < first
    own = decays + row * decays_stride + (channel if by_column else channel // width)
    logits = _input(own, record + 3 * width + column, is_row, is_replayed, inside)
    logits += tl.load(decay_bias + channel, inside, 0.0)
    rate = tl.load(decay_rates + head, is_head, 0.0)
    log_decay = decay_floor * tl.sigmoid(logits * rate) if by_column else -rate * softplus(logits)
    tl.store(line + 3 * width + column, tl.exp(log_decay), inside)
    own = strengths + row * strengths_stride + head
    tl.store(
        line + 4 * width, tl.sigmoid(_input(own, record + 4 * width, is_row, is_replayed, is_head)), is_head
    )


@triton.jit
def _terms(line, key, value, width: tl.constexpr):
    """A position's query, key, value, decays and strength."""
    is_key = key < width
    return (
        tl.load(line + key, is_key, 0.0),
        tl.load(line + width + key, is_key, 0.0),
        tl.load(line + 2 * width + value, value < width, 0.0),
        tl.load(line + 3 * width + key, is_key, 0.0),
        tl.load(line + 4 * width),
    )


@triton.jit
def _prefetch(addresses):
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [addresses], tl.int32, False, 1)


@gluon.jit(do_not_specialize=_OF_A_STEP)
def delta_scan_kernel(
    terms,
    result,
    matrices,
    slot_stride,
    scale,
    row_starts,
    lengths,
    request_slots,
    ends,
    ends_stride,
    heads,
    lag,
    width: tl.constexpr,
    columns: tl.constexpr,
    tile_width: tl.constexpr,
    chained: tl.constexpr,
):
    """A matrix's rows never meet, so each warp keeps a few in registers.

    It is in Gluon only to set their layout: with 16 keys of 4 rows for each thread, the arithmetic outweighs
    the loads and the sums between threads. So prompts need no second formula, and keep decoding's bits.
    """
    wait_for_previous(chained)
    parts: tl.constexpr = (width + _TILE_VALUES - 1) // _TILE_VALUES
    sequence, head, part = tl.program_id(1), tl.program_id(0) // parts, tl.program_id(0) % parts
    start, first, length, slot = _locate(sequence, row_starts, lengths, request_slots)
    if first == length:
        return
    value = part * _TILE_VALUES + gl.arange(0, _TILE_VALUES, _BY_VALUE)
    key, lane = gl.arange(0, tile_width, _BY_KEY)[None, :], gl.arange(0, 32, _BY_LANE)
    inside = (value < width)[:, None] & (key < width)
    stored = matrices + slot * slot_stride + (head * width + value[:, None]) * width + key
    matrix = tl.load(stored, inside & (first > 0), 0.0)
    old_end, new_end = _old_end(ends + slot * ends_stride, first, lag), tl.maximum(first, length - lag)
    line = terms + ((start - first + old_end + (sequence + 1) * lag) * heads + head) * columns
    ahead = _terms(line, key, value, width)
    for position in range(old_end, length):
        if new_end == position:
            tl.store(stored, matrix, inside)
        queries, keys, values, decays, strength = ahead
        line += tl.where(position + 1 < length, heads * columns, 0)
        ahead = _terms(line, key, value, width)
        if chained:
            distance = tl.maximum(tl.minimum(length - position - 2, _PREFETCHED), 0)
            _prefetch(line + distance * heads * columns + tl.minimum(lane * 32, columns - 1))
        matrix *= decays
        matrix += (strength * (values - tl.sum(matrix * keys, 1)))[:, None] * keys
        target = result + ((start - first + position) * heads + head) * width + value
        tl.store(target, tl.sum(matrix * queries, 1) * scale, (value < width) & (first <= position))


@triton.jit(do_not_specialize=_OF_ROWS)
def delta_record_kernel(
    qkv,
    decays,
    strengths,
    qkv_stride,
    decays_stride,
    strengths_stride,
    ring,
    slot_stride,
    head_stride,
    ring_rows,
    row_sequences,
    group: tl.constexpr,
    by_column: tl.constexpr,
    row_starts,
    lengths,
    request_slots,
    ends,
    ends_stride,
    heads,
    lag,
    width: tl.constexpr,
    columns: tl.constexpr,
    tile_width: tl.constexpr,
    chained: tl.constexpr,
):
    wait_for_previous(chained)
    let_next_start(chained)
    row = tl.program_id(0).to(tl.int64)
    start, first, length, slot = _locate(tl.load(row_sequences + row), row_starts, lengths, request_slots)
    position = first + (row - start).to(tl.int32)
    if position < length - ring_rows:
        return
    head, column = span(1, _TILE_HEADS)[:, None], tl.arange(0, tile_width)[None, :]
    is_head, channel = head < heads, head * width + column
    inside = is_head & (column < width)
    record = ring + slot * slot_stride + head * head_stride + position % ring_rows * columns
    for part in tl.static_range(3):
        own = tl.load(qkv + row * qkv_stride + _head_start(part, head, heads, group) * width + column, inside)
        tl.store(record + part * width + column, own, inside)
    decay = tl.load(decays + row * decays_stride + (channel if by_column else channel // width), inside)
    tl.store(record + 3 * width + column, decay, inside)
    tl.store(record + 4 * width, tl.load(strengths + row * strengths_stride + head, is_head), is_head)
    is_last = (position == length - 1) & (tl.program_id(1) == 0)
    tl.store(ends + slot * ends_stride, tl.maximum(first, length - lag), is_last)


@dataclass(frozen=True)
class Recurrent:
    """Implements `Ops.recurrent`."""

    activation_dtype: torch.dtype

    def delta_attention(
        self, qkv: Tensor, decays: Tensor, strengths: Tensor, rule: DeltaRule, state: DeltaState, batch: Batch
    ) -> Tensor:
        (heads, width), (_, _, ring_rows, columns) = rule.decay_bias.shape, state.ring.shape
        rows, sequences, lag = len(qkv), len(batch.lengths), state.lag(rule)
        result = qkv.new_empty(rows, heads * width, dtype=self.activation_dtype)
        terms = qkv.new_empty(rows + sequences * lag, heads, columns, dtype=torch.float32)
        inputs = (
            *(qkv, decays, strengths, qkv.stride(0), decays.stride(0), strengths.stride(0)),
            *(state.ring, *state.ring.stride()[:2], ring_rows, batch.row_sequences),
            *(2 * heads // (qkv.shape[1] // width - heads), rule.decay_floor is not None),
        )
        step = (
            *(batch.row_starts, batch.lengths, batch.request_slots, state.ends, state.ends.stride(0)),
            *(heads, lag, width, columns, triton.next_power_of_2(width)),
        )
        head_tiles = triton.cdiv(heads, _TILE_HEADS.value)
        launch(
            delta_terms_kernel,
            (len(terms), head_tiles),
            *(*inputs, *step, terms, rule.filters, rule.decay_rates, rule.decay_bias),
            *(float(rule.decay_floor or 0), rows, rule.filters.shape[1]),
        )
        launch(
            delta_scan_kernel,
            (heads * triton.cdiv(width, _TILE_VALUES.value), sequences),
            *(terms, result, state.matrices, state.matrices.stride(0), width**-0.5, *step),
            num_warps=1,
            enable_fp_fusion=True,  # every position takes the same instructions
        )
        launch(delta_record_kernel, (rows, head_tiles), *inputs, *step)
        return result
