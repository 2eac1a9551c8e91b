"""Finds a sequence's rows, and the position up to which its matrices reach."""

import triton
import triton.language as tl


@triton.jit
def locate(sequence, row_starts, lengths, request_slots):
    """A sequence's first row, first position, length and slot."""
    start, length = tl.load(row_starts + sequence), tl.load(lengths + sequence)
    first = length - (tl.load(row_starts + sequence + 1) - start)
    return start.to(tl.int64), first, length, tl.load(request_slots + sequence).to(tl.int64)


@triton.jit
def old_end_of(end, first, lag):
    """A new request's slot may hold anything."""
    return tl.minimum(tl.maximum(tl.load(end), tl.maximum(first - lag, 0)), first)
