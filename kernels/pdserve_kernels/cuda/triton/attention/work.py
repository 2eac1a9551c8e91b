"""Lists the work of a step's paged attention on the device, once for all layers.

A *line* is one query head of one row. The lines of a sequence that share a KV head are the rows of a matrix
product, so each key is read once for all of them. An *item* is a tile of lines and a range of segments.

- A *short* sequence has one tile. If it holds a large share of the step's keys it is *split*: each of its
  segments is an item, which leaves a part for the merge.
- A *long* sequence, a chunk of a prompt, has an item for each tile.

A list begins with its length, and has its dearest items first.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pdserve_kernels.cuda.triton.attention.softmax import (
    Spacing,
    segment_count,
    segment_start,
    visible_keys,
)
from pdserve_kernels.cuda.triton.launch import launch
from pdserve_kernels.interface import Batch

FIELDS = tl.constexpr(8)
_AT_ONCE = tl.constexpr(256)
_ENOUGH_JOBS = 1024  # several for each program that is resident
_LEAST_REST = 128  # keys past the first segment; a second program would cost more than fewer
_MOST_PART_ROWS = 512  # bounds the memory of the parts; sequences beyond it stay whole


class Work(NamedTuple):
    short_items: Tensor
    long_items: Tensor
    merges: Tensor
    most_parts: int
    most_segments: int
    spacing: Spacing


@triton.jit
def _write(items, index, wanted, fields):
    for field in tl.static_range(FIELDS):
        tl.store(items + (1 + index) * FIELDS + field, fields[field], wanted)


@triton.jit
def read_item(items, index):
    """Sequence, its first row, rows and length; first line; segments from and to; first part row, or -1."""
    item = items + (1 + index) * FIELDS
    return (
        tl.load(item), tl.load(item + 1), tl.load(item + 2), tl.load(item + 3),
        tl.load(item + 4), tl.load(item + 5), tl.load(item + 6), tl.load(item + 7),
    )  # fmt: skip


@triton.jit
def turn(number):
    """This program's job in a round. Every other round runs backwards, which evens out a sorted list."""
    program, programs = tl.program_id(0), tl.num_programs(0)
    return number * programs + program + number % 2 * (programs - 1 - 2 * program)


@triton.jit
def turns(jobs):
    rounds = jobs // tl.num_programs(0)
    return rounds + (turn(rounds) < jobs).to(tl.int32)


@triton.jit
def _sequences(first, row_starts, lengths, sequences):
    sequence = first + tl.arange(0, _AT_ONCE)
    is_real = sequence < sequences
    first_row = tl.load(row_starts + sequence, is_real, 0)
    rows = tl.load(row_starts + sequence + 1, is_real, 0) - first_row
    return sequence, first_row, rows, tl.load(lengths + sequence, is_real, 0)


@triton.jit
def _segments_for(length, most_segments, spacing):
    count = tl.zeros_like(length)
    for segment in range(most_segments):
        count += (segment_start(segment, spacing) < length).to(tl.int32)
    return count


@triton.jit
def _places(wanted, count):
    """Gives the wanted ones consecutive places after `count`, and returns the new count."""
    ones = wanted.to(tl.int32)
    return count + tl.cumsum(ones, 0) - ones, count + tl.sum(ones)


@triton.jit
def _splits(rows, length, taken, short_rows, share, most_parts):
    """Which sequences are split, the first part row of each, and the part rows asked for so far."""
    asked = tl.where((rows <= short_rows) & (length > share), rows, 0)
    ends = taken + tl.cumsum(asked, 0)
    return (asked > 0) & (ends <= most_parts), ends - asked, taken + tl.sum(asked)


