"""Computes the delta rule in three launches: all positions' terms, a scan through them, and the ending."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdserve_kernels.cuda.triton.activations import softplus
from pdserve_kernels.cuda.triton.chain import let_next_start, load_settled, wait_for_previous
from pdserve_kernels.cuda.triton.launch import launch
from pdserve_kernels.cuda.triton.recurrent.positions import locate, old_end_of
from pdserve_kernels.cuda.triton.recurrent.scan import OF_A_STEP, scan
from pdserve_kernels.cuda.triton.rowwise import normalised
from pdserve_kernels.cuda.triton.tiles import span
from pdserve_kernels.cuda.triton.waiting import bring_to_l2
from pdserve_kernels.interface import Batch
from pdserve_kernels.interface.recurrent import UNIT_EPS, DeltaRule, DeltaState, OutputGate

_UNIT_EPS = tl.constexpr(UNIT_EPS)
_TILE_HEADS = tl.constexpr(4)
_REPLAYERS = 32  # programs of a tile of heads that share the batch's replayed positions
_OF_ROWS = [*OF_A_STEP, "row_sequences", "strengths", "strengths_stride", "ring_rows"]


@triton.jit
def _head_start(part: tl.constexpr, head, heads, group: tl.constexpr):
    """Where a head's query, key or value lies in a row, in heads."""
    return part * (heads // group) + (head if part == 2 else head // group)


@triton.jit
def _input(own, record, is_own, is_earlier, inside):
    """As the ring holds it, or will."""
    fresh = tl.load(own, inside & is_own, 0.0).to(record.dtype.element_ty).to(tl.float32)
    return fresh + tl.load(record, inside & is_earlier, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=[*_OF_ROWS, "rows", "replayers"])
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
    by_column: tl.constexpr,
    terms,
    filters,
    decay_rates,
    decay_bias,
    decay_floor,
    rows,
    replayers,  # programs for each sequence
    taps: tl.constexpr,
    chained: tl.constexpr,
):
    """`terms` has, for each sequence, `lag` lines for what it may replay and then one for each row.

    A position's loads all come before its stores, so that they wait for memory together.
    """
    head, column = span(1, _TILE_HEADS)[:, None], tl.arange(0, tile_width)[None, :]
    is_head, channel = head < heads, head * width + column
    inside = is_head & (column < width)
    weights = ()
    for each in tl.static_range(3 * taps):
        weights += (tl.load(filters + each * heads * width + channel, inside, 0.0),)  # type: ignore[assignment]
    decay, is_decay = (column, inside) if by_column else (0, is_head)
    bias = tl.load(decay_bias + head * width + decay, is_decay, 0.0)
    rate = tl.load(decay_rates + head, is_head, 0.0)
    # The batch is settled. The state may not be, so before the wait it only moves to L2.
    task = tl.program_id(0)
    is_row = task < rows
    sequence = tl.where(is_row, tl.load(row_sequences + task, is_row, 0), (task - rows) // replayers)
    start, first, length, slot = locate(sequence, row_starts, lengths, request_slots)
    own_position = first + (task - start).to(tl.int32)
    records = ring + slot * slot_stride + tl.minimum(head, heads - 1) * head_stride
    if chained:  # noqa: SIM102 (the outer test is the compiler's)
        if task >= rows:
            earlier = (first + ring_rows - 1 - column // 32) % ring_rows
            bring_to_l2(records + earlier * columns + tl.minimum(column % 32 * 32, columns - 1))
            bring_to_l2(ends + slot * ends_stride + 0 * head)
    wait_for_previous(chained)
    let_next_start(chained)

    replayed = old_end_of(ends + slot * ends_stride, first, lag) + (task - rows) % replayers
    stop = tl.where(is_row, own_position + 1, tl.where(first < length, first, 0))
    for position in range(tl.where(is_row, own_position, replayed), stop, replayers):
        row, parts = start + position - first, ()
        for part in tl.static_range(3):
            x = tl.zeros([_TILE_HEADS, tile_width], tl.float32)
            for tap in tl.static_range(taps):
                at = position - (taps - 1 - tap)
                own = qkv + (start + at - first) * qkv_stride + _head_start(part, head, heads, group) * width
                record = records + at % ring_rows * columns + part * width
                taken = _input(own + column, record + column, at >= first, (at < first) & (at >= 0), inside)
                x += weights[part * taps + tap] * taken
            parts += (x * tl.sigmoid(x),)  # type: ignore[assignment]
        record, is_replayed = records + position % ring_rows * columns, position < first
        own_decay = decays + row * decays_stride + (channel if by_column else head)
        logits = _input(own_decay, record + 3 * width + decay, is_row, is_replayed, is_decay) + bias
        log_decay = decay_floor * tl.sigmoid(logits * rate) if by_column else -rate * softplus(logits)
        own_strength = strengths + row * strengths_stride + head
        strength = _input(own_strength, record + 4 * width, is_row, is_replayed, is_head)

        line = terms + ((row + (sequence + 1) * lag) * heads + head) * columns
        for part in tl.static_range(3):
            x = parts[part]
            if part < 2:
                x *= tl.rsqrt(tl.sum(x * x, 1) + _UNIT_EPS)[:, None]
            tl.store(line + part * width + column, x, inside)
        tl.store(line + 3 * width + decay, tl.exp(log_decay), is_decay)
        tl.store(line + 4 * width, tl.sigmoid(strength), is_head)


@triton.jit(do_not_specialize=_OF_ROWS)
def delta_ending_kernel(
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
    by_column: tl.constexpr,
    result,
    gates,
    gates_stride,
    norm,
    eps,
    silu: tl.constexpr,
    chained: tl.constexpr,
):
    """Writes the ring and the ends, and gates the result in place. Only that waits for the scan."""
    row = tl.program_id(0).to(tl.int64)
    start, first, length, slot = locate(tl.load(row_sequences + row), row_starts, lengths, request_slots)
    position = first + (row - start).to(tl.int32)
    head, column = span(1, _TILE_HEADS)[:, None], tl.arange(0, tile_width)[None, :]
    channel, inside = head * width + column, (head < heads) & (column < width)
    is_kept = (head < heads) & (position >= length - ring_rows)
    kept, parts = is_kept & (column < width), ()
    for part in tl.static_range(3):
        own = qkv + row * qkv_stride + _head_start(part, head, heads, group) * width + column
        parts += (load_settled(own, kept),)  # type: ignore[assignment]
    own_decay = decays + row * decays_stride + (channel if by_column else head)
    parts += (load_settled(own_decay, kept if by_column else is_kept),)  # type: ignore[assignment]
    strength = load_settled(strengths + row * strengths_stride + head, is_kept)
    if gates is not None:
        scales = tl.load(norm + column, column < width, 0.0)
        gate = load_settled(gates + row * gates_stride + channel, inside).to(tl.float32)
        opening = tl.sigmoid(gate) * gate if silu else tl.sigmoid(gate)
    wait_for_previous(chained)
    let_next_start(chained)

    if gates is not None:
        read = result + row * heads * width + channel
        tl.store(
            read, normalised(tl.load(read, inside, 0.0).to(tl.float32), scales, eps, width) * opening, inside
        )
    record = ring + slot * slot_stride + head * head_stride + position % ring_rows * columns
    for part in tl.static_range(4):
        tl.store(record + part * width + column, parts[part], kept)
    tl.store(record + 4 * width, strength, is_kept)
    is_last = (position == length - 1) & (tl.program_id(1) == 0)
    tl.store(ends + slot * ends_stride, tl.maximum(first, length - lag), is_last)


@dataclass(frozen=True)
class Recurrent:
    """Implements `Ops.recurrent`."""

    activation_dtype: torch.dtype

    def delta_attention(
        self,
        qkv: Tensor,
        decays: Tensor,
        strengths: Tensor,
        rule: DeltaRule,
        state: DeltaState,
        batch: Batch,
        gate: OutputGate | None = None,
    ) -> Tensor:
        (heads, width), (_, _, ring_rows, columns) = rule.decay_bias.shape, state.ring.shape
        rows, sequences, lag = len(qkv), len(batch.lengths), state.lag(rule)
        result = qkv.new_empty(rows, heads * width, dtype=self.activation_dtype)
        if not rows:
            return result
        terms = qkv.new_empty(rows + sequences * lag, heads, columns, dtype=torch.float32)
        by_column = rule.decay_floor is not None
        inputs = (
            *(qkv, decays, strengths, qkv.stride(0), decays.stride(0), strengths.stride(0)),
            *(state.ring, *state.ring.stride()[:2], ring_rows, batch.row_sequences),
            2 * heads // (qkv.shape[1] // width - heads),
        )
        step = (
            *(batch.row_starts, batch.lengths, batch.request_slots, state.ends, state.ends.stride(0)),
            *(heads, lag, width, columns, triton.next_power_of_2(width), by_column),
        )
        head_tiles, replayers = triton.cdiv(heads, _TILE_HEADS.value), min(lag, -(-_REPLAYERS // sequences))
        launch(
            delta_terms_kernel,
            (rows + sequences * replayers, head_tiles),
            *(*inputs, *step, terms, rule.filters, rule.decay_rates, rule.decay_bias),
            *(float(rule.decay_floor or 0), rows, replayers, rule.filters.shape[1]),
        )
        scan(terms, result, state.matrices, sequences, step, by_column=by_column)
        gating = (
            (None, 0, None, 0.0, False)
            if gate is None
            else (gate.gates, gate.gates.stride(0), gate.norm.weight, float(gate.norm.eps), gate.silu)
        )
        launch(delta_ending_kernel, (rows, head_tiles), *inputs, *step, result, *gating)
        return result
