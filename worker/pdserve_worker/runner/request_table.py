"""Keeps requests' state on the device, and builds each pass's inputs from it at fixed addresses."""

import functools
from collections.abc import Callable
from dataclasses import fields

import torch
from torch import Tensor

from pdserve_api.wire import Sampling
from pdserve_kernels.interface import Batch, Ops, SamplingRows
from pdserve_kernels.interface.requests import NO_MASK, Column, Entry, RequestTable, StepBuffers
from pdserve_kernels.select import load_request_ops
from pdserve_worker.cache.pool import Pool
from pdserve_worker.models.interface import Model
from pdserve_worker.runner.copies import upload, uploaded
from pdserve_worker.runner.shapes import Shape
from pdserve_worker.runner.work import Geometry, Work, sampling_values

_MOST_VIEWS = 256


def sampling_rows(samplings: list[Sampling], positions: list[int], device: torch.device) -> SamplingRows:
    """Returns sampling parameters for a caller that has no request table."""
    columns = *zip(*map(sampling_values, samplings), strict=True), positions
    dtypes = torch.float32, torch.int32, torch.float32, torch.float32, torch.int64, torch.int32
    pairs = zip(columns, dtypes, strict=True)
    return SamplingRows(*(torch.tensor(column, dtype=dtype, device=device) for column, dtype in pairs))


class Requests:
    """Owns the request table, which has a row for each of the pool's slots."""

    def __init__(self, ops: Ops, pool: Pool, model: Model) -> None:
        self.ops = load_request_ops(ops)
        self.device = ops.device
        self.geometry = Geometry(pool.requests.scratch, pool.page_tokens, model.max_context, model.vocab_size)
        slots = pool.requests.units + 1
        self.table = RequestTable(
            torch.zeros(slots, Column.PAGES + self.geometry.pages, dtype=torch.int32, device=ops.device),
            torch.empty(slots, 2 * model.vocab_size, dtype=torch.int32, device=ops.device),
            pool.page_tokens,
        )
        self.table.rows[-1, Column.PAGES :] = pool.paged.scratch

    def update(self, work: Work, changes: Tensor) -> None:
        """Applies the end of a work's upload."""
        for slot in work.recounted:
            self.table.by_token[slot].zero_()
        if not len(changes):
            return
        parts = changes.split_with_sizes(work.sizes[1:])
        for table, part in zip((self.table.rows, self.table.by_token), parts, strict=True):
            if len(part):
                self.ops.scatter(table, part.view(-1, 3))

    def store_drafts(self, slots: Tensor, tokens: Tensor) -> None:
        self.table.rows[slots, Column.DRAFTS : Column.DRAFTS + tokens.shape[1]] = tokens

    def sampling(self, slots: Tensor, positions: Tensor) -> SamplingRows:
        """Returns these slots' parameters. It uses torch, which the native ops cannot capture."""
        rows = self.table.rows[:, : Column.REPETITION].index_select(0, slots)
        temperature, top_k, top_p, min_p = rows[:, Column.TEMPERATURE : Column.SEED].T.contiguous()
        temperature, top_p, min_p = (each.view(torch.float32) for each in (temperature, top_p, min_p))
        seed = rows.view(torch.int64)[:, Column.SEED // 2].contiguous()
        return SamplingRows(temperature, top_k, top_p, min_p, seed, positions)


class Inputs:
    """Holds the inputs of the target's passes, or of a draft's."""

    def __init__(
        self, requests: Requests, *, rows: int, sequences: int, samples: int, recorder: Ops | None = None
    ) -> None:
        """With a `recorder`, the batch of a recorded pass is built by a replay too, which starts sooner."""

        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=requests.device)

        floats = functools.partial(zeros, samples, dtype=torch.float32)
        page_table = torch.empty(
            sequences, requests.geometry.pages, dtype=torch.int32, device=requests.device
        )
        self.requests = requests
        self.buffers = StepBuffers(
            batch=Batch(
                positions=zeros(rows),
                cache_locations=zeros(rows),
                row_sequences=zeros(rows),
                row_starts=zeros(sequences + 1),
                lengths=zeros(sequences),
                request_slots=zeros(sequences),
                page_table=page_table,
                most_rows=rows,
            ),
            token_ids=zeros(rows),
            following=zeros(rows),
            first_token_ids=zeros(sequences),
            last_kept=zeros(sequences),
            sampling=SamplingRows(
                floats(),
                zeros(samples),
                floats(),
                floats(),
                zeros(samples, dtype=torch.int64),
                zeros(samples),
            ),
            sample_rows=zeros(samples),
            sample_slots=zeros(samples) + requests.geometry.scratch_slot,
            sample_drafts=zeros(samples),
            sample_masks=zeros(samples) + NO_MASK,
        )
        self.sampling = functools.lru_cache(_MOST_VIEWS)(self._sampling)  # slicing shows in a short step
        self._uploaded = zeros(sequences * (len(Entry) + 1) + rows)  # holds any entries and given tokens
        self._entries = functools.lru_cache(_MOST_VIEWS)(self._new_entries)
        self._builder = functools.lru_cache(_MOST_VIEWS)(self._new_builder)
        self._recorded = recorder and functools.cache(lambda *key: recorder.capture(self._new_builder(*key)))

    def load(self, work: Work, *, sample_stride: int = 1, filler: int = -1) -> Tensor:
        """Returns the entries, without padding. They are valid until the next call."""
        sequences, values = work.shape.sequences, self._uploaded
        end = sequences * len(Entry) + work.sizes[0]
        if len(work.upload) <= values.nbytes:
            upload(work.upload, values)
        else:
            values = uploaded(work.upload, values.device)
            self._uploaded[:end] = values[:end]
        if (changes := sum(work.sizes[1:])) or work.recounted:
            self.requests.update(work, values[end : end + changes])
        builder = self._recorded if self._recorded and work.shape.is_graph else self._builder
        builder(sequences, sample_stride, filler)()
        return self._entries(work.sequences)

    def _new_entries(self, sequences: int) -> Tensor:
        return self._uploaded[: sequences * len(Entry)].view(-1, len(Entry))

    def _new_builder(self, sequences: int, sample_stride: int, filler: int) -> Callable[[], None]:
        entries, given = self._entries(sequences), self._uploaded[sequences * len(Entry) :]
        arguments = (self.requests.table, entries, given, self.buffers)
        build = self.requests.ops.build_batch
        return functools.partial(build, *arguments, sample_stride=sample_stride, filler=filler)

    def token_ids(self, shape: Shape) -> Tensor:
        return self.buffers.token_ids[: shape.rows]

    def batch(self, shape: Shape) -> Batch:
        whole = self.buffers.batch
        return Batch(
            positions=whole.positions[: shape.rows],
            cache_locations=whole.cache_locations[: shape.rows],
            row_sequences=whole.row_sequences[: shape.rows],
            row_starts=whole.row_starts[: shape.sequences + 1],
            lengths=whole.lengths[: shape.sequences],
            request_slots=whole.request_slots[: shape.sequences],
            page_table=whole.page_table[: shape.sequences, : shape.table_width],
            most_rows=shape.most_rows,
        )

    def _sampling(self, start: int, stop: int) -> SamplingRows:
        whole = self.buffers.sampling
        return SamplingRows(*(getattr(whole, field.name)[start:stop] for field in fields(whole)))