@triton.jit(
    do_not_specialize=[
        *("row_starts", "lengths", "sequences", "group", "short_rows"),
        *("long_lines", "shares", "most_parts", "most_segments", "places"),
    ]
)
def attention_work_kernel(
    short_items,
    long_items,
    merges,  # [1 + part rows, 2]: the length, then each part row's row and segments
    row_starts,
    lengths,
    sequences,
    group,
    short_rows,
    long_lines,
    shares,  # a sequence is split if it has more than one such share of the keys
    most_parts,
    most_segments,
    least_split,
    places,  # sequences whose programs are all resident at once
    spacing: tl.constexpr,
):
    keys, longest, count = tl.zeros([], tl.int64), 0, 0
    for first in range(0, sequences, _AT_ONCE):
        _, _, rows, length = _sequences(first, row_starts, lengths, sequences)
        length = tl.where((rows > 0) & (rows <= short_rows), length, 0)
        keys, longest = keys + tl.sum(length.to(tl.int64)), tl.maximum(longest, tl.max(length))
        count += tl.sum((length > 0).to(tl.int32))
    share = tl.maximum(tl.cdiv(keys, shares).to(tl.int32), least_split)
    # Whole sequences that fill the GPU once, and about evenly, gain nothing from being split.
    share = tl.where(
        (count <= places) & (tl.cast(longest, tl.int64) * places * 2 <= 3 * keys), longest, share
    )
    split_segments = _segments_for(tl.where(longest > share, longest, 0), most_segments, spacing)

    short_count = 0
    for back in range(split_segments):
        segment, taken = split_segments - 1 - back, 0
        for first in range(0, sequences, _AT_ONCE):
            sequence, first_row, rows, length = _sequences(first, row_starts, lengths, sequences)
            is_split, part_row, taken = _splits(rows, length, taken, short_rows, share, most_parts)
            wanted = is_split & (segment_start(segment, spacing) < length)
            place, short_count = _places(wanted, short_count)
            fields = (sequence, first_row, rows, length, 0, segment, segment + 1, part_row)
            _write(short_items, place, wanted, fields)

    long_count, parts, taken = 0, 0, 0
    for first in range(0, sequences, _AT_ONCE):
        sequence, first_row, rows, length = _sequences(first, row_starts, lengths, sequences)
        segments = _segments_for(length, most_segments, spacing)
        is_split, part_row, taken = _splits(rows, length, taken, short_rows, share, most_parts)
        parts += tl.sum(tl.where(is_split, rows, 0))
        for step in range(short_rows):
            merge = merges + (1 + part_row + step) * 2
            tl.store(merge, first_row + step, is_split & (step < rows))
            tl.store(merge + 1, segments, is_split & (step < rows))

        is_whole = (rows > 0) & (rows <= short_rows) & ~is_split
        place, short_count = _places(is_whole, short_count)
        _write(short_items, place, is_whole, (sequence, first_row, rows, length, 0, 0, segments, -1))

        tiles = tl.where(rows > short_rows, tl.cdiv(rows * group, long_lines), 0)
        ends = long_count + tl.cumsum(tiles, 0)
        long_count += tl.sum(tiles)
        for tile in range(tl.max(tiles)):  # a causal chunk's last tiles have the most keys
            fields = (sequence, first_row, rows, length, tile * long_lines, 0, segments, -1)
            _write(long_items, ends - 1 - tile, tile < tiles, fields)
    tl.store(short_items, short_count)
    tl.store(long_items, long_count)
    tl.store(merges, parts)


@triton.jit
def keys_of_tile(rows, length, first_line, tile_lines, group, window, causal, anchored):
    """Some line of the tile sees keys in `[start, stop)`, and all see those in `[common, uncommon)`."""
    first_step, last_step = first_line // group, tl.minimum((first_line + tile_lines - 1) // group, rows - 1)
    start, uncommon = visible_keys(first_step, length - rows, length, window, causal, anchored)
    common, stop = visible_keys(last_step, length - rows, length, window, causal, anchored)
    return start, stop, common, uncommon


@triton.jit
def keys_of_segment(segment, start, stop, spacing: tl.constexpr, tile_keys: tl.constexpr):
    """The part of `[start, stop)` in a segment, from the start of a tile."""
    low = tl.maximum(segment_start(segment, spacing), start // tile_keys * tile_keys)
    return low, tl.minimum(segment_start(segment + 1, spacing), stop)


def _spacing(kv_heads: int, head_dim: int) -> Spacing:
    """Fewer heads need more segments to fill the GPU, and a program takes long over wide ones."""
    if kv_heads >= 8:
        return Spacing(512, 4)
    return Spacing(128 if head_dim >= 256 else 512, 8)


def list_work(
    batch: Batch,
    kv_heads: int,
    group: int,
    head_dim: int,
    page_tokens: int,
    short_lines: int,
    long_lines: int,
    window: int,
    programs: int,
) -> Work:
    """Each list has room for the most that a batch of this shape could need."""
    rows, (sequences, table_width) = len(batch.positions), batch.page_table.shape
    short_rows = min(short_lines // group, batch.most_rows)
    spacing = _spacing(kv_heads, head_dim)
    least_split = spacing.least + _LEAST_REST
    most_segments = segment_count(table_width * page_tokens, spacing)
    shares = max(1, _ENOUGH_JOBS // kv_heads)
    most_split = min(sequences, shares) if most_segments > 1 and window > least_split else 0
    most_parts = min(rows, most_split * short_rows, _MOST_PART_ROWS)
    most_short = sequences + most_split * (most_segments - 1) if short_rows else 0
    most_long = rows * group // long_lines + sequences if batch.most_rows > short_rows else 0
    short, long = (batch.lengths.new_empty(1 + count, FIELDS.value) for count in (most_short, most_long))
    merges = batch.lengths.new_empty(1 + most_parts, 2)
    launch(
        attention_work_kernel,
        (1,),
        *(short, long, merges, batch.row_starts, batch.lengths, sequences, group, short_rows),
        *(long_lines, shares, most_parts, most_segments, least_split, programs // kv_heads, spacing),
    )
    return Work(short, long, merges, most_parts, most_segments, spacing)
