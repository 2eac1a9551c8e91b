"""Finds each row's best scores without sorting: it bisects for the lowest of them, and then lists them.

Scores are the integers of `order_of`. Among equal ones, the first are chosen.
"""

import triton
import triton.language as tl

from pdserve_kernels.cuda.triton.attention.index_scores import visible_places
from pdserve_kernels.cuda.triton.chain import let_next_start, wait_for_previous

_NONE = tl.constexpr(-(2**31) + 1)  # below every score
_INFINITY = tl.constexpr(0x7F800000)


@triton.jit
def _places(tile: tl.constexpr):
    return tl.arange(0, tile // 4)[:, None] * 4 + tl.arange(0, 4)[None, :]


@triton.jit
def _read(scores, first, count, tile: tl.constexpr):
    """`[tile / 4, 4]`. Whole vectors are loaded, so a row has room for the next multiple of four."""
    place = first + _places(tile)
    return tl.where(place < count, tl.load(scores + place, place < (count + 3) // 4 * 4), _NONE)


@triton.jit
def _reaches(score, place, floor, last):
    """After the place `last`, a score must lie above the floor."""
    return score >= (floor if last is None else tl.where(place <= last, floor, floor + 1))


@triton.jit
def _count(held, scores, count, floor, last):
    """Of a tile of scores, and of those after it up to `count`."""
    tile: tl.constexpr = 4 * held.shape[0]
    counts = tl.sum(_reaches(held, _places(tile), floor, last).to(tl.int32), 1)
    for first in range(tile, count, tile):
        counts += tl.sum(
            _reaches(_read(scores, first, count, tile), first + _places(tile), floor, last).to(tl.int32), 1
        )
    return tl.sum(counts)


@triton.jit
def _floor(held, scores, count, keep, spare):
    """Returns a floor and how many reach it: `keep` and at most `spare` more, unless scores tie there."""
    low, high, reached = tl.full([], -_INFINITY, tl.int32), tl.full([], _INFINITY + 1, tl.int32), count
    while (reached > keep + spare) & (low + 1 < high):
        middle = (low & high) + ((low ^ high) >> 1)
        found = _count(held, scores, count, middle, None)
        low, high = tl.where(found < keep, low, middle), tl.where(found < keep, middle, high)
        reached = tl.where(found < keep, reached, found)
    return low, reached


@triton.jit
def _last_tie(held, scores, count, keep, floor, reached):
    low, high = tl.full([], -1, tl.int32), count
    while reached > keep:
        middle = (low + high) >> 1
        found = _count(held, scores, count, floor, middle)
        low, high = tl.where(found < keep, middle, low), tl.where(found < keep, high, middle)
        reached = tl.where(found < keep, reached, found)
    return high


@triton.jit
def _list(scores, count, floor, last, places, copies, tile: tl.constexpr):
    """Lists the places that reach the floor, as long as there are fewer than a tile. Returns their number."""
    ahead, length, vector = _read(scores, 0, count, tile), 0, tl.arange(0, tile // 4) * 4
    for first in range(0, count, tile):
        even, odd = tl.split(tl.reshape(ahead, [tile // 4, 2, 2]))
        ahead = _read(scores, first + tile, count, tile)
        columns = (tl.split(even)[0], tl.split(odd)[0], tl.split(even)[1], tl.split(odd)[1])
        counts = tl.zeros([tile // 4], tl.int32)
        for i in tl.static_range(4):
            counts += _reaches(columns[i], first + vector + i, floor, last).to(tl.int32)
        end = length + tl.cumsum(counts, 0)
        target = end - counts
        for i in tl.static_range(4):
            is_taken = _reaches(columns[i], first + vector + i, floor, last) & (end <= tile)
            tl.store(places + target, first + vector + i, is_taken)
            if copies is not None:
                tl.store(copies + target, columns[i], is_taken)
            target += is_taken.to(tl.int32)
        length += tl.sum(counts)
    tl.debug_barrier()  # other threads read what each has written
    return length


@triton.jit(do_not_specialize=["within", "chosen", "positions", "ratio", "keep", "candidates"])
def index_choice_kernel(
    scores,
    within,
    shortlists,  # int32 [rows, 2, tile]: places, and their scores
    chosen,
    positions,
    score_stride,
    ratio,
    keep,
    candidates,
    unit: tl.constexpr,  # entries that a score stands for
    block: tl.constexpr,
    tile_kept: tl.constexpr,
    tile: tl.constexpr,  # at least twice `keep`
    chained: tl.constexpr,
):
    """A long row is first cut down to a shortlist, by a floor that `keep` lanes reach.

    A lane is every `tile`-th score. Few of the best share one, so a shortlist seldom outgrows a tile.
    """
    wait_for_previous(chained)
    row, lane = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64), tl.arange(0, tile_kept)
    count = tl.cdiv((tl.load(positions + row) + 1) // ratio, unit)
    if within is not None:
        count = visible_places(count, candidates, block)
    scores, listed, chosen = scores + row * score_stride, shortlists + row * 2 * tile, chosen + row * keep
    place = tl.where(lane < count, lane, -1)
    if count > keep:  # a short context has no scores
        length = count
        if count > tile:
            best = _read(scores, 0, count, tile)
            for first in tl.range(tile, count, tile, loop_unroll_factor=2):
                best = tl.maximum(best, _read(scores, first, count, tile))
            least = _floor(best, scores, tl.full([], tile, tl.int32), keep, keep // 8)[0]
            length = _list(scores, count, least, None, listed, listed + tile, tile)
        is_listed = (count > tile) & (length <= tile)
        if is_listed:
            scores, count = listed + tile, length
        held = _read(scores, 0, count, tile)
        floor, reached = _floor(held, scores, count, keep, 0)
        _list(scores, count, floor, _last_tie(held, scores, count, keep, floor, reached), chosen, None, tile)
        place = tl.load(chosen + lane, lane < keep, -1)
        if is_listed:
            place = tl.load(listed + place, lane < keep, -1)
        tl.debug_barrier()  # several threads may hold one place
    let_next_start(chained)
    if within is not None:
        number = tl.load(within + row * candidates + place // block, place >= 0, 0)
        place = tl.where(place >= 0, number * block + place % block, -1)
    tl.store(chosen + lane, place, lane < keep)


@triton.jit(do_not_specialize=["positions", "ratio", "keep"])
def rate_blocks_kernel(
    scores,
    ratings,
    positions,
    score_stride,
    rating_stride,
    ratio,
    keep,
    block: tl.constexpr,
    tile_block: tl.constexpr,
    tile_blocks: tl.constexpr,
    chained: tl.constexpr,
):
    """A block rates as its best score, and the newest above all others."""
    wait_for_previous(chained)
    let_next_start(chained)
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, tile_block)[None, :]
    blocks = tl.cdiv((tl.load(positions + row) + 1) // ratio, block)
    if blocks <= keep:
        return
    for first in range(tl.program_id(1) * tile_blocks, blocks, tl.num_programs(1) * tile_blocks):
        number = first + tl.arange(0, tile_blocks)
        is_older = number < blocks - 1
        place = row * score_stride + number[:, None] * block + lane
        best = tl.max(tl.load(scores + place, is_older[:, None] & (lane < block), _NONE), 1)
        rating = tl.where(is_older, tl.minimum(best, _INFINITY - 1), _INFINITY)
        tl.store(ratings + row * rating_stride + number, rating, number < blocks)
