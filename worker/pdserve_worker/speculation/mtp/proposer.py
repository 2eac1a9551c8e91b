"""Runs the later steps of MTP. Each feeds the layer its own last state and token."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from pdserve_kernels.interface import Batch
from pdserve_worker.cache.pool import Pool
from pdserve_worker.runner.buffers import BatchBuffers, BatchShape, SamplingBuffers
from pdserve_worker.runner.graphs import Graphs, Replay, bucket
from pdserve_worker.sequence import Sequence
from pdserve_worker.speculation.interface import Proposal
from pdserve_worker.speculation.mtp.predictor import Predictor


class Block(NamedTuple):
    tokens: Tensor  # [sequences, block]
    confidence: Tensor  # the same
    logits: list[Tensor]  # of each later step; the first one's were the draft extend's


class MtpProposer:
    """Proposes a block. Its cache rows lie past the committed ones, where the next extend overwrites them."""

    def __init__(
        self, predictor: Predictor, pool: Pool, block_size: int, max_sequences: int, replay: Replay
    ) -> None:
        most, ops = bucket(max_sequences), predictor.ops
        self._predictor = predictor
        self._pool = pool
        self._steps = block_size - 1
        self._rows = rows = max(1, self._steps)  # even without a step, a row says where the sequence is
        self._buffers = BatchBuffers(pool, rows=most * rows, sequences=most, context=predictor.max_context)
        self._sampling = SamplingBuffers(ops.device, most)
        self._graphs = Graphs(self._compute, ops, self._buffers, pool, replay=replay, block_rows=rows)

    def __call__(self, sequences: list[Sequence]) -> list[Proposal]:
        if (block := self.block(sequences)) is None:
            return []
        return list(map(Proposal, block.tokens.tolist(), block.confidence.nan_to_num().tolist()))

    def on_device(self, sequences: list[Sequence]) -> Tensor:
        block = self.block(sequences)
        assert block is not None
        return block.tokens.clone()  # it must outlive the target's recorded pass

    def block(self, sequences: list[Sequence]) -> Block | None:
        """DP groups share experts, so all call it in every step. None if none has a sequence."""
        count = len(sequences)
        if not (most := max(self._predictor.lockstep.gather(torch.tensor(count)).tolist())):
            return None
        spans = [sequence.decoding_span([0] * (self._rows - 1)) for sequence in sequences]
        shape = self._graphs.load(spans + [self._graphs.scratch(self._rows)] * (most - count), decoding=True)
        self._sampling.load([sequence.request.sampling for sequence in sequences], [])
        tokens, confidence, logits = self._graphs.run(shape)
        return Block(tokens[:count], confidence[:count], [each[:count] for each in logits])

    def _compute(self, shape: BatchShape) -> Block:
        predictor, whole = self._predictor, self._buffers.batch(shape)
        first = predictor.carried.read(self._pool, whole.request_slots, whole.positions[:: self._rows] - 1)
        state = first.state.to(predictor.ops.activation_dtype)
        draws = [(first.token[:, 0], first.confidence[:, 0])]
        all_logits = []
        for step in range(self._steps):
            batch = _one_row_each(whole, slice(step, None, self._rows))
            state = predictor.layer(draws[-1][0], state, batch, self._pool, first.seed).state
            sampling = replace(self._sampling.rows(0, shape.sequences), position=batch.positions + 2)
            token, confidence, logits = predictor.draw(state, sampling)
            draws.append((token, confidence))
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
