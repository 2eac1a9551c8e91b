"""Draft extend: runs the MTP layer over each step's rows, once the target's samples are known."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pdserve_worker.cache.pool import Pool
from pdserve_worker.runner.graphs import Graphs
from pdserve_worker.runner.request_table import Inputs
from pdserve_worker.runner.shapes import Shape
from pdserve_worker.speculation.mtp.carried_state import FirstStep
from pdserve_worker.speculation.mtp.predictor import Predictor


class Taps(NamedTuple):
    """Says how the first step's state follows from the target's pass."""

    layers: tuple[int, ...]
    width: int  # of each
    fuse: Callable[[Tensor], Tensor] = lambda taps: taps  # it gets them side by side


class MtpExtend:
    """Writes every row to the layer's cache, and drafts a token from each sequence's last kept row."""

    def __init__(self, predictor: Predictor, taps: Taps, pool: Pool, inputs: Inputs) -> None:
        ops, rows = predictor.ops, len(inputs.buffers.token_ids)
        self._predictor = predictor
        self._pool = pool
        self._inputs = inputs
        self._fuse = taps.fuse
        self._taps = torch.empty(
            rows, len(taps.layers), taps.width, dtype=ops.activation_dtype, device=ops.device
        )
        self._graphs = Graphs(self._compute, ops, uses_torch=True)

    def take(self, taps: list[Tensor]) -> None:
        for index, tap in enumerate(taps):
            self._taps[: len(tap), index] = tap

    def __call__(self, shape: Shape) -> None:
        self._graphs.run(shape)

    def _compute(self, shape: Shape) -> None:
        """A verified row's next token is its own sample, which is right if the row is kept."""
        predictor, buffers, batch = self._predictor, self._inputs.buffers, self._inputs.batch(shape)
        fused = self._fuse(self._taps[: shape.rows].flatten(1))
        output = predictor.layer(buffers.following[: shape.rows], fused, batch, self._pool)
        kept = buffers.last_kept[: shape.sequences]
        state = predictor.ops.take_rows(output.state, kept)
        sampling = self._inputs.requests.sampling(
            batch.request_slots, batch.positions.index_select(0, kept) + 2
        )
        tokens, confidence, _ = predictor.draw(state, sampling)
        seed = None if output.selection is None else output.selection.index_select(0, kept)
        first = FirstStep(state, tokens[:, None], confidence[:, None], seed)
        predictor.carried.write(self._pool, batch.request_slots, first)
