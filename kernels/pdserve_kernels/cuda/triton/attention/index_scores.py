"""The indexer's scores for any GPU, as the integers of `order_of`, and the parts that Hopper's shares.

A *line* is one head of one row. The rows of a tile that belong to one sequence share each key, and the
grid's second axis splits the context.
"""

import triton
import triton.language as tl

from pdserve_kernels.cuda.triton.chain import wait_for_previous
from pdserve_kernels.cuda.triton.formats import load_rows
from pdserve_kernels.cuda.triton.sort_keys import order_of

CHANGING = [
    *("head_weights", "within", "positions", "row_sequences", "page_table", "table_stride"),
    *("weight_stride", "rows", "ratio", "least", "most", "candidates"),
]


@triton.jit
def visible_places(visible, candidates, block):
    """How many scores a row with candidates has. Its last candidate is its newest block."""
    return visible - tl.maximum(tl.cdiv(visible, block) - candidates, 0) * block


@triton.jit
def first_row_of(tile_rows: tl.constexpr):
    """A chunk's last rows have the most keys, so they start first."""
    return (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64) * tile_rows


@triton.jit
def scored_rows(row, rows, positions, row_sequences, ratio, least, most):
    """The entries that these rows see, and their sequences, with -1 for a row that is not to be scored."""
    visible = (tl.load(positions + row, row < rows, -1) + 1) // ratio
    sequences = tl.load(row_sequences + row, row < rows, -1)
    return visible, tl.where((visible > least) & (visible <= most), sequences, -1)


@triton.jit
def own_places(visible, within, candidates, block: tl.constexpr, tile_keys: tl.constexpr):
    """The start and the end of this program's share."""
    places = visible if within is None else visible_places(visible, candidates, block)
    share = tl.cdiv(places, tl.num_programs(1) * tile_keys) * tile_keys
    return tl.program_id(1) * share, tl.minimum((tl.program_id(1) + 1) * share, places)


@triton.jit
def entries_at(place, stop, within, block: tl.constexpr):
    if within is not None:
        place = tl.load(within + place // block, place < stop, 0) * block + place % block
    return place


@triton.jit(do_not_specialize=[*CHANGING, "page_rows"])
def index_scores_kernel(
    queries,
    head_weights,
    keys,
    within,  # with it, a row's scores are those of its candidates, in their order
    scores,
    positions,
    row_sequences,
    page_table,
    score_stride,
    table_stride,
    page_stride,
    weight_stride,
    rows,
    heads,
    ratio,
    least,  # it scores the rows that see more entries than this,
    most,  # and at most so many
    candidates,
    page_rows,  # not a constant, or Triton would take a remainder by it to be more aligned than it is
    layout: tl.constexpr,
    block: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_heads: tl.constexpr,
    tile_keys: tl.constexpr,
    chained: tl.constexpr,
):
    wait_for_previous(chained)
    first_row = first_row_of(tile_rows)
    row = first_row + tl.arange(0, tile_rows)
    visible, sequences = scored_rows(row, rows, positions, row_sequences, ratio, least, most)
    sequence = tl.max(sequences)
    if (sequence < 0) | (tl.program_id(1) * tile_keys >= tl.max(visible)):
        return

    line = tl.arange(0, tile_rows * tile_heads)
    line_row, head = first_row + line // tile_heads, line % tile_heads
    is_line = (line_row < rows) & (head < heads)
    query = load_rows(queries + (line_row * heads + head) * layout.row_bytes, is_line, layout)
    # bfloat16 holds the values of every narrower format exactly.
    query = tl.trans(query.to(tl.float32 if layout.element == "float32" else tl.bfloat16))
    weights = tl.load(head_weights + line_row * weight_stride + head, is_line, 0.0)[None, :]
    if within is not None:
        within += first_row * candidates
    while sequence >= 0:
        is_row, pages = sequences == sequence, page_table + sequence.to(tl.int64) * table_stride
        start, stop = own_places(tl.max(tl.where(is_row, visible, 0)), within, candidates, block, tile_keys)
        for first in range(start, stop, tile_keys):
            place = first + tl.arange(0, tile_keys)
            entry = entries_at(place, stop, within, block)
            page = tl.load(pages + entry // page_rows, place < stop, 0).to(tl.int64)
            key = load_rows(
                keys + page * page_stride + entry % page_rows * layout.row_bytes, place < stop, layout
            )
            matches = tl.dot(key.to(query.dtype), query, input_precision="tf32x3")
            matches = tl.maximum(matches, 0.0, propagate_nan=tl.PropagateNan.ALL) * weights
            score = order_of(tl.sum(tl.reshape(matches, [tile_keys, tile_rows, tile_heads]), 2))
            is_scored = is_row[None, :] & (place < stop)[:, None]
            tl.store(scores + row[None, :] * score_stride + place[:, None], score, is_scored)
        sequences = tl.where(is_row, -1, sequences)
        sequence = tl.max(sequences)
