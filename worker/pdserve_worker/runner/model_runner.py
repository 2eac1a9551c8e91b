"""Runs the target model over a flat batch."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from pdserve_kernels.interface import Batch, Ops
from pdserve_worker.cache.pool import Pool
from pdserve_worker.distributed.group import ALONE, Group
from pdserve_worker.models.interface import Model
from pdserve_worker.runner.buffers import BatchBuffers, BatchShape
from pdserve_worker.runner.graphs import Graphs, Replay
from pdserve_worker.sequence import Span


class Forward(NamedTuple):
    """The result of a forward pass, valid until the next one of the target or a draft."""

    hidden: Tensor  # [sampled rows, hidden]: the head's input
    taps: list[Tensor]  # each [rows, hidden], and then any padding


class Runner:
    """Loads a batch into fixed buffers, and runs or replays the model's forward pass on it."""

    def __init__(
        self,
        model: Model,
        ops: Ops,
        pool: Pool,
        *,
        max_rows: int,
        max_sequences: int,
        taps: Sequence[int] = (),
        absorb: Callable[[list[Tensor], Batch, Pool], None] | None = None,
        replay: Replay = "exact",
        verify_width: int = 1,
        lockstep: Group = ALONE,
    ) -> None:
        """`absorb` gets the taps inside the recorded pass, so it must compute only through `ops`."""
        self.max_rows = max_rows
        self.max_sequences = max_sequences
        self._model = model
        self._ops = ops
        self._pool = pool
        self._taps = taps
        self._absorb = absorb
        self._buffers = BatchBuffers(pool, rows=max_rows, sequences=max_sequences, context=model.max_context)
        self._graphs_of = functools.partial(
            Graphs, ops=ops, buffers=self._buffers, pool=pool, replay=replay, block_rows=verify_width
        )
        self._graphs: Graphs[tuple[Tensor, list[Tensor]]] = self._graphs_of(self._compute, lockstep=lockstep)

    @property
    def graph_count(self) -> int:
        return self._graphs.count

    def forward(
        self, spans: Sequence[Span], *, decoding: bool = False, proposed: Tensor | None = None
    ) -> Forward:
        """`decoding` says that no span is a chunk of a prompt, so that every row is sampled.

        `proposed`, `[spans, block]`, holds each span's tokens after its first, if only the device has them.
        """
        for span in spans:
            if span.start == 0:
                self._pool.clear(span.slot)
        self._shape = shape = self._graphs.load(spans, decoding=decoding)
        if proposed is not None:
            self._buffers.token_ids(shape).view(-1, shape.most_rows)[: len(spans), 1:] = proposed
        hidden, taps = self._graphs.run(shape)
        return Forward(hidden[: sum(span.sampled for span in spans)], taps)

    def second_pass(self, function: Callable[[Batch], None]) -> Callable[[], None]:
        """Returns a call of `function` on the latest `forward`'s batch, padded and replayed as that was."""
        graphs: Graphs[None] = self._graphs_of(lambda shape: function(self._buffers.batch(shape)))
        return lambda: graphs.run(self._shape)

    def _compute(self, shape: BatchShape) -> tuple[Tensor, list[Tensor]]:
        batch = self._buffers.batch(shape)
        hidden, taps = self._model.forward(self._buffers.token_ids(shape), batch, self._pool, self._taps)
        if self._absorb is not None:
            self._absorb(taps, batch, self._pool)
        if 0 < shape.sampled < shape.rows:
            hidden = self._ops.take_rows(hidden, self._buffers.sampled_rows(shape))
        return hidden, taps
