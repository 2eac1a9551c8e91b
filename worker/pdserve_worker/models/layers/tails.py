"""Cuts a batch down to each sequence's *tail*: its last rows, which are all that the last layers need."""

from dataclasses import replace

import torch
from torch import Tensor

from pdserve_kernels.interface import Batch, ImageRows
from pdserve_worker.models.interface import Cut


def cut_batch(batch: Batch, cut: Cut) -> tuple[Batch, Tensor]:
    """Returns a batch of exactly `cut.rows` rows, and their numbers in `batch`. The host reads no value.

    Any room beyond the tails goes to the rows before them, so it needs no padding of its own.
    """
    starts = batch.row_starts[: cut.rows + 1]  # no later sequence could get a row
    counts = starts.diff()
    tails = counts.clamp(max=cut.tail)
    needed = tails.cumsum(0, dtype=torch.int32).clamp(max=cut.rows)
    ends = needed + (counts - tails).cumsum(0, dtype=torch.int32).minimum(cut.rows - needed[-1])
    row_starts = torch.nn.functional.pad(ends, (1, 0))
    numbers = torch.arange(cut.rows, dtype=torch.int32, device=ends.device)
    row_sequences = torch.searchsorted(ends, numbers, right=True, out_int32=True)
    index = numbers + (starts[1:] - ends).index_select(0, row_sequences)

    def take(x: Tensor | None) -> Tensor | None:
        return None if x is None else x.index_select(0, index)

    return replace(
        batch,
        positions=batch.positions.index_select(0, index),
        cache_locations=batch.cache_locations.index_select(0, index),
        row_sequences=row_sequences,
        row_starts=row_starts,
        lengths=batch.lengths[: cut.rows] * (row_starts.diff() > 0),
        request_slots=batch.request_slots[: cut.rows],
        page_table=batch.page_table[: cut.rows],
        most_rows=min(batch.most_rows, cut.rows),
        images=ImageRows(take(batch.images.is_image), offsets=take(batch.images.offsets)),
    ), index
