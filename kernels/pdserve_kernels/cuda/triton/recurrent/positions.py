"""Finds a sequence's rows, and the blocks of positions that a step takes it through."""

import triton
import triton.language as tl

from pdserve_kernels.interface import recurrent

BLOCK = tl.constexpr(recurrent.BLOCK)
OF_A_STEP = ["is_short", "row_starts", "lengths", "request_slots", "ends", "ends_stride", "end_stride"]


@triton.jit
def locate(sequence, row_starts, lengths, request_slots):
    """A sequence's first row, first position, length and slot."""
    start, length = tl.load(row_starts + sequence), tl.load(lengths + sequence)
    first = length - (tl.load(row_starts + sequence + 1) - start)
    return start.to(tl.int64), first, length, tl.load(request_slots + sequence).to(tl.int64)


@triton.jit
def block_start(position):
    return position // BLOCK * BLOCK


@triton.jit
def old_end_of(end, first, lag):
    """A new request's slot may hold anything."""
    return block_start(tl.minimum(tl.maximum(tl.load(end), tl.maximum(first - lag, 0)), first))


def room_for_blocks(rows: int, sequences: int, lag: int) -> int:
    return rows // recurrent.BLOCK + sequences * (lag // recurrent.BLOCK + 3)


@triton.jit
def place_of_block(position, sequence, start, first, lag):
    """Where a block's terms lie, among `room_for_blocks`."""
    own = position // BLOCK - tl.maximum(first - lag, 0) // BLOCK
    return start // BLOCK + sequence * (lag // BLOCK + 3) + own
