"""The ops on the request table, in C. Between steps the processor's caches are cold, and numpy is slow."""

import torch
from torch import Tensor

from pdserve_kernels.cpu import commands
from pdserve_kernels.cpu.commands import Opcode, whole
from pdserve_kernels.cpu.runner import Runner
from pdserve_kernels.interface.requests import Column, Entry, RequestTable, StepBuffers
from pdserve_kernels.reference import requests


class NativeRequestOps(requests.RequestOps):
    """It keeps the tables and buffers that it has seen."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._steps: dict[tuple[int, int], tuple[Tensor, RequestTable, StepBuffers]] = {}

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
        count, tokens = entries.shape[0], given.shape[0]
        inputs = whole(entries, count, len(Entry)), whole(given, tokens)
        sizes = count, tokens, sample_stride, filler
        self._runner.run(Opcode.BUILD_BATCH, self._step(table, out), *inputs, *sizes)

    def adjust_logits(
        self, logits: Tensor, table: RequestTable, step: StepBuffers, masks: Tensor, first: int
    ) -> None:
        count, vocab_size = logits.shape[0], table.by_token.shape[1] // 2
        words = -(-vocab_size // 32)
        self._runner.run(
            Opcode.ADJUST_LOGITS,
            self._step(table, step),
            *commands.rows(logits, count, vocab_size),
            *commands.rows(masks[:, :words], masks.shape[0], words, torch.int32),
            *(masks.shape[0], count, first),
        )

    def advance(self, table: RequestTable, entries: Tensor, step: StepBuffers, sampled: Tensor) -> Tensor:
        count, samples = entries.shape[0], sampled.shape[0]
        kept = self._runner.empty(count, dtype=torch.int32)
        self._runner.run(
            Opcode.ADVANCE,
            *(self._step(table, step), kept, whole(entries, count, len(Entry))),
            *commands.strided(sampled, samples, torch.int32),
            *(samples, count),
        )
        return kept

    def _step(self, table: RequestTable, step: StepBuffers) -> Tensor:
        if (key := (id(table), id(step))) not in self._steps:
            self._steps[key] = _describe(table, step), table, step
        return self._steps[key][0]


def _describe(table: RequestTable, step: StepBuffers) -> Tensor:
    """Returns the `Step` of csrc/commands.h."""
    batch, sampling, (slots, width) = step.batch, step.sampling, table.rows.shape
    pages, vocab_size = width - Column.PAGES, table.by_token.shape[1] // 2
    rows, samples = len(step.token_ids), len(step.sample_rows)
    by_row = batch.positions, batch.cache_locations, batch.row_sequences, step.token_ids, step.following
    by_sequence = batch.lengths, batch.request_slots, step.first_token_ids, step.last_kept
    floats = sampling.temperature, sampling.top_p, sampling.min_p
    by_sample = step.sample_rows, step.sample_slots, step.sample_drafts, step.sample_masks
    sequences = min(len(batch.row_starts) - 1, len(batch.page_table), *map(len, by_sequence))
    tensors = [
        whole(table.rows, slots, width),
        whole(table.by_token, slots, 2 * vocab_size),
        whole(batch.page_table[:sequences], sequences, pages),
        whole(batch.row_starts[: sequences + 1], sequences + 1),
        *(whole(each, rows) for each in by_row),
        *(whole(each[:sequences], sequences) for each in by_sequence),
        *(whole(each, samples, dtype=torch.float32) for each in floats),
        whole(sampling.seed, samples, dtype=torch.int64),
        *(whole(each, samples) for each in (sampling.top_k, sampling.position, *by_sample)),
    ]
    sizes = slots, width, pages, table.page_tokens, vocab_size, rows, sequences, samples
    return torch.tensor([*sizes, *(each.data_ptr() for each in tensors)], dtype=torch.int64, device="cpu")
