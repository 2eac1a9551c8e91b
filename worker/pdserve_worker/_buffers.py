"""Fixed input buffers. A step changes their values, never their addresses, so that it can be replayed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pdserve_api._wire import Sampling
from pdserve_kernels._ops import Batch, SamplingRows
from pdserve_worker._sequence import Span

_GREEDY_BELOW = 1e-5  # dividing logits by less would overflow
_INT32_MAX = 2**31 - 1
_CHOICE_STRIDE = 0x9E3779B97F4A7C15


class _Staged:
    """Filled on the host, read on the device. On a CPU the two are the same memory."""

    def __init__(self, device: torch.device, *shape: int, dtype: torch.dtype = torch.int32) -> None:
        self.host: NDArray[Any] = np.zeros(shape, torch.empty(0, dtype=dtype).numpy().dtype)
        self._source = torch.from_numpy(self.host)
        self.tensor = self._source.to(device)

    def write(self, values: Sequence[float]) -> None:
        self.host[: len(values)] = values
        self.upload(len(values))

    def upload(self, count: int) -> None:
        if self.tensor is not self._source:
            self.tensor[:count].copy_(self._source[:count])


class BatchShape(NamedTuple):
    rows: int
    sequences: int
    sampled: int


class BatchBuffers:
    def __init__(
        self, device: torch.device, *, rows: int, sequences: int, context: int, page_tokens: int
    ) -> None:
        self._page_tokens = page_tokens
        self._token_ids, self._positions, self._slots, self._sampled = (
            _Staged(device, rows) for _ in range(4)
        )
        self._row_starts = _Staged(device, sequences + 1)
        self._lengths, self._first_token_ids = _Staged(device, sequences), _Staged(device, sequences)
        self._page_table = _Staged(device, sequences, -(-context // page_tokens))

    def load(self, spans: Sequence[Span]) -> BatchShape:
        size = self._page_tokens
        token_ids: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        sampled: list[int] = []
        row_starts, lengths = [0], []
        for index, (pages, start, tokens, sampled_rows) in enumerate(spans):
            stop = start + len(tokens)
            token_ids += tokens
            positions += range(start, stop)
            slots += [pages[position // size] * size + position % size for position in range(start, stop)]
            sampled += range(len(token_ids) - sampled_rows, len(token_ids))
            row_starts.append(len(token_ids))
            lengths.append(stop)
            used = -(-stop // size)
            self._page_table.host[index, :used] = pages[:used]
        self._token_ids.write(token_ids)
        self._positions.write(positions)
        self._slots.write(slots)
        self._sampled.write(sampled)
        self._row_starts.write(row_starts)
        self._lengths.write(lengths)
        self._first_token_ids.write([span.tokens[0] for span in spans])
        self._page_table.upload(len(spans))
        return BatchShape(len(token_ids), len(spans), len(sampled))

    def token_ids(self, shape: BatchShape) -> Tensor:
        return self._token_ids.tensor[: shape.rows]

    def first_token_ids(self, shape: BatchShape) -> Tensor:
        return self._first_token_ids.tensor[: shape.sequences]

    def sampled_rows(self, shape: BatchShape) -> Tensor:
        return self._sampled.tensor[: shape.sampled]

    def batch(self, shape: BatchShape) -> Batch:
        return Batch(
            positions=self._positions.tensor[: shape.rows],
            slots=self._slots.tensor[: shape.rows],
            row_starts=self._row_starts.tensor[: shape.sequences + 1],
            lengths=self._lengths.tensor[: shape.sequences],
            page_table=self._page_table.tensor[: shape.sequences],
        )


class SamplingBuffers:
    def __init__(self, device: torch.device, rows: int) -> None:
        self._temperature, self._top_p, self._min_p = (
            _Staged(device, rows, dtype=torch.float32) for _ in range(3)
        )
        self._top_k, self._position = _Staged(device, rows), _Staged(device, rows)
        self._seed = _Staged(device, rows, dtype=torch.int64)

    def load(self, rows: Sequence[Sampling], positions: Sequence[int]) -> None:
        self._temperature.write([row.temperature * (row.temperature >= _GREEDY_BELOW) for row in rows])
        self._top_k.write([min(row.top_k, _INT32_MAX) for row in rows])
        self._top_p.write([row.top_p for row in rows])
        self._min_p.write([row.min_p for row in rows])
        self._seed.write([_as_int64(row.seed + row.choice * _CHOICE_STRIDE) for row in rows])
        self._position.write(positions)

    def rows(self, start: int, stop: int) -> SamplingRows:
        columns = (self._temperature, self._top_k, self._top_p, self._min_p, self._seed, self._position)
        return SamplingRows(*(column.tensor[start:stop] for column in columns))


def _as_int64(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63
