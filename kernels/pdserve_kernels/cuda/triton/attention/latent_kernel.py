"""Multi-head latent attention's kernel for any GPU, and the parts that Hopper's shares.

A *line* is one head of one row. Lines form the rows of the products, and share each cached row, which is
read once to be both key and value. A sequence's lines fill the tiles across the ends of its rows, unless each
row has chosen its own positions.
"""

import triton
import triton.language as tl

from pdserve_kernels.cuda.triton.attention.softmax import add_keys
from pdserve_kernels.cuda.triton.attention.splits import LEAST_PEAK, keys_of, segments_in, store_part
from pdserve_kernels.cuda.triton.chain import wait_for_previous

CHANGING = [
    *("chosen", "positions", "row_sequences", "page_table", "table_stride", "chosen_stride"),
    *("choices", "rows", "heads", "head_tiles", "segments"),
]
LEAST_SEGMENT = tl.constexpr(2048)  # this kernel stores every part, so it has few


@triton.jit
def end_of_choices(choices, count, lane):
    """A short context fills few of a row's choices, and then need not pay for the rest."""
    ends = lane * 0
    for first in range(0, count, lane.shape[0]):
        place = first + lane
        ends = tl.where(tl.load(choices + place, place < count, -1) >= 0, place + 1, ends)
    return tl.max(ends)


@triton.jit
def find_lines(leader, line, batch):
    """Their rows and heads."""
    return leader + line // batch[3], (line % batch[3]).to(tl.int64)


@triton.jit
def plan_tile(batch, lane, chosen, chosen_stride, choices, choice_lane):
    """Whether this program has work, and its lines and keys."""
    positions, row_sequences, rows, heads, head_tiles = batch
    tile_lines: tl.constexpr = lane.shape[0]
    # A chunk's last rows have the most keys, so they start first. Of rows that share a tile, the first works.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    leader = (program // head_tiles).to(tl.int64)
    start = program % head_tiles * tile_lines  # of the tile, counted from the leader's first line
    if chosen is None:
        start -= program // head_tiles % tile_lines * heads % tile_lines
    first_line, sequence = tl.maximum(start, 0), tl.load(row_sequences + leader)
    leads = (first_line < heads) & (tl.load(row_sequences + leader - 1, start < 0, -1) != sequence)
    row = find_lines(leader, first_line + lane, batch)[0]
    in_tile = (first_line + lane < start + tile_lines) & (row < (rows if chosen is None else leader + 1))
    lines = tl.min(tl.where(tl.load(row_sequences + row, in_tile, -1) == sequence, tile_lines, lane))
    last = tl.max(tl.load(positions + row, lane < lines, -1))

    length = (
        last + 1 if chosen is None else end_of_choices(chosen + leader * chosen_stride, choices, choice_lane)
    )
    return leads, leader, sequence.to(tl.int64), first_line, lines, last, length


@triton.jit
def line_starts(source, line):
    values, stride, head_stride = source
    return (values + line[0] * stride + line[1] * head_stride)[:, None]


@triton.jit
def load_lines(source, line, is_line, column, width):
    return tl.load(line_starts(source, line) + column, is_line[:, None] & (column < width), 0.0)


@triton.jit
def find_keys(key, stop, last, chosen, paged, page_rows: tl.constexpr, width: tl.constexpr):
    """Their positions, whether they exist, and where their rows start."""
    cache, page_stride, pages = paged
    is_key = key < stop
    if chosen is not None:
        key = tl.load(chosen + key, is_key, -1)
        is_key = (key >= 0) & (key <= last)
    page = tl.load(pages + key // page_rows, is_key, 0).to(tl.int64)
    return key, is_key, (cache + page * page_stride + key % page_rows * width)[:, None]


@triton.jit(do_not_specialize=CHANGING)
def latent_attention_kernel(
    folded,
    tails,
    cache,
    chosen,
    parts,
    sums,
    counts,
    segments,
    positions,
    row_sequences,
    page_table,
    folded_stride,
    folded_head_stride,
    tail_stride,
    tail_head_stride,
    page_stride,
    table_stride,
    chosen_stride,
    choices,
    rows,
    heads,
    head_tiles,  # the most tiles that a row has lines in
    scale,  # includes log2(e)
    page_rows: tl.constexpr,
    latent: tl.constexpr,
    tail: tl.constexpr,
    tile_lines: tl.constexpr,
    tile_keys: tl.constexpr,
    tile_latent: tl.constexpr,
    tile_tail: tl.constexpr,
    chained: tl.constexpr,
):
    wait_for_previous(chained)
    batch, lane = (positions, row_sequences, rows, heads, head_tiles), tl.arange(0, tile_lines)
    plan = plan_tile(batch, lane, chosen, chosen_stride, choices, tl.arange(0, 1024))
    works, leader, sequence, first_line, lines, last, length = plan
    segment, count = tl.program_id(1), segments_in(length, LEAST_SEGMENT)
    if ~works | (segment >= count):
        return
    if chosen is not None:
        chosen += leader * chosen_stride
    line, is_line = find_lines(leader, first_line + lane, batch), lane < lines
    position = tl.load(positions + line[0], is_line, -1)
    column, tail_column = tl.arange(0, tile_latent)[None, :], tl.arange(0, tile_tail)[None, :]
    query = load_lines((folded, folded_stride, folded_head_stride), line, is_line, column, latent)
    query_tail = load_lines((tails, tail_stride, tail_head_stride), line, is_line, tail_column, tail)
    paged = (cache, page_stride, page_table + sequence * table_stride)
    start, stop = keys_of(segment, length, LEAST_SEGMENT)
    peak, total = tl.full([tile_lines], LEAST_PEAK, tl.float32), tl.zeros([tile_lines], tl.float32)
    mixed = tl.zeros([tile_lines, tile_latent], tl.float32)
    for first in tl.range(start, stop, tile_keys, disable_licm=True):
        key, is_key, cached = find_keys(
            first + tl.arange(0, tile_keys), stop, last, chosen, paged, page_rows, latent + tail
        )
        values = tl.load(cached + column, is_key[:, None] & (column < latent), 0.0).to(query.dtype)
        key_tails = tl.load(cached + latent + tail_column, is_key[:, None] & (tail_column < tail), 0.0)
        scores = tl.dot(query_tail, tl.trans(key_tails.to(query.dtype)), input_precision="tf32x3")
        scores = tl.dot(query, tl.trans(values), scores, input_precision="tf32x3")
        # A segment ends with a tile or with the last row's keys, so no position lies beyond `stop`.
        is_seen = key[None, :] <= position[:, None] if chosen is None else is_key[None, :]
        peak, total, mixed = add_keys(
            tl.where(is_seen, scores, -float("inf")), scale, values, peak, total, mixed
        )
    store_part(
        (parts, sums, counts, segments), segment, count, leader * heads + first_line + lane, is_line,
        tl.arange(0, tile_latent), latent, peak, total, mixed,
    )  # fmt: skip
