"""Writes what a pass needs for its images: the tower's work, and which rows take its results."""

from typing import NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from pdserve_worker.sequence import NO_GUESS, Chunk, Encoding, Eviction, Step

ROW_FIELDS = 4  # whether it is an image's, and then the offsets of its three rotary positions


class RowCopy(NamedTuple):
    digest: bytes
    source: int  # the first of the image's rows
    target: int  # the first of the pass's
    rows: int


class ImageWork(Struct, array_like=True):
    encodings: list[Encoding]
    copies: list[RowCopy]
    evictions: list[Eviction]
    rows: bytes  # int32 [rows, ROW_FIELDS]
    has_images: bool = False  # some rows are an image's, in this data-parallel group or another


def image_works(steps: list[Step], rows: int, *, has_axes: bool) -> list[ImageWork] | None:
    """Takes each data-parallel group's step. Returns None where text would do the same."""
    if not any(_is_affected(step, has_axes=has_axes) for step in steps):
        return None
    works = [_work(step, rows) for step in steps]
    for work in works:
        work.has_images = any(each.copies for each in works)
    return works


def _is_affected(step: Step, *, has_axes: bool) -> bool:
    if step.images or any(chunk.sequence.request.images for chunk in step.chunks):
        return True
    return has_axes and any(sequence.rotary_shift for sequence in step.decoding)


def _work(step: Step, rows: int) -> ImageWork:
    table, copies, row = np.zeros((rows, ROW_FIELDS), np.int32), list[RowCopy](), 0
    if step.decoding:
        counts = [1 + step.guesses.get(sequence, NO_GUESS).drafts for sequence in step.decoding]
        shifts = np.repeat([sequence.rotary_shift for sequence in step.decoding], counts)
        table[: (row := len(shifts)), 1:] = shifts[:, None]
    for chunk in step.chunks:
        copies += _lay_out(chunk, row, table[row : row + chunk.stop - chunk.start])
        row += chunk.stop - chunk.start
    encodings = [each for each in step.images if isinstance(each, Encoding)]
    evictions = [each for each in step.images if isinstance(each, Eviction)]
    return ImageWork(encodings, copies, evictions, table.tobytes())


def _lay_out(chunk: Chunk, first_row: int, table: NDArray[np.int32]) -> list[RowCopy]:
    sequence, start, stop = chunk
    copies = []
    table[:, 1:] = sum(span.shift for span in sequence.request.images if span.stop <= start)
    for span in sequence.request.images:
        if span.start >= stop:
            break
        if span.stop <= start:
            continue
        table[span.stop - start :, 1:] += span.shift
        tokens = np.array(sequence.tokens[span.start : min(span.stop, stop)])
        rows = (tokens == tokens[0]).nonzero()[0] + span.start - start
        numbers, rows = (rows >= 0).nonzero()[0], rows[rows >= 0]
        table[rows, 0] = 1
        if span.columns:
            table[rows, 1:] += (
                np.stack([0 * numbers, *np.divmod(numbers, span.columns)], 1) - numbers[:, None]
            )
        firsts = (np.diff(rows, prepend=-2) > 1).nonzero()[0].tolist()
        for first, end in zip(firsts, [*firsts[1:], len(rows)], strict=False):
            copies.append(
                RowCopy(span.digest, int(numbers[first]), first_row + int(rows[first]), end - first)
            )
    return copies
