"""The terms that take a head's matrix through a whole block of positions at once.

Let `S` be the matrix at the block's start, and `d[t]` the product of the decays up to position `t`. That
position adds `outer(u[t], k[t])`, where `u = solver @ (v - (k * d) @ S.T)`, and its result is
`(q * d) @ S.T + scores @ u`. The solver and the scores are lower triangles, and do not depend on `S`.

So a row meets later ones only through exact zeros, and keeps its bits whether or not they are there yet.

One warp computes a block. It is in Gluon so that each thread loads just what it hands to the tensor cores.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import ampere

from pdserve_kernels.cuda.triton.recurrent.filters import DECAYS, LOG2_E
from pdserve_kernels.cuda.triton.recurrent.positions import BLOCK

PIECE = gl.constexpr(64)  # of a head's width
WIDE = gl.constexpr(gl.BlockedLayout([1, 8], [8, 4], [1, 1], [1, 0]))
_SQUARE = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [1, 1], [16, 8]))


@gluon.jit
def down(count: gl.constexpr, layout: gl.constexpr):
    return gl.arange(0, count, gl.SliceLayout(1, layout))[:, None]


@gluon.jit
def across(count: gl.constexpr, layout: gl.constexpr):
    return gl.arange(0, count, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def _leading_bits(x):
    return (x.to(tl.int32, bitcast=True) & -(2**13)).to(tl.float32, bitcast=True)


@gluon.jit
def product(left, right, total, run: gl.constexpr, layout: gl.constexpr, is_fine: gl.constexpr):
    """A thread holds a `run` of neighbouring terms. A fine product of float32 takes three of TF32."""
    left = gl.convert_layout(left, gl.DotOperandLayout(0, layout, run))
    right = gl.convert_layout(right, gl.DotOperandLayout(1, layout, run))
    if is_fine and left.dtype == tl.float32:
        total = ampere.mma_v2(left - _leading_bits(left), _leading_bits(right), total, "tf32")
        total = ampere.mma_v2(left, right - _leading_bits(right), total, "tf32")
        left, right = _leading_bits(left), _leading_bits(right)
    return ampere.mma_v2(left, right, total, "tf32")


@gluon.jit
def zeros(rows: gl.constexpr, columns: gl.constexpr, layout: gl.constexpr):
    return (0 * (down(rows, layout) + across(columns, layout))).to(tl.float32)


@gluon.jit
def _inverse(lower, row, column, is_fine: gl.constexpr):
    """Of the identity plus a strictly lower triangle. Each round joins inverses on the diagonal."""
    inverse = tl.where(row == column, 1.0, tl.where(row // 2 == column // 2, -lower, 0.0))
    for level in tl.static_range(1, 4):
        joining = tl.where((row ^ column) >> level == 1, -lower, 0.0)
        inverse = product(
            inverse,
            product(joining, inverse, zeros(BLOCK, BLOCK, _SQUARE), 2, _SQUARE, is_fine),
            inverse,
            2,
            _SQUARE,
            is_fine,
        )
    return inverse


@gluon.jit
def _summed(logs, wanted, is_fine: gl.constexpr):
    """For each position, the sum of the `wanted` ones' logarithms, in base 2."""
    if logs.shape[0] == 1:
        sums = tl.sum(tl.where(wanted, logs, 0.0), 1)[:, None]
    else:
        sums = product(wanted.to(logs.dtype), logs, zeros(BLOCK, PIECE, _SQUARE), 2, _SQUARE, is_fine)
    return gl.convert_layout(sums, WIDE) * LOG2_E


@gluon.jit
def _in_a_row(by_position):
    return gl.convert_layout(tl.permute(by_position, (1, 0)), _SQUARE)


@gluon.jit
def store_terms(terms, place, rows, is_row, is_own, goes_on, shape: gl.constexpr):
    """`rows` points to each position's query, key, value and gates.

    What the scan will not read is left out.
    """
    width: gl.constexpr = shape[0]
    tile_width: gl.constexpr = shape[1]
    by_column: gl.constexpr = shape[2]
    lines, all_values, triangles, fades = terms
    is_fine: gl.constexpr = lines.dtype.element_ty == tl.float32
    row, column, position = down(BLOCK, _SQUARE), across(BLOCK, _SQUARE), down(BLOCK, WIDE)
    strengths = tl.load(rows[3], is_row, 0.0).to(tl.float32)
    if not by_column:
        logs = tl.load(rows[3] + DECAYS, is_row, 0.0).to(tl.float32)
    overlaps, scores = zeros(BLOCK, BLOCK, _SQUARE), zeros(BLOCK, BLOCK, _SQUARE)
    for first in range(0, tile_width, PIECE):
        key = across(PIECE, WIDE) + first
        within, inside = position * tile_width + key, is_row & (key < width)
        queries, keys = tl.load(rows[0] + key, inside & is_own, 0.0), tl.load(rows[1] + key, inside, 0.0)
        values = tl.load(rows[2] + key, inside, 0.0)
        own_logs = tl.load(rows[3] + DECAYS + key, inside, 0.0) if by_column else _in_a_row(logs)
        sums = _summed(own_logs, column <= row, is_fine)
        tl.store(all_values + place * BLOCK * tile_width + within, values, is_row)
        decays, line = tl.exp2(sums), lines + place * 3 * BLOCK * tile_width + within
        tl.store(line, keys * decays, is_row)
        tl.store(line + BLOCK * tile_width, queries * decays, is_row & is_own)
        if goes_on:
            tl.store(line + 2 * BLOCK * tile_width, keys * tl.exp2(_summed(own_logs, column > row, is_fine)))
            fade = fades + place * tile_width + (0 * position + (key if by_column else 0))
            tl.store(fade, decays, position == BLOCK - 1)
        others = keys
        if by_column:  # the floor of the decays keeps their inverses finite
            queries, keys, others = queries * decays, keys * decays, keys * tl.exp2(-sums)
        overlaps = product(keys, tl.permute(others, (1, 0)), overlaps, 8, _SQUARE, is_fine)
        scores = product(queries, tl.permute(others, (1, 0)), scores, 8, _SQUARE, is_fine)

    if not by_column:
        so_far = _summed(_in_a_row(logs), column <= row, is_fine)
        between = tl.exp2(gl.convert_layout(so_far, _SQUARE) - _in_a_row(so_far))
        overlaps, scores = overlaps * between, scores * between
    lower = tl.where(column < row, overlaps * gl.convert_layout(strengths, _SQUARE), 0.0)
    triangle = triangles + place * 2 * BLOCK * BLOCK + (row * BLOCK + column)
    tl.store(triangle + BLOCK * BLOCK, tl.where(column <= row, scores, 0.0))
    tl.store(triangle, _inverse(lower, row, column, is_fine) * _in_a_row(strengths))
