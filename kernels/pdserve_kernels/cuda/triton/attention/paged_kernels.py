"""Paged attention for any GPU, head size and page size, and the merge of split sequences."""

import triton
import triton.language as tl

from pdserve_kernels.cuda.triton.attention.softmax import finish, fold, visible_keys, weigh, with_sink
from pdserve_kernels.cuda.triton.attention.work import keys_of_segment, keys_of_tile, read_item, turn, turns
from pdserve_kernels.cuda.triton.chain import let_next_start, wait_for_previous
from pdserve_kernels.cuda.triton.e4m3 import load_floats

_FEW_JOBS = tl.constexpr(32)
CHANGING = ["page_table", "table_stride", "most_segments", "window", "causal", "anchored"]


@triton.jit
def store_lines(outputs, state, line, column, item, kv_head, kv_heads, group, head_dim):
    """Writes finished lines to the result, or else one segment's state to its part.

    The sinks, if there are any, are the last of the `outputs`.
    """
    result, parts, part_sums, most_segments = outputs[0], outputs[1], outputs[2], outputs[3]
    peak, total, mixed = state
    _, first_row, rows, _, _, segment, _, part_row = item
    is_line = line < rows * group
    inside = is_line[:, None] & (column < head_dim)
    offset = (line // group * kv_heads + kv_head) * group + line % group
    if len(outputs) == 5:
        sink = tl.load(outputs[4] + kv_head * group + line % group)
        total = tl.where(part_row < 0, with_sink(peak, total, sink), total)
    if part_row < 0:
        place = first_row.to(tl.int64) * kv_heads * group + offset
        tl.store(result + place[:, None] * head_dim + column, finish(total, mixed), inside)
    else:
        place = (part_row.to(tl.int64) * kv_heads * group + offset) * most_segments + segment
        tl.store(parts + place[:, None] * head_dim + column, mixed, inside)
        tl.store(part_sums + place * 2, peak, is_line)
        tl.store(part_sums + place * 2 + 1, total, is_line)


@triton.jit
def make_way(items, kv_heads, head_dim: tl.constexpr, chained: tl.constexpr):
    """Few jobs leave most multiprocessors idle, where the next product can fetch its weights meanwhile."""
    if chained and head_dim != 128:  # noqa: SIM102 (the outer test is the compiler's)
        if tl.load(items) * kv_heads <= _FEW_JOBS:
            let_next_start(chained)


@triton.jit
def load_queries(queries, query_stride, line, column, first_row, rows, kv_head, group, head_dim):
    place = (first_row + line // group).to(tl.int64) * query_stride + (
        kv_head * group + line % group
    ) * head_dim
    return tl.load(
        queries + place[:, None] + column, (line < rows * group)[:, None] & (column < head_dim), 0.0
    )


@triton.jit(do_not_specialize=CHANGING)
def attention_kernel(
    queries,
    keys,
    values,
    result,
    parts,  # float32 [part rows * heads, segments, head_dim]
    part_sums,  # float32 [part rows * heads, segments, 2]: peak and total
    items,
    sinks,
    staged_keys,  # with these, the cache is a ring, and the page table has only each sequence's slot
    staged_values,
    page_table,
    query_stride,
    page_stride,
    table_stride,
    most_segments,
    scale,  # includes log2(e)
    window,
    causal,
    anchored,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    page_tokens: tl.constexpr,
    head_dim: tl.constexpr,
    spacing: tl.constexpr,
    tile_lines: tl.constexpr,
    tile_keys: tl.constexpr,
    tile_dim: tl.constexpr,
    chained: tl.constexpr,
):
    wait_for_previous(chained)
    make_way(items, kv_heads, head_dim, chained)
    column = tl.arange(0, tile_dim)[None, :]
    for number in range(turns(tl.load(items) * kv_heads)):
        item, kv_head = read_item(items, turn(number) // kv_heads), turn(number) % kv_heads
        sequence, first_row, rows, length, first_line, first_segment, stop_segment, _ = item
        line = first_line + tl.arange(0, tile_lines)
        query = load_queries(queries, query_stride, line, column, first_row, rows, kv_head, group, head_dim)
        lowest, beyond = visible_keys(line // group, length - rows, length, window, causal, anchored)
        seen = keys_of_tile(rows, length, first_line, tile_lines, group, window, causal, anchored)
        pages = page_table + sequence.to(tl.int64) * table_stride

        no_peak, no_total = (
            tl.full([tile_lines], -float("inf"), tl.float32),
            tl.zeros([tile_lines], tl.float32),
        )
        peak, total, mixed = no_peak, no_total, tl.zeros([tile_lines, tile_dim], tl.float32)
        for segment in range(first_segment, stop_segment):
            low, high = keys_of_segment(segment, seen[0], seen[1], spacing, tile_keys)
            part_peak, part_total, part = no_peak, no_total, tl.zeros([tile_lines, tile_dim], tl.float32)
            for first_key in range(low, high, tile_keys):
                key = first_key + tl.arange(0, tile_keys)
                is_wanted = (key >= seen[0]) & (key < high)  # the rest may hold NaN
                if staged_keys is not None:
                    page, within = tl.load(pages).to(tl.int64), key % page_tokens
                elif page_tokens % tile_keys == 0:
                    page = tl.load(pages + first_key // page_tokens).to(tl.int64)
                    within = first_key % page_tokens + tl.arange(0, tile_keys)
                else:
                    page, within = (
                        tl.load(pages + key // page_tokens, is_wanted, 0).to(tl.int64),
                        key % page_tokens,
                    )
                place = page * page_stride + (kv_head * page_tokens + within) * head_dim
                key_starts, value_starts = keys + place, values + place
                if staged_keys is not None:
                    step = key - (length - rows)
                    own = ((first_row + step).to(tl.int64) * kv_heads + kv_head) * head_dim
                    key_starts = tl.where(step < 0, key_starts, staged_keys + own)
                    value_starts = tl.where(step < 0, value_starts, staged_values + own)
                inside = is_wanted[:, None] & (column < head_dim)
                key_rows = load_floats(key_starts[:, None] + column, inside).to(query.dtype)
                scores = tl.dot(query, key_rows.T, input_precision="tf32x3")
                is_seen = (key[None, :] >= lowest[:, None]) & (key[None, :] < beyond[:, None])
                scores = tl.where(is_seen, scores, -float("inf"))
                weights, decay, part_peak, part_total = weigh(scores, scale, part_peak, part_total)
                value_rows = load_floats(value_starts[:, None] + column, inside).to(query.dtype)
                part = tl.dot(
                    weights.to(query.dtype), value_rows, part * decay[:, None], input_precision="tf32x3"
                )
            peak, total, mixed = fold(peak, total, mixed, part_peak, part_total, part)
        if sinks is None:
            outputs = (result, parts, part_sums, most_segments)
        else:
            outputs = (result, parts, part_sums, most_segments, sinks)  # type: ignore[assignment]
        store_lines(outputs, (peak, total, mixed), line, column, item, kv_head, kv_heads, group, head_dim)


@triton.jit(do_not_specialize=["most_segments"])
def merge_segments_kernel(
    parts,
    part_sums,
    result,
    merges,
    sinks,
    most_segments,
    heads: tl.constexpr,
    head_dim: tl.constexpr,
    tile_heads: tl.constexpr,
    tile_dim: tl.constexpr,
    chained: tl.constexpr,
):
    let_next_start(chained)
    wait_for_previous(chained)
    head_tiles, column = tl.cdiv(heads, tile_heads), tl.arange(0, tile_dim)[None, :]
    for job in tl.range(tl.program_id(0), tl.load(merges) * head_tiles, tl.num_programs(0), num_stages=1):
        part_row, head = job // head_tiles, job % head_tiles * tile_heads + tl.arange(0, tile_heads)
        row, segments = tl.load(merges + (1 + part_row) * 2), tl.load(merges + (1 + part_row) * 2 + 1)
        inside = (head < heads)[:, None] & (column < head_dim)
        first = (tl.cast(part_row, tl.int64) * heads + head) * most_segments
        peak, total = tl.full([tile_heads], -float("inf"), tl.float32), tl.zeros([tile_heads], tl.float32)
        mixed = tl.zeros([tile_heads, tile_dim], tl.float32)
        for segment in tl.range(segments, num_stages=6):
            part = tl.load(parts + (first + segment)[:, None] * head_dim + column, inside, 0.0)
            part_peak = tl.load(part_sums + (first + segment) * 2, head < heads, 0.0)
            part_total = tl.load(part_sums + (first + segment) * 2 + 1, head < heads, 0.0)
            peak, total, mixed = fold(peak, total, mixed, part_peak, part_total, part)
        if sinks is not None:
            total = with_sink(peak, total, tl.load(sinks + head, head < heads, 0.0))
        place = (row.to(tl.int64) * heads + head)[:, None] * head_dim + column
        tl.store(result + place, finish(total, mixed), inside)
