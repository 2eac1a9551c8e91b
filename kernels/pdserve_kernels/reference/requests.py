"""The ops on the request table, in numpy."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pdserve_kernels.interface.requests import (
    BIASED,
    FROM_TABLE,
    IN_PROMPT,
    MAX_DRAFTS,
    NO_MASK,
    PENALISED,
    STOPS,
    VOID,
    Column,
    Entry,
    RequestTable,
    StepBuffers,
)

Ints = NDArray[np.int32]


class RequestOps:
    def scatter(self, table: Tensor, updates: Tensor) -> None:
        rows, columns, values = updates.numpy().T
        table.numpy()[rows, columns] = values

    def build_batch(
        self,
        table: RequestTable,
        entries: Tensor,
        given: Tensor,
        out: StepBuffers,
        *,
        sample_stride: int = 1,
        filler: int = -1,
    ) -> None:
        state, batch, size, count = table.rows.numpy(), out.batch, table.page_tokens, len(entries)
        slots, rows, _, stated, *_, first_rows, _, _ = (fields := entries.numpy()).T
        starts = np.where(stated == FROM_TABLE, state[slots, Column.LENGTH] - 1, stated)
        batch.lengths.numpy()[:count] = lengths = starts + rows
        batch.request_slots.numpy()[:count] = slots
        row_starts = batch.row_starts.numpy()
        row_starts[:count], row_starts[count] = first_rows, (total := first_rows[-1] + rows[-1])
        pages = state[slots, Column.PAGES : Column.PAGES - (-lengths.max() // size)]
        batch.page_table.numpy()[:count, : pages.shape[1]] = pages

        batch.row_sequences.numpy()[:total] = sequences = np.repeat(np.arange(count), rows)
        own = fields[sequences].T
        steps = np.arange(total) - own[Entry.FIRST_ROW]
        batch.positions.numpy()[:total] = positions = starts[sequences] + steps
        batch.cache_locations.numpy()[:total] = pages[sequences, positions // size] * size + positions % size
        tokens = out.token_ids.numpy()
        tokens[:total], out.following.numpy()[:total] = _tokens(state, own, steps, positions, given, filler)
        out.first_token_ids.numpy()[:count] = tokens[np.minimum(first_rows, total - 1)]
        out.last_kept.numpy()[:count] = np.maximum(first_rows + rows - 1, 0)

        drafts = steps - own[Entry.ROWS] + own[Entry.SAMPLES]
        if len(sampled := (drafts >= 0).nonzero()[0]):
            places = own[Entry.FIRST_SAMPLE, sampled] + drafts[sampled] * sample_stride
            out.sample_rows.numpy()[places], out.sample_drafts.numpy()[places] = sampled, drafts[sampled]
            out.sampling.position.numpy()[places] = positions[sampled] + 1
            _copy_sampling(state, own[Entry.SLOT, sampled], out, places)

    def adjust_logits(
        self, logits: Tensor, table: RequestTable, step: StepBuffers, masks: Tensor, first: int
    ) -> None:
        state, own, vocab_size = table.rows.numpy(), slice(first, first + len(logits)), logits.shape[1]
        slots, mask_rows = step.sample_slots.numpy()[own], step.sample_masks.numpy()[own]
        is_early = step.sampling.position.numpy()[own] < state[slots, Column.MIN_LENGTH]
        for index in ((state[slots, Column.ADJUSTS] > 0) | is_early | (mask_rows >= 0)).nonzero()[0].tolist():
            row, request = logits.numpy()[index], state[slots[index]]
            counts, biases = table.by_token.numpy()[slots[index]].reshape(2, vocab_size)
            if request[Column.ADJUSTS] & BIASED:
                row += biases.view(np.float32)
            if request[Column.ADJUSTS] & PENALISED:
                stop = int(step.sample_rows[first + index]) + 1
                drafted = step.token_ids.numpy()[stop - int(step.sample_drafts[first + index]) : stop]
                _penalise(row, request.view(np.float32), counts, drafted)
            if is_early[index]:
                row[counts & STOPS != 0] = -np.inf
            if mask_rows[index] >= 0:
                mask = masks.numpy()[mask_rows[index]].view(np.uint8)
                np.putmask(row, np.unpackbits(~mask, count=vocab_size, bitorder="little").view(bool), -np.inf)

    def advance(self, table: RequestTable, entries: Tensor, step: StepBuffers, sampled: Tensor) -> Tensor:
        state, tokens, masks = table.rows.numpy(), step.token_ids.numpy(), step.sample_masks.numpy()
        positions, following, last_kept = (
            each.numpy() for each in (step.batch.positions, step.following, step.last_kept)
        )
        drawn, result = sampled.tolist(), []
        for index, (slot, rows, samples, *_, first_row, first, _) in enumerate(entries.tolist()):
            row, kept = first_row + rows - samples, 0
            while kept < samples and masks[first + kept] != VOID:
                kept += 1
                if kept < samples and tokens[row + kept] != drawn[first + kept - 1]:
                    break
            result.append(kept)
            if not samples:
                continue
            following[row : row + samples] = drawn[first : first + samples]
            last_kept[index] = row + max(kept, 1) - 1
            request = state[slot]
            request[Column.LENGTH] = positions[row] + 1 + kept
            request[Column.TOKEN] = drawn[first + kept - 1] if kept else tokens[row]
            if request[Column.ADJUSTS] & PENALISED:
                np.add.at(table.by_token.numpy()[slot], drawn[first : first + kept], 1)
            if not kept:
                step.batch.request_slots[index] = len(state) - 1
        return torch.from_numpy(np.array(result, np.int32))


def _tokens(
    state: Ints, own: Ints, steps: Ints, positions: Ints, given: Tensor, filler: int
) -> tuple[Ints, Ints]:
    """Returns each row's token, and the given one after it. `own` has each row's entry as a column."""
    is_boundary = (steps == 0) & (own[Entry.START] == FROM_TABLE)
    columns = np.where(is_boundary, Column.TOKEN, Column.DRAFTS + (steps - 1) % MAX_DRAFTS)
    tokens = np.where(is_boundary | (filler < 0), state[own[Entry.SLOT], columns], filler)
    if not len(given):
        return tokens, np.zeros_like(tokens)
    offsets = positions - own[Entry.GIVEN_START] + np.arange(2)[:, None]
    is_given = (offsets >= 0) & (offsets < own[Entry.GIVEN_COUNT])
    found = given.numpy().take(own[Entry.FIRST_GIVEN] + offsets, mode="clip") * is_given
    return np.where(is_given[0] & ~is_boundary, found[0], tokens), found[1]


def _copy_sampling(state: Ints, slots: Ints, out: StepBuffers, places: Ints) -> None:
    fields, sampling = state[slots, : Column.REPETITION], out.sampling
    floats = fields.view(np.float32)
    sampling.temperature.numpy()[places] = floats[:, Column.TEMPERATURE]
    sampling.top_k.numpy()[places] = fields[:, Column.TOP_K]
    sampling.top_p.numpy()[places] = floats[:, Column.TOP_P]
    sampling.min_p.numpy()[places] = floats[:, Column.MIN_P]
    sampling.seed.numpy()[places] = fields.view(np.int64)[:, Column.SEED // 2]
    out.sample_slots.numpy()[places], out.sample_masks.numpy()[places] = slots, NO_MASK


def _penalise(row: NDArray[np.float32], request: NDArray[np.float32], counts: Ints, drafted: Ints) -> None:
    if len(drafted):
        np.add.at(counts := counts.copy(), drafted, 1)
    ids = (counts & ~STOPS != 0).nonzero()[0]
    values, emitted = row[ids], (counts[ids] & ~(STOPS | IN_PROMPT)).astype(np.float32)
    values *= np.where(values > 0, request[Column.INVERSE_REPETITION], request[Column.REPETITION])
    row[ids] = values - (request[Column.PRESENCE] + request[Column.FREQUENCY] * emitted) * (emitted > 0)
