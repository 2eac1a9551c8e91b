"""The ops on the request table. Each is one launch, and no kernel is specialised on a size or an address."""

import inspect

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdserve_kernels.cuda.triton.launch import launch
from pdserve_kernels.interface import requests
from pdserve_kernels.interface.requests import Column, Entry, RequestTable, StepBuffers

_TILE = tl.constexpr(512)
_LOGITS_TILE = tl.constexpr(4096)
_SAMPLES_TILE = tl.constexpr(2 * requests.MAX_DRAFTS)
_MAX_DRAFTS, _ENTRY_WIDTH = tl.constexpr(requests.MAX_DRAFTS), tl.constexpr(len(Entry))
_PENALISED, _BIASED = tl.constexpr(requests.PENALISED), tl.constexpr(requests.BIASED)
_IN_PROMPT, _STOPS = tl.constexpr(requests.IN_PROMPT), tl.constexpr(requests.STOPS)
_NO_MASK, _VOID = tl.constexpr(requests.NO_MASK), tl.constexpr(requests.VOID)
_FROM_TABLE = tl.constexpr(requests.FROM_TABLE)
_LENGTH, _TOKEN, _TEMPERATURE, _TOP_K, _TOP_P, _MIN_P, _SEED = (tl.constexpr(int(c)) for c in [*Column][:7])
_REPETITION, _INVERSE, _PRESENCE, _FREQUENCY, _MIN_LENGTH, _ADJUSTS, _ADAPTER, _DRAFTS, _PAGES = (
    tl.constexpr(int(c)) for c in [*Column][7:]
)
_SLOT, _ROWS, _SAMPLES, _START, _GIVEN_START, _GIVEN_COUNT, _FIRST_ROW, _FIRST_SAMPLE, _FIRST_GIVEN = (
    tl.constexpr(int(c)) for c in Entry
)


def _unspecialised(function):
    return triton.jit(function, do_not_specialize=list(inspect.signature(function).parameters))


@triton.jit
def _float(place):
    return tl.load(place).to(tl.float32, bitcast=True)


@_unspecialised
def scatter_kernel(table, updates, stride, count):
    index = tl.program_id(0) * _TILE + tl.arange(0, _TILE)
    update, is_update = updates + 3 * index, index < count
    place = tl.load(update, is_update, 0).to(tl.int64) * stride + tl.load(update + 1, is_update, 0)
    tl.store(table + place, tl.load(update + 2, is_update, 0), is_update)


@triton.jit
def _given(entry, given, position, is_row, other):
    offset = position - tl.load(entry + _GIVEN_START)
    is_given = is_row & (offset >= 0) & (offset < tl.load(entry + _GIVEN_COUNT))
    return tl.where(is_given, tl.load(given + tl.load(entry + _FIRST_GIVEN) + offset, is_given, 0), other)


