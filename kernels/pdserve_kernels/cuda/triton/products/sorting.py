"""Sorts lines by their experts, and cuts them into tiles."""

import triton
import triton.language as tl

from pdserve_kernels.cuda.triton.chain import let_next_start, wait_for_previous
from pdserve_kernels.cuda.triton.products.job import ENTRY

_COUNT_BITS = tl.constexpr(10)  # hold any count of few lines
_LINES_AT_ONCE, _ENTRIES_AT_ONCE = tl.constexpr(1024), tl.constexpr(32)


def few_lines(choices: int) -> int:
    """The most that `sort_line` takes: those of 64 rows, if their count fits."""
    return 512 if choices <= 8 else 1023


@triton.jit
def _first_tile(place, expert, height):
    """Leaves room enough for the tiles of the experts before, with no need to count each one's lines."""
    return tl.minimum(place, place // height + expert)


@triton.jit
def _store_entries(entries, own, beyond, expert, start, stop, height):
    """Cuts an expert's lines into tiles. The rest of its tiles are empty."""
    for first in range(own, beyond, _ENTRIES_AT_ONCE):
        tile = first + tl.arange(0, _ENTRIES_AT_ONCE)
        line, entry = start + (tile - own) * height, entries + tile * ENTRY
        tl.store(entry, expert, tile < beyond)
        tl.store(entry + 1, line, tile < beyond)
        tl.store(entry + 2, tl.minimum(line + height, stop), tile < beyond)


@triton.jit(do_not_specialize=["lines", "tiles", "height"])
def sort_lines_kernel(chosen, places, entries, lines, tiles, height, chained: tl.constexpr):
    """A stable counting sort, with a program for each expert, and one for lines outside the stack."""
    wait_for_previous(chained)
    let_next_start(chained)
    expert, experts, lane = tl.program_id(0), tl.num_programs(0) - 1, tl.arange(0, _LINES_AT_ONCE)
    earlier = tl.zeros([_LINES_AT_ONCE], tl.int32)
    for first in range(0, lines, _LINES_AT_ONCE):
        choice = tl.load(chosen + first + lane, first + lane < lines, -1)
        earlier += ((choice >= 0) & (choice < expert)).to(tl.int32)
    start = tl.sum(earlier)
    stop = start
    for first in range(0, lines, _LINES_AT_ONCE):
        choice = tl.load(chosen + first + lane, first + lane < lines, -1)
        if expert == experts:
            tl.store(places + first + lane, -1, (first + lane < lines) & ((choice < 0) | (choice >= experts)))
        else:
            takes = (choice == expert).to(tl.int32)
            tl.store(places + first + lane, stop + tl.cumsum(takes, 0) - 1, takes != 0)
            stop += tl.sum(takes)

    own = _first_tile(start, expert, height)
    beyond = tl.where(expert == experts, tiles, _first_tile(stop, expert + 1, height))
    _store_entries(entries, own, beyond, expert, start, stop, height)


@triton.jit
def sort_line(line, chosen, places, entries, lines, tiles, height, experts, writes, tile_lines: tl.constexpr):
    """Finds the place of one of few lines by counting, with the result of `sort_lines_kernel`.

    An expert's first line writes all tiles up to those of the next that has any lines.
    """
    other = tl.arange(0, tile_lines)
    choices, choice = tl.load(chosen + other, other < lines, -1), tl.load(chosen + line)
    choices = tl.where((choices < 0) | (choices >= experts), experts, choices)
    expert = tl.where((choice < 0) | (choice >= experts), experts, choice)
    same = (choices == expert).to(tl.int32)
    counts = tl.sum(
        (choices < expert).to(tl.int32) + (same << _COUNT_BITS) + ((same & (other < line)) << 2 * _COUNT_BITS)
    )
    start, count, rank = (
        counts % 2**_COUNT_BITS,
        (counts >> _COUNT_BITS) % 2**_COUNT_BITS,
        counts >> 2 * _COUNT_BITS,
    )
    following = tl.min(tl.where(choices > expert, choices, experts))
    place = tl.where(expert < experts, start + rank, -1)
    if writes:
        tl.store(places + line, place)
        if rank == 0:
            stop = tl.where(expert < experts, start + count, start)
            beyond = tl.where(following < experts, _first_tile(stop, following, height), tiles)
            # Lines outside the stack write only if there are no others.
            beyond = tl.where((expert < experts) | (start == 0), beyond, 0)
            _store_entries(entries, _first_tile(start, expert, height), beyond, expert, start, stop, height)
    return place
