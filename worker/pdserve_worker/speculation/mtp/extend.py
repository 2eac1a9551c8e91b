"""Draft extend: runs the MTP layer over each step's rows, once the target's samples are known."""

import torch
from torch import Tensor

from pdserve_worker.cache.pool import Pool
from pdserve_worker.runner.graphs import Graphs
from pdserve_worker.runner.request_table import Inputs
from pdserve_worker.runner.shapes import Shape
from pdserve_worker.speculation.mtp.carried_state import FirstStep
from pdserve_worker.speculation.mtp.predictor import Predictor


class MtpExtend:
    """Writes every row to the layer's cache, and drafts a token from each sequence's last kept row."""

    def __init__(self, predictor: Predictor, pool: Pool, inputs: Inputs) -> None:
        ops, rows = predictor.ops, len(inputs.buffers.token_ids)
        self._predictor = predictor
        self._pool = pool
        self._inputs = inputs
        self._tap = torch.empty(
            rows, predictor.layer.state_width, dtype=ops.activation_dtype, device=ops.device
        )
        self._graphs = Graphs(self._compute, ops)

    def take(self, taps: list[Tensor]) -> None:
        self._tap[: len(taps[0])] = taps[0]

    def __call__(self, shape: Shape) -> None:
        self._graphs.run(shape)

    def _compute(self, shape: Shape) -> None:
        """A verified row's next token is its own sample, which is right if the row is kept."""
        predictor, buffers, batch = self._predictor, self._inputs.buffers, self._inputs.batch(shape)
        output = predictor.layer(buffers.following[: shape.rows], self._tap[: shape.rows], batch, self._pool)
        kept = buffers.last_kept[: shape.sequences]
        state = predictor.ops.take_rows(output.state, kept)
        sampling = self._inputs.requests.sampling(
            batch.request_slots, batch.positions.index_select(0, kept) + 2
        )
        tokens, confidence, _ = predictor.draw(state, sampling)
        seed = None if output.selection is None else output.selection.index_select(0, kept)
        first = FirstStep(state, tokens[:, None], confidence[:, None], seed)
        predictor.carried.write(self._pool, batch.request_slots, first)
