"""Replays steps from recordings, where Python's cost for each op would otherwise show."""

import functools
from collections.abc import Callable, Sequence
from typing import Generic, Literal, NamedTuple, TypeVar

import torch

from pdserve_kernels.interface import Ops
from pdserve_worker.cache.pool import Pool
from pdserve_worker.distributed.group import ALONE, Group
from pdserve_worker.runner.buffers import BatchBuffers, BatchShape
from pdserve_worker.sequence import Span

Result = TypeVar("Result")

# `exact` records each decode step's shape and each small one, which is cheap on a CPU. A GPU's graphs are
# dear to make, so `padded` rounds decode and verify steps up to a few shapes, and runs all else eagerly.
Replay = Literal["off", "exact", "padded"]

_MOST_EXACT_ROWS = 64
_MOST_EXACT_GRAPHS = 128


class _Need(NamedTuple):
    rows: int
    sequences: int
    most_rows: int
    decoding: bool


def bucket(count: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, 24, ..., so less than a third of a batch is padding."""
    step = 1 << max(0, (count - 1).bit_length() - 2)
    return -(-count // step) * step


class Graphs(Generic[Result]):
    """Runs `function` on batches in `buffers`. A result is valid until the next run of any graph."""

    def __init__(
        self,
        function: Callable[[BatchShape], Result],
        ops: Ops,
        buffers: BatchBuffers,
        pool: Pool,
        *,
        replay: Replay,
        block_rows: int,
        lockstep: Group = ALONE,
    ) -> None:
        """`block_rows` is the most rows that a decoding sequence has.

        The ranks of `lockstep` have different batches, but share collectives. So all pad to one shape.
        """
        self._function = function
        self._buffers = buffers
        self._pool = pool
        self._replay = replay
        self._block_rows = block_rows
        self._lockstep = lockstep
        most = None if replay == "padded" else _MOST_EXACT_GRAPHS  # buckets bound the padded shapes
        self._graph = functools.lru_cache(most)(lambda shape: ops.capture(lambda: function(shape)))

    @property
    def count(self) -> int:
        return self._graph.cache_info().currsize

    def load(self, spans: Sequence[Span], *, decoding: bool) -> BatchShape:
        """Padding comes after the spans' own rows and sequences."""
        lengths = [len(span.tokens) for span in spans]
        batches = [_Need(sum(lengths), len(spans), max(lengths, default=0), decoding)]
        if self._lockstep.size > 1:
            batches = [_Need(*each) for each in self._lockstep.gather(torch.tensor(batches[0])).tolist()]
        rows, width = max(each.rows for each in batches), max(each.most_rows for each in batches)
        if self._replay == "padded" and all(each.decoding for each in batches):
            width = 1 if width == 1 else self._block_rows
            rows = bucket(-(-rows // width)) * width
            sequences = bucket(max(each.sequences + -(-(rows - each.rows) // width) for each in batches))
            padded = [*spans, *self._padding(rows - sum(lengths), width)]
            shape = self._buffers.load(padded + [self.scratch(0)] * (sequences - len(padded)))
            return shape._replace(sampled=rows, most_rows=width, table_width=None)
        shape = self._buffers.load([*spans, *self._padding(rows - sum(lengths), width)])
        if self._replay == "exact" and (decoding or shape.rows <= _MOST_EXACT_ROWS):
            return shape._replace(most_rows=shape.rows, table_width=None)
        return shape

    def run(self, shape: BatchShape) -> Result:
        """Only a shape that fits any context is worth recording."""
        result: Result = self._graph(shape)() if shape.table_width is None else self._function(shape)
        return result

    def scratch(self, rows: int) -> Span:
        return Span([self._pool.paged.scratch] * rows, 0, [0] * rows, 0, self._pool.requests.scratch)

    def _padding(self, rows: int, width: int) -> list[Span]:
        return [self.scratch(min(width, rows - start)) for start in range(0, rows, width)]
