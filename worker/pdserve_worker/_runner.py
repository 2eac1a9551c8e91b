"""Runs the target model over a flat batch."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from pdserve_kernels._ops import Batch, Ops
from pdserve_worker._buffers import BatchBuffers, BatchShape
from pdserve_worker._cache.pool import Pool
from pdserve_worker._graphs import replayed
from pdserve_worker._models.interface import Model
from pdserve_worker._sequence import Span


class Forward(NamedTuple):
    """Valid until the next forward pass of the target or a draft."""

    hidden: Tensor  # [sampled rows, hidden]: the head's input
    taps: list[Tensor]  # each [rows, hidden]


class Runner:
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
    ) -> None:
        """`absorb` gets the taps inside the recorded pass, so it must compute only through `ops`."""
        self._model = model
        self._ops = ops
        self._pool = pool
        self._taps = taps
        self._absorb = absorb
        self._buffers = BatchBuffers(
            ops.device,
            rows=max_rows,
            sequences=max_sequences,
            context=model.max_context,
            page_tokens=pool.page_tokens,
        )
        self._run = replayed(ops, self._compute)

    def forward(self, spans: Sequence[Span]) -> Forward:
        return Forward(*self._run(self._buffers.load(spans)))

    def _compute(self, shape: BatchShape) -> tuple[Tensor, list[Tensor]]:
        batch = self._buffers.batch(shape)
        hidden, taps = self._model.forward(self._buffers.token_ids(shape), batch, self._pool, self._taps)
        if self._absorb is not None:
            self._absorb(taps, batch, self._pool)
        if shape.sampled == 0:
            return hidden[:0], taps
        if shape.sampled < shape.rows:
            hidden = self._ops.take_rows(hidden, self._buffers.sampled_rows(shape))
        return hidden, taps
