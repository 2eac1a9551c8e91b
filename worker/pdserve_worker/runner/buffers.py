"""Holds a step's inputs. Their values change but never their addresses, so that a step can be replayed."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pdserve_api.wire import GREEDY_BELOW, Sampling
from pdserve_kernels.interface import Batch, SamplingRows
from pdserve_worker.cache.pool import Pool
from pdserve_worker.runner.staging import Staged, StagedTable
from pdserve_worker.sequence import Span

_INT32_MAX = 2**31 - 1
_CHOICE_STRIDE = 0x9E3779B97F4A7C15


class BatchShape(NamedTuple):
    rows: int
    sequences: int
    sampled: int
    most_rows: int  # of any one sequence
    table_width: int | None = None  # None: as wide as any context needs


class BatchBuffers:
    def __init__(self, pool: Pool, *, rows: int, sequences: int, context: int) -> None:
        device = pool.memory.device
        self._page_tokens = pool.page_tokens
        self._token_ids, self._positions, self._cache_locations, self._row_sequences, self._sampled = (
            Staged(device, rows) for _ in range(5)
        )
        self._row_starts = Staged(device, sequences + 1)
        self._lengths, self._request_slots, self._first_token_ids = (
            Staged(device, sequences) for _ in range(3)
        )
        self._page_table = StagedTable(device, sequences, pool.layout.pages_for(context))

    def load(self, spans: Sequence[Span]) -> BatchShape:
        size = self._page_tokens
        token_ids: list[int] = []
        positions: list[int] = []
        cache_locations: list[int] = []
        row_sequences: list[int] = []
        sampled: list[int] = []
        row_starts, lengths, table = [0], [], []
        for index, (pages, start, tokens, sampled_rows, _) in enumerate(spans):
            stop = start + len(tokens)
            token_ids += tokens
            positions += range(start, stop)
            cache_locations += [
                pages[position // size] * size + position % size for position in range(start, stop)
            ]
            row_sequences += [index] * len(tokens)
            sampled += range(len(token_ids) - sampled_rows, len(token_ids))
            row_starts.append(len(token_ids))
            lengths.append(stop)
            table.append(pages[: -(-stop // size)])
        self._token_ids.write(token_ids)
        self._positions.write(positions)
        self._cache_locations.write(cache_locations)
        self._row_sequences.write(row_sequences)
        self._sampled.write(sampled)
        self._row_starts.write(row_starts)
        self._lengths.write(lengths)
        self._request_slots.write([span.slot for span in spans])
        self._first_token_ids.write([span.tokens[0] if span.tokens else 0 for span in spans])
        self._page_table.write(table)
        most_rows = max(len(span.tokens) for span in spans)
        return BatchShape(len(token_ids), len(spans), len(sampled), most_rows, max(map(len, table)))

    def token_ids(self, shape: BatchShape) -> Tensor:
        return self._token_ids.tensor[: shape.rows]

    def first_token_ids(self, shape: BatchShape) -> Tensor:
        return self._first_token_ids.tensor[: shape.sequences]

    def sampled_rows(self, shape: BatchShape) -> Tensor:
        return self._sampled.tensor[: shape.sampled]

    def batch(self, shape: BatchShape) -> Batch:
        return Batch(
            positions=self._positions.tensor[: shape.rows],
            cache_locations=self._cache_locations.tensor[: shape.rows],
            row_sequences=self._row_sequences.tensor[: shape.rows],
            row_starts=self._row_starts.tensor[: shape.sequences + 1],
            lengths=self._lengths.tensor[: shape.sequences],
            request_slots=self._request_slots.tensor[: shape.sequences],
            page_table=self._page_table.tensor[: shape.sequences, : shape.table_width],
            most_rows=shape.most_rows,
        )


class SamplingBuffers:
    def __init__(self, device: torch.device, rows: int) -> None:
        self._temperature, self._top_p, self._min_p = (Staged(device, rows, torch.float32) for _ in range(3))
        self._top_k, self._position = Staged(device, rows), Staged(device, rows)
        self._seed = Staged(device, rows, torch.int64)
        self.rows = functools.cache(self._rows)  # slicing six tensors shows in a short step

    def load(self, rows: Sequence[Sampling], positions: Sequence[int]) -> None:
        self._temperature.write([row.temperature * (row.temperature >= GREEDY_BELOW) for row in rows])
        self._top_k.write([min(row.top_k, _INT32_MAX) for row in rows])
        self._top_p.write([row.top_p for row in rows])
        self._min_p.write([row.min_p for row in rows])
        self._seed.write([_as_int64(row.seed + row.choice * _CHOICE_STRIDE) for row in rows])
        self._position.write(positions)

    def _rows(self, start: int, stop: int) -> SamplingRows:
        columns = (self._temperature, self._top_k, self._top_p, self._min_p, self._seed, self._position)
        return SamplingRows(*(column.tensor[start:stop] for column in columns))


def _as_int64(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63
