"""Takes each head's matrix through a step's blocks, in registers, and gates the results.

Each warp has some of the matrix's rows, as the tall operand of every product: sums are values by positions.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from pdserve_kernels.cuda.triton.chain import let_next_start, wait_for_previous
from pdserve_kernels.cuda.triton.recurrent.block import across, down, product, zeros
from pdserve_kernels.cuda.triton.recurrent.filters import sigmoid
from pdserve_kernels.cuda.triton.recurrent.positions import (
    BLOCK,
    OF_A_STEP,
    block_start,
    locate,
    old_end_of,
    place_of_block,
)
from pdserve_kernels.cuda.triton.rowwise import normalised
from pdserve_kernels.cuda.triton.waiting import bring_to_l2

WARPS = 8
_SUMS = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [WARPS, 1], [16, 8]))
_RIGHT = gl.constexpr(gl.DotOperandLayout(1, _SUMS.value, 2))
_LINES = gl.constexpr(gl.BlockedLayout([1, 8], [2, 16], [WARPS, 1], [1, 0]))
_SINGLES = gl.constexpr(gl.BlockedLayout([1, 1], [2, 16], [WARPS, 1], [1, 0]))
_FADES = gl.constexpr(gl.BlockedLayout([1, 1], [1, 32], [1, WARPS], [1, 0]))
_SWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(8, 1, 8, [1, 0]))
_NARROW = gl.constexpr(gl.SwizzledSharedLayout(8, 4, 2, [1, 0]))
_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
_PREFETCHED = gl.constexpr(4)  # blocks


@gluon.jit
def _sources(terms, gates, place, position, column, shape: gl.constexpr):
    """Points to a block's keys, queries, keys at its end, values, solver, scores, decays, and any gates."""
    tile_width: gl.constexpr = shape[1]
    layout: gl.constexpr = _SINGLES if column.shape[1] == 16 else _LINES
    within = down(BLOCK, layout) * tile_width + column
    line = terms[0] + place * 3 * BLOCK * tile_width + within
    triangle = (
        terms[2] + place * 2 * BLOCK * BLOCK + (down(BLOCK, _SINGLES) * BLOCK + across(BLOCK, _SINGLES))
    )
    found = (
        line,
        line + BLOCK * tile_width,
        line + 2 * BLOCK * tile_width,
        terms[1] + place * BLOCK * tile_width + within,
        triangle,
        triangle + BLOCK * BLOCK,
        terms[3] + place * tile_width + (across(tile_width, _FADES) if shape[2] else 0),
    )
    if len(gates):
        row = (down(BLOCK, layout) + position).to(tl.int64)
        found += (gates[0] + row * gates[1] + column,)  # type: ignore[assignment]
    return found


@gluon.jit
def _load(sources, position, first, length, width: gl.constexpr):
    at = down(BLOCK, _LINES) + position
    is_row, is_own, goes_on = at < length, (at < length) & (at >= first), position + BLOCK < length
    loaded = (
        tl.load(sources[0], is_row, 0.0),
        tl.load(sources[1], is_own, 0.0),
        tl.load(sources[2], goes_on, 0.0),
        tl.load(sources[3], is_row, 0.0),
        tl.load(sources[4]),
        tl.load(sources[5]),
        tl.load(sources[6], goes_on, 0.0),
    )
    if len(sources) > 7:
        gates = tl.load(sources[7], is_own & (across(sources[7].shape[1], _LINES) < width), 0.0)
        loaded += (gates,)  # type: ignore[assignment]
    return loaded


@gluon.jit
def _shared(tile, layout: gl.constexpr):
    return gl.allocate_shared_memory(tile.dtype, tile.shape, layout, tile)


@gluon.jit
def _times(left, transposed, total):
    return product(left, transposed.permute((1, 0)).load(_RIGHT), total, 2, _SUMS, True)


