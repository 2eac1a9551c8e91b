"""Runs the later steps of MTP. Each feeds the layer its own last state and token."""

from dataclasses import replace

import torch

from pdserve_kernels.interface import Batch
from pdserve_worker.cache.pool import Pool
from pdserve_worker.runner.graphs import Graphs
from pdserve_worker.runner.request_table import Inputs
from pdserve_worker.runner.shapes import Shape
from pdserve_worker.speculation.interface import Block
from pdserve_worker.speculation.mtp.predictor import Predictor


class MtpProposer:
    """Proposes a block. Its cache rows lie past the committed ones, where the next extend overwrites them."""

    keeps_logits = False

    def __init__(self, predictor: Predictor, pool: Pool, block_size: int, inputs: Inputs) -> None:
        self._predictor = predictor
        self._pool = pool
        self._steps = block_size - 1  # the first token is the draft extend's
        self._inputs = inputs
        self._graphs = Graphs(self._compute, predictor.ops, uses_torch=True)

    def __call__(self, shape: Shape) -> Block:
        return self._graphs.run(shape)

    def _compute(self, shape: Shape) -> Block:
        predictor, whole, rows = self._predictor, self._inputs.batch(shape), shape.most_rows
        first = predictor.carried.read(self._pool, whole.request_slots, whole.positions[::rows] - 1)
        state = first.state.to(predictor.ops.activation_dtype)
        draws = [(first.token[:, 0], first.confidence[:, 0])]
        all_logits = []
        for step in range(self._steps):
            batch = _one_row_each(whole, slice(step, None, rows))
            state = predictor.layer(draws[-1][0], state, batch, self._pool, first.seed).state
            sampling = replace(self._inputs.sampling(0, shape.sequences), position=batch.positions + 2)
            token, confidence, logits = predictor.draw(state, sampling)
            draws.append((token, confidence))
            if self.keeps_logits:
                all_logits.append(logits)
        tokens, confidences = (torch.stack(column, dim=1) for column in zip(*draws, strict=True))
        return Block(tokens, confidences, all_logits)


def _one_row_each(whole: Batch, rows: slice) -> Batch:
    positions = whole.positions[rows].contiguous()
    starts = torch.arange(len(positions) + 1, dtype=torch.int32, device=positions.device)
    return replace(
        whole,
        positions=positions,
        cache_locations=whole.cache_locations[rows].contiguous(),
        row_sequences=starts[:-1],
        row_starts=starts,
        lengths=positions + 1,
        most_rows=1,
    )
