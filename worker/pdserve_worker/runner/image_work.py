"""Writes what a pass needs for its images: the tower's work, and which rows take its results."""

from typing import NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from pdserve_worker.sequence import NO_GUESS, Chunk, Encoding, Eviction, Step

# Of a row: whether it is an image's, which of that image's rows, and the offsets of its rotary positions.
IS_IMAGE, SOURCE, OFFSETS, ROW_FIELDS = 0, 1, slice(2, 5), 5


class RowCopy(NamedTuple):
    """The rows of a pass that an image spans. Those of text among them take any embedding."""

    digest: bytes
    start: int
    stop: int


class ImageWork(Struct, array_like=True):
    encodings: list[Encoding]
    copies: list[RowCopy]
    evictions: list[Eviction]
    rows: bytes  # int32 [rows, ROW_FIELDS]; empty if all are zero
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
        table[: (row := len(shifts)), OFFSETS] = shifts[:, None]
    for chunk in step.chunks:
        copies += _lay_out(chunk, row, table[row : row + chunk.stop - chunk.start])
        row += chunk.stop - chunk.start
    encodings = [each for each in step.images if isinstance(each, Encoding)]
    evictions = [each for each in step.images if isinstance(each, Eviction)]
    return ImageWork(encodings, copies, evictions, table.tobytes() if table.any() else b"")


def _lay_out(chunk: Chunk, first_row: int, table: NDArray[np.int32]) -> list[RowCopy]:
    sequence, start, stop = chunk
    copies = []
    table[:, OFFSETS] = sum(span.shift for span in sequence.request.images if span.stop <= start)
    for span in sequence.request.images:
        if span.start >= stop:
            break
        if span.stop <= start:
            continue
        table[span.stop - start :, OFFSETS] += span.shift
        tokens = np.array(sequence.tokens[span.start : min(span.stop, stop)])
        rows = (tokens == tokens[0]).nonzero()[0] + span.start - start
        numbers, rows = (rows >= 0).nonzero()[0], rows[rows >= 0]
        table[rows, IS_IMAGE], table[rows, SOURCE] = 1, numbers
        if span.columns:
            table[rows, OFFSETS] += (
                np.stack([0 * numbers, *np.divmod(numbers, span.columns)], 1) - numbers[:, None]
            )
        if len(rows):
            copies.append(RowCopy(span.digest, first_row + int(rows[0]), first_row + int(rows[-1]) + 1))
    return copies