@gluon.jit(do_not_specialize=OF_A_STEP)
def delta_scan_kernel(
    result,
    matrices,
    slot_stride,
    scale,
    gates,
    gates_stride,
    norm,
    eps,
    silu: gl.constexpr,
    terms,
    is_short,
    row_starts,
    lengths,
    request_slots,
    ends,
    ends_stride,
    end_stride,
    heads: gl.constexpr,
    lag: gl.constexpr,
    width: gl.constexpr,
    tile_width: gl.constexpr,
    by_column: gl.constexpr,
    chained: gl.constexpr,
):
    head, sequence = tl.program_id(0), tl.program_id(1)
    shape: gl.constexpr = (width, tile_width, by_column)
    kind: gl.constexpr = terms[0].dtype.element_ty
    # The kernel before this one has waited for all others, and writes only the terms and the rings.
    start, first, length, slot = locate(sequence, row_starts, lengths, request_slots)
    end = ends + slot * ends_stride + head * end_stride
    old_end, new_end = old_end_of(end, first, lag), block_start(tl.maximum(first, length - lag))
    value, key, column = down(tile_width, _SUMS), across(tile_width, _SUMS), across(tile_width, _LINES)
    stored = matrices + slot * slot_stride + head * width * width + value * width
    matrix = tl.load(stored + key, (value < width) & (key < width), 0.0)
    own_gates, stop = (), tl.where(first < length, length, 0)
    if gates is not None:
        own_gates = (gates + (start - first) * gates_stride + head * width, gates_stride)  # type: ignore[assignment]
        scales = _shared(
            tl.load(norm + across(tile_width, _FADES), across(tile_width, _FADES) < width, 0.0), _PLAIN
        )
    place = place_of_block(old_end, sequence, start, first, lag) * heads + head
    if is_short:
        let_next_start(chained)  # already, so that the next product fetches its weights meanwhile
    wait_for_previous(chained)

    matrix = tl.where(old_end > 0, matrix, 0.0)
    for position in range(old_end, stop, BLOCK):
        loaded = _load(
            _sources(terms, own_gates, place, position, column, shape), position, first, stop, width
        )
        if chained:  # noqa: SIM102 (the outer test is the compiler's)
            if position + (_PREFETCHED + 1) * BLOCK < stop:
                further, sector = position + _PREFETCHED * BLOCK, across(16, _SINGLES) * (width // 16)
                coming = _sources(terms, own_gates, place + _PREFETCHED * heads, further, sector, shape)
                for part in tl.static_range(len(coming)):
                    bring_to_l2(coming[part])
        keys, queries = _shared(loaded[0], _SWIZZLED), _shared(loaded[1], _SWIZZLED)
        last_keys, values = _shared(loaded[2], _SWIZZLED), _shared(loaded[3], _SWIZZLED)
        solver, scores = _shared(loaded[4], _NARROW), _shared(loaded[5], _NARROW)
        fades = _shared(loaded[6], _PLAIN) if by_column else loaded[6]
        if gates is not None:
            gate = _shared(loaded[7], _SWIZZLED)
        place += heads

        rounded, nothing = matrix.to(kind), zeros(tile_width, BLOCK, _SUMS)
        known, read = _times(rounded, keys, nothing), _times(rounded, queries, nothing)
        missing = values.permute((1, 0)).load(_SUMS).to(tl.float32) - known
        updates = _times(missing.to(kind), solver, nothing).to(kind)
        read = _times(updates, scores, read) * scale
        if position + BLOCK < stop:
            matrix *= fades.load(_SUMS) if by_column else fades
            matrix = product(updates, last_keys.load(_RIGHT), matrix, 2, _SUMS, True)
            if position + BLOCK == new_end:
                tl.store(stored + key, matrix, (value < width) & (key < width))
        read, at = gl.convert_layout(tl.permute(read, (1, 0)), _LINES), position + down(BLOCK, _LINES)
        if gates is not None:
            opening = gate.load(_LINES).to(tl.float32)
            opening = sigmoid(opening) * opening if silu else sigmoid(opening)
            read = normalised(read, scales.load(_LINES), eps, width) * opening
        target = result + ((start - first + at) * heads + head) * width + column
        tl.store(target, read, (at >= first) & (at < stop) & (column < width))
    tl.debug_barrier()  # every thread has read the end
    tl.store(end, new_end, first < length)
