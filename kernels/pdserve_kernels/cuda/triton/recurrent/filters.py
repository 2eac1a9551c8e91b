"""Prepares each row for the delta rule: its filtered query, key and value, its decays and its strength."""

import triton
import triton.language as tl

from pdserve_kernels.cuda.triton.activations import softplus
from pdserve_kernels.cuda.triton.chain import let_next_start, wait_for_previous
from pdserve_kernels.cuda.triton.recurrent.positions import OF_A_STEP, locate
from pdserve_kernels.interface.recurrent import DECAYS_AFTER_STRENGTH, LEAST_LOG_DECAY, UNIT_EPS

LOG2_E = tl.constexpr(1.4426950408889634)
DECAYS = tl.constexpr(DECAYS_AFTER_STRENGTH)
_LEAST_LOG_DECAY = tl.constexpr(LEAST_LOG_DECAY)
_UNIT_EPS = tl.constexpr(UNIT_EPS)


@triton.jit
def sigmoid(x):
    """Takes half of the instructions of a division."""
    root = tl.rsqrt(1 + tl.exp2(x * -LOG2_E))
    return root * root


@triton.jit
def _as_recorded(own, record, is_own, inside):
    """Loads a step's own values as a ring will hold them, and earlier ones from that ring."""
    if own.dtype == record.dtype:
        return tl.load(tl.where(is_own, own, record), inside, 0.0)
    else:  # noqa: RET505 (Triton compiles what follows a return)
        fresh = tl.load(own, inside & is_own, 0.0).to(record.dtype.element_ty)
        return tl.where(is_own, fresh, tl.load(record, inside & ~is_own, 0.0))


@triton.jit
def _place(row, row_sequences, row_starts, lengths, request_slots):
    start, first, _, slot = locate(tl.load(row_sequences + row), row_starts, lengths, request_slots)
    return first + (row - start).to(tl.int32), first, slot


@triton.jit
def _filter(
    qkv, inputs, filters, result, batch, rows, unit, column, shape: tl.constexpr, chained: tl.constexpr
):
    """A *unit* is one head's query, key or value."""
    heads: tl.constexpr = shape[0]
    key_heads: tl.constexpr = shape[1]
    width: tl.constexpr = shape[2]
    taps: tl.constexpr = shape[3]
    units, part = 2 * key_heads + heads, tl.minimum(unit // key_heads, 2)
    head = (unit - part * key_heads) * tl.where(part < 2, heads // key_heads, 1)
    inside, weights = (unit < units) & (column < width), ()
    for tap in tl.static_range(taps):
        own_filters = filters + ((part * taps + tap) * heads + head) * width
        weights += (tl.load(own_filters + column, inside, 0.0),)  # type: ignore[assignment]
    ahead = _place(rows[0], *batch)  # the batch is settled
    wait_for_previous(chained)
    let_next_start(chained)
    for row in range(rows[0], rows[1]):
        position, first, slot = ahead
        records = inputs[0] + slot * inputs[1] + (head * inputs[2] + part * width + column)
        x = tl.zeros(inside.shape, tl.float32)
        for tap in tl.static_range(taps):
            at, own = position - (taps - 1 - tap), qkv[0] + (row - (taps - 1 - tap)) * qkv[1]
            record = records + at % shape[4] * (3 * width)
            taken = _as_recorded(own + (unit * width + column), record, at >= first, inside & (at >= 0))
            x = tl.fma(weights[tap], taken.to(tl.float32), x)
        if row + 1 < rows[1]:
            ahead = _place(row + 1, *batch)
        x *= sigmoid(x)
        x *= tl.where(part < 2, tl.rsqrt(tl.sum(x * x, 1) + _UNIT_EPS)[:, None], 1.0)
        tl.store(result + row * units * width + (unit * width + column), x, inside)


@triton.jit
def _gate(decays, strengths, rule, result, rows, head, column, shape: tl.constexpr, chained: tl.constexpr):
    """Writes what follows a key and a value in the ring."""
    heads: tl.constexpr = shape[0]
    width: tl.constexpr = shape[2]
    by_column: tl.constexpr = shape[5]
    kind: tl.constexpr = result.dtype.element_ty
    decay, is_decay = (column, (head < heads) & (column < width)) if by_column else (0, head < heads)
    rate, bias = tl.load(rule[0] + head, head < heads), tl.load(rule[1] + head * width + decay, is_decay)
    wait_for_previous(chained)
    let_next_start(chained)
    for row in range(rows[0], rows[1]):
        logits = tl.load(
            decays[0] + row * decays[1] + (head * width + decay if by_column else head), is_decay
        )
        strength = tl.load(strengths[0] + row * strengths[1] + head, head < heads).to(kind).to(tl.float32)
        logits = logits.to(kind).to(tl.float32) + bias
        logs = rule[2] * sigmoid(logits * rate) if by_column else -rate * softplus(logits)
        gates = result + (row * heads + head) * (2 * DECAYS + width * by_column)
        tl.store(gates, sigmoid(strength), head < heads)
        tl.store(gates + DECAYS + decay, tl.where(logs < _LEAST_LOG_DECAY, _LEAST_LOG_DECAY, logs), is_decay)


@triton.jit(do_not_specialize=[*OF_A_STEP, "row_sequences", "strengths", "strengths_stride", "rows", "run"])
def delta_filters_kernel(
    qkv,  # with the stride of its rows, as are the decays
    decays,
    strengths,
    strengths_stride,
    inputs,  # the ring, with the strides of its slots and heads
    filters,
    rule,  # the decays' rates, bias and floor
    filtered,
    gates,
    row_sequences,
    row_starts,
    lengths,
    request_slots,
    rows,
    run,  # rows of a program
    heads: tl.constexpr,
    key_heads: tl.constexpr,
    width: tl.constexpr,
    taps: tl.constexpr,
    ring_rows: tl.constexpr,
    by_column: tl.constexpr,
    tile_heads: tl.constexpr,
    tile_width: tl.constexpr,
    chained: tl.constexpr,
):
    shape: tl.constexpr = (heads, key_heads, width, taps, ring_rows, by_column)
    tile, first = tl.program_id(1) - tl.cdiv(heads, tile_heads), tl.program_id(0).to(tl.int64) * run
    own_rows = (first, tl.minimum(first + run, rows))
    head, column = tl.arange(0, tile_heads)[:, None], tl.arange(0, tile_width)[None, :]
    if tile < 0:
        head += tl.program_id(1) * tile_heads
        _gate(decays, (strengths, strengths_stride), rule, gates, own_rows, head, column, shape, chained)
    else:
        batch = (row_sequences, row_starts, lengths, request_slots)
        _filter(
            qkv, inputs, filters, filtered, batch, own_rows, tile * tile_heads + head, column, shape, chained
        )
