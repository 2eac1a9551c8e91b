"""The indexer's scores on Hopper, in Gluon, for keys of 128 values in FP8 or MXFP4.

Each thread loads just the codes that it hands to the tensor cores, so the loop over keys needs no barrier.
FP8 codes enter as they are, and their scales, which are positive, are applied after the ReLU.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from pdserve_kernels.cuda.triton.attention.index_scores import (
    CHANGING,
    entries_at,
    first_row_of,
    own_places,
    scored_rows,
)
from pdserve_kernels.cuda.triton.chain import wait_for_previous
from pdserve_kernels.cuda.triton.formats import as_pointers, decode_e8m0
from pdserve_kernels.cuda.triton.sort_keys import order_of

KEYS, WIDTH = gl.constexpr(64), gl.constexpr(128)
# Words of codes lie as those of a left operand do.
_WORDS = gl.constexpr(gl.DotOperandLayout(0, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 8, 8]), 1))
_BY_KEY = gl.constexpr(gl.SliceLayout(1, _WORDS.value))
_BY_ROW = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


@gluon.jit
def _fetch(rows, is_row, layout: gl.constexpr):
    """Their words of codes, and their one word of scales."""
    words, count = as_pointers(rows, gl.uint32), layout.scale_offset // 4
    word = gl.arange(0, layout.scale_offset // 4, gl.SliceLayout(0, _WORDS))[None, :]
    return gl.load(words[:, None] + word, is_row[:, None], 0), gl.load(words + count, is_row, 0)


@gluon.jit
def _couple(words, mask: gl.constexpr, factor: gl.constexpr):
    """A code of each of a word's halves, as bfloat16s that are 2**-126 of their values.

    `decode_words` keeps the values in order, which would add 3% to the instructions of the loop over keys.
    """
    return (words & mask) * factor & 0x81C081C0


@gluon.jit
def _operand(words, scales, layout: gl.constexpr):
    """`[KEYS, WIDTH]`. The columns of MXFP4 change places, in the same way for queries and keys."""
    if layout.element == "e4m3":
        fourfold = gl.join(gl.join(words, words), gl.join(words, words))
        codes = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r,r", [fourfold], gl.uint8, True, 4)
        values = codes.to(gl.float8e4nv, bitcast=True)
    else:
        first = gl.join(_couple(words, 0x000F000F, 0x1040), _couple(words, 0x00F000F0, 0x104))
        second = gl.join(_couple(words >> 8, 0x000F000F, 0x1040), _couple(words >> 8, 0x00F000F0, 0x104))
        couples = gl.join(first, second)
        values = gl.join(couples.to(gl.uint16), (couples >> 16).to(gl.uint16)).to(gl.bfloat16, bitcast=True)
        group = gl.arange(0, words.shape[1], gl.SliceLayout(0, _WORDS))[None, :] // 4
        factors = decode_e8m0(scales[:, None] >> 8 * group & 255)
        for _ in gl.static_range(3):
            factors = gl.join(factors, factors)
        values = values * 2.0**126 * gl.convert_layout(factors, values.type.layout)
        values = gl.permute(gl.reshape(values, [KEYS, 4, 4, 4, 2]), [0, 1, 3, 2, 4])
    return gl.reshape(values, [KEYS, WIDTH])


@gluon.jit
def _quarters(x, rows: gl.constexpr):
    """Parts `[KEYS, lines]` into four of `[KEYS, rows, heads / 4]`. No value changes its thread."""
    parted = gl.permute(gl.reshape(x, [KEYS, rows, x.shape[1] // rows // 16, 2, 4, 2]), [0, 1, 2, 4, 3, 5])
    first, second = gl.split(gl.reshape(parted, [KEYS, rows, x.shape[1] // rows // 4, 2, 2]))
    return gl.split(first) + gl.split(second)


@gluon.jit
def _weighted_sum(matches, weights, rows: gl.constexpr):
    a, b, c, d = _quarters(gl.maximum(matches, 0.0, propagate_nan=tl.PropagateNan.ALL), rows)
    e, f, g, h = _quarters(gl.broadcast(weights[None, :], matches)[0], rows)
    return gl.sum(gl.fma(d, h, gl.fma(c, g, gl.fma(b, f, a * e))), 2)


@gluon.jit
def _rows_at(entry, page, keys, page_stride, page_rows: gl.constexpr, layout: gl.constexpr):
    return keys + page.to(gl.int64) * page_stride + entry.to(gl.uint32) % page_rows * layout.row_bytes


@gluon.jit(do_not_specialize=CHANGING)
def hopper_index_scores_kernel(
    queries, head_weights, keys, within, scores, positions, row_sequences, page_table, score_stride,
    table_stride, page_stride, weight_stride, rows, heads, ratio, least, most, candidates,
    page_rows: gl.constexpr, layout: gl.constexpr, block: gl.constexpr, tile_rows: gl.constexpr,
    tile_heads: gl.constexpr, tile_keys: gl.constexpr, chained: gl.constexpr,
):  # fmt: skip
    """While a tile of keys is scored, the next is on its way, and so are the pages and entries after that."""
    wait_for_previous(chained)
    first_row, lane = first_row_of(tile_rows), gl.arange(0, tile_keys, _BY_KEY)
    row = first_row + gl.arange(0, tile_rows, _BY_ROW)
    visible, sequences = scored_rows(row, rows, positions, row_sequences, ratio, least, most)
    sequence = gl.max(sequences)
    if (sequence < 0) | (gl.program_id(1) * tile_keys >= gl.max(visible)):
        return

    is_fp8: gl.constexpr = layout.element == "e4m3"
    lines: gl.constexpr = tile_rows * tile_heads
    by_line: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, lines, 32 if is_fp8 else 16])
    staged = gl.allocate_shared_memory(
        gl.float8e4nv if is_fp8 else gl.bfloat16,
        [KEYS if lines < KEYS else lines, WIDTH],
        gl.NVMMASharedLayout(128, 8 if is_fp8 else 16),
    )
    for part in gl.static_range(staged.shape[0] // KEYS):
        own_row, own_head = first_row + (part * KEYS + lane) // tile_heads, (part * KEYS + lane) % tile_heads
        own = queries + (own_row * heads + own_head) * layout.row_bytes
        staged.slice(part * KEYS, KEYS).store(
            _operand(*_fetch(own, (own_row < rows) & (own_head < heads), layout), layout)
        )
    line = gl.arange(0, lines, gl.SliceLayout(0, by_line))
    line_row, head = first_row + line // tile_heads, line % tile_heads
    is_line = (line_row < rows) & (head < heads)
    weights = gl.load(head_weights + line_row * weight_stride + head, is_line, 0.0)
    if is_fp8:
        stored = queries + (line_row * heads + head) * layout.row_bytes + layout.scale_offset
        weights *= gl.load(as_pointers(stored, gl.float32), is_line, 0.0)
    if within is not None:
        within += first_row * candidates
    zeros, across = gl.zeros([KEYS, lines], gl.float32, by_line), staged.slice(0, lines).permute((1, 0))
    by_score: gl.constexpr = _weighted_sum(zeros, weights, tile_rows).type.layout
    score_row, score_lane = (
        gl.arange(0, tile_rows, gl.SliceLayout(0, by_score)),
        gl.arange(0, KEYS, gl.SliceLayout(1, by_score)),
    )
    targets = scores + (first_row + score_row)[None, :] * score_stride + score_lane[:, None]
    hopper.fence_async_shared()
    tl.debug_barrier()

    while sequence >= 0:
        is_row, pages = sequences == sequence, page_table + sequence.to(gl.int64) * table_stride
        start, stop = own_places(gl.max(gl.where(is_row, visible, 0)), within, candidates, block, tile_keys)
        is_scored, place = gl.convert_layout(is_row, gl.SliceLayout(0, by_score))[None, :], start + lane
        entry = entries_at(place, stop, within, block)
        page = gl.load(pages + entry.to(gl.uint32) // page_rows, place < stop, 0)
        ahead = _fetch(_rows_at(entry, page, keys, page_stride, page_rows, layout), place < stop, layout)
        entry, further = (
            entries_at(place + KEYS, stop, within, block),
            entries_at(place + 2 * KEYS, stop, within, block),
        )
        page = gl.load(pages + entry.to(gl.uint32) // page_rows, place + KEYS < stop, 0)
        for first in range(start, stop, KEYS):
            key, scales, place = _operand(*ahead, layout), ahead[1], first + KEYS + lane
            key = gl.convert_layout(key, gl.DotOperandLayout(0, by_line, 4 if is_fp8 else 2))
            ahead = _fetch(_rows_at(entry, page, keys, page_stride, page_rows, layout), place < stop, layout)
            matching = hopper.warpgroup_mma(key, across, zeros, use_acc=False, is_async=True)
            entry, further = further, entries_at(place + 2 * KEYS, stop, within, block)
            page = gl.load(pages + entry.to(gl.uint32) // page_rows, place + KEYS < stop, 0)
            score = _weighted_sum(hopper.warpgroup_mma_wait(0, deps=[matching]), weights, tile_rows)
            if is_fp8:
                score *= gl.convert_layout(scales.to(gl.float32, bitcast=True), gl.SliceLayout(1, by_score))[
                    :, None
                ]
            gl.store(targets + first, order_of(score), is_scored & (first + score_lane < stop)[:, None])
        sequences = gl.where(is_row, -1, sequences)
        sequence = gl.max(sequences)