@_unspecialised
def build_batch_kernel(
    state,
    entries,
    given,
    token_ids,
    following,
    positions,
    cache_locations,
    row_sequences,
    row_starts,
    lengths,
    request_slots,
    first_token_ids,
    last_kept,
    page_table,
    temperatures,
    top_ks,
    top_ps,
    min_ps,
    seeds,
    sample_positions,
    sample_rows,
    sample_slots,
    sample_drafts,
    sample_masks,
    state_stride,
    table_stride,
    page_tokens,
    sample_stride,
    filler,
):
    sequence, lane = tl.program_id(0), tl.arange(0, _TILE)
    entry = entries + sequence * _ENTRY_WIDTH
    slot, rows, first_row = tl.load(entry + _SLOT), tl.load(entry + _ROWS), tl.load(entry + _FIRST_ROW)
    request = state + slot.to(tl.int64) * state_stride
    is_from_table = tl.load(entry + _START) == _FROM_TABLE
    start = tl.where(is_from_table, tl.load(request + _LENGTH) - 1, tl.load(entry + _START))
    tl.store(row_starts + sequence + 1, first_row + rows)  # the first start is always 0
    tl.store(lengths + sequence, start + rows)
    tl.store(request_slots + sequence, slot)
    tl.store(last_kept + sequence, tl.maximum(first_row + rows - 1, 0))

    pages = (start + rows + page_tokens - 1) // page_tokens
    for first in range(0, pages, _TILE):
        is_page = first + lane < pages
        page = tl.load(request + _PAGES + first + lane, is_page, 0)
        tl.store(page_table + sequence.to(tl.int64) * table_stride + first + lane, page, is_page)

    for first in range(0, rows, _TILE):
        step = first + lane
        row, position, is_row = first_row + step, start + step, step < rows
        token = tl.load(request + _DRAFTS + (step + _MAX_DRAFTS - 1) % _MAX_DRAFTS)
        token = _given(entry, given, position, is_row, tl.where(filler < 0, token, filler))
        token = tl.where(is_from_table & (step == 0), tl.load(request + _TOKEN), token)
        tl.store(token_ids + row, token, is_row)
        tl.store(first_token_ids + sequence + step, token, step == 0)
        tl.store(following + row, _given(entry, given, position + 1, is_row, 0), is_row)
        tl.store(positions + row, position, is_row)
        own_page = tl.load(request + _PAGES + position // page_tokens, is_row, 0)
        tl.store(cache_locations + row, own_page * page_tokens + position % page_tokens, is_row)
        tl.store(row_sequences + row, sequence, is_row)

        drafts = step - rows + tl.load(entry + _SAMPLES)
        place, is_sample = tl.load(entry + _FIRST_SAMPLE) + drafts * sample_stride, is_row & (drafts >= 0)
        tl.store(temperatures + place, _float(request + _TEMPERATURE), is_sample)
        tl.store(top_ks + place, tl.load(request + _TOP_K), is_sample)
        tl.store(top_ps + place, _float(request + _TOP_P), is_sample)
        tl.store(min_ps + place, _float(request + _MIN_P), is_sample)
        tl.store(seeds + 2 * place, tl.load(request + _SEED), is_sample)
        tl.store(seeds + 2 * place + 1, tl.load(request + _SEED + 1), is_sample)
        tl.store(sample_positions + place, position + 1, is_sample)
        tl.store(sample_rows + place, row, is_sample)
        tl.store(sample_slots + place, slot, is_sample)
        tl.store(sample_drafts + place, drafts, is_sample)
        tl.store(sample_masks + place, _NO_MASK, is_sample)


@triton.jit(do_not_specialize=["first"])
def adjust_logits_kernel(
    logits,
    state,
    by_token,
    masks,
    token_ids,
    sample_positions,
    sample_rows,
    sample_slots,
    sample_drafts,
    sample_masks,
    logit_stride,
    state_stride,
    mask_stride,
    columns,
    first,
):
    sample = first + tl.program_id(0)
    slot, mask = tl.load(sample_slots + sample).to(tl.int64), tl.load(sample_masks + sample)
    request = state + slot * state_stride
    adjusts = tl.load(request + _ADJUSTS)
    is_early = tl.load(sample_positions + sample) < tl.load(request + _MIN_LENGTH)
    if (adjusts != 0) | is_early | (mask >= 0):
        column = tl.program_id(1) * _LOGITS_TILE + tl.arange(0, _LOGITS_TILE)
        is_column, counts = column < columns, by_token + slot * 2 * columns + column
        row = logits + tl.program_id(0).to(tl.int64) * logit_stride + column
        logit = tl.load(row, is_column, 0.0)
        if (adjusts & _BIASED) != 0:
            logit += tl.load(counts + columns, is_column, 0).to(tl.float32, bitcast=True)
        if (adjusts & _PENALISED) != 0:
            count = tl.load(counts, is_column, 0)
            for back in range(tl.load(sample_drafts + sample)):
                count += (column == tl.load(token_ids + tl.load(sample_rows + sample) - back)).to(tl.int32)
            emitted = count & (_STOPS - 1)
            factor = tl.where(logit > 0, _float(request + _INVERSE), _float(request + _REPETITION))
            logit = tl.where((emitted > 0) | ((count & _IN_PROMPT) != 0), logit * factor, logit)
            penalty = _float(request + _PRESENCE) + _float(request + _FREQUENCY) * emitted.to(tl.float32)
            logit = tl.where(emitted > 0, logit - penalty, logit)
        if is_early:
            logit = tl.where((tl.load(counts, is_column, 0) & _STOPS) != 0, -float("inf"), logit)
        if mask >= 0:
            word = tl.load(masks + mask.to(tl.int64) * mask_stride + column // 32, is_column, 0)
            logit = tl.where(((word >> (column % 32)) & 1) != 0, logit, -float("inf"))
        tl.store(row, logit, is_column)


@_unspecialised
def advance_kernel(
    state,
    by_token,
    entries,
    sampled,
    result,
    token_ids,
    following,
    positions,
    request_slots,
    last_kept,
    sample_masks,
    state_stride,
    by_token_stride,
    sampled_stride,
    scratch,
):
    sequence, step = tl.program_id(0), tl.arange(0, _SAMPLES_TILE)
    entry = entries + sequence * _ENTRY_WIDTH
    samples, first = tl.load(entry + _SAMPLES), tl.load(entry + _FIRST_SAMPLE)
    row, is_sample = tl.load(entry + _FIRST_ROW) + tl.load(entry + _ROWS) - samples, step < samples
    token = tl.load(sampled + (first + step) * sampled_stride, is_sample, 0)
    drafted = tl.load(token_ids + row + step + 1, step + 1 < samples, -1)
    is_void = tl.load(sample_masks + first + step, is_sample, _VOID) == _VOID
    kept = tl.min(tl.where(is_void, step, tl.where(token != drafted, step + 1, samples)))
    tl.store(result + sequence, kept)
    if samples > 0:
        slot = tl.load(entry + _SLOT).to(tl.int64)
        request = state + slot * state_stride
        tl.store(following + row + step, token, is_sample)
        tl.store(last_kept + sequence, row + tl.maximum(kept, 1) - 1)
        tl.store(request + _LENGTH, tl.load(positions + row) + 1 + kept)
        newest = tl.sum(tl.where(step == kept - 1, token, 0))
        tl.store(request + _TOKEN, tl.where(kept > 0, newest, tl.load(token_ids + row)))
        is_counted = (step < kept) & ((tl.load(request + _ADJUSTS) & _PENALISED) != 0)
        tl.atomic_add(by_token + slot * by_token_stride + token, 1, is_counted)
        tl.store(request_slots + sequence, scratch, kept == 0)


class RequestOps:
    def scatter(self, table: Tensor, updates: Tensor) -> None:
        grid = (triton.cdiv(len(updates), _TILE.value),)
        launch(scatter_kernel, grid, table, updates, table.stride(0), len(updates))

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
        batch, sampling = out.batch, out.sampling
        launch(
            build_batch_kernel,
            (len(entries),),
            *(table.rows, entries, given if len(given) else entries, out.token_ids, out.following),
            *(batch.positions, batch.cache_locations, batch.row_sequences, batch.row_starts, batch.lengths),
            *(batch.request_slots, out.first_token_ids, out.last_kept, batch.page_table),
            *(sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p),
            *(sampling.seed.view(torch.int32), sampling.position),
            *(out.sample_rows, out.sample_slots, out.sample_drafts, out.sample_masks),
            *(table.rows.stride(0), batch.page_table.stride(0), table.page_tokens, sample_stride, filler),
        )

    def adjust_logits(
        self, logits: Tensor, table: RequestTable, step: StepBuffers, masks: Tensor, first: int
    ) -> None:
        rows, columns = logits.shape
        launch(
            adjust_logits_kernel,
            (rows, triton.cdiv(columns, _LOGITS_TILE.value)),
            *(logits, table.rows, table.by_token, masks, step.token_ids, step.sampling.position),
            *(step.sample_rows, step.sample_slots, step.sample_drafts, step.sample_masks),
            *(logits.stride(0), table.rows.stride(0), masks.stride(0), columns, first),
            num_warps=8,
        )

    def advance(self, table: RequestTable, entries: Tensor, step: StepBuffers, sampled: Tensor) -> Tensor:
        kept = entries.new_empty(len(entries))
        launch(
            advance_kernel,
            (len(entries),),
            *(table.rows, table.by_token, entries, sampled, kept, step.token_ids, step.following),
            *(step.batch.positions, step.batch.request_slots, step.last_kept, step.sample_masks),
            *(table.rows.stride(0), table.by_token.stride(0), sampled.stride(0), len(table.rows) - 1),
            num_warps=1,
        )
        return kept
