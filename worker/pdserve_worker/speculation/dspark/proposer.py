"""Runs any DSpark draft: one pass over a block of masks, then one cheap step for each token."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from pdserve_kernels.interface import Batch, Ops
from pdserve_worker.cache.pool import Pool
from pdserve_worker.runner.buffers import BatchBuffers, BatchShape, SamplingBuffers
from pdserve_worker.runner.graphs import Graphs, Replay, bucket
from pdserve_worker.sequence import Sequence
from pdserve_worker.speculation.interface import Proposal

_CONFIDENCE_WITHOUT_A_HEAD = 0.6


class BlockHeads(Protocol):
    token_ids: Tensor | None  # the target's id for each column of the logits, if the vocabulary is reduced

    def base_logits(self, hidden: Tensor) -> Tensor: ...

    def __call__(self, hidden: Tensor, base_logits: Tensor, previous: Tensor) -> tuple[Tensor, Tensor | None]:
        """One position of each sequence: logits, and the logit `[sequences, 1]` of its acceptance."""


@dataclass(frozen=True, kw_only=True)
class BlockModel:
    ops: Ops
    backbone: Callable[[Tensor, Batch, Pool], Tensor]  # from the block's token ids to `[rows, hidden]`
    heads: BlockHeads
    rows: int  # of a block, as trained: the newest token, then masks
    mask_token_id: int
    first_predicting_row: int = 0
    proposals: int
    max_context: int


class Block(NamedTuple):
    """A drafted block. Each list has a tensor for each proposed position, with a row for each sequence."""

    tokens: list[Tensor]
    logits: list[Tensor]
    confidence_logits: list[Tensor]


class DSparkProposer:
    """Samples with the target's own noise and filters, so that the two agree as often as they can."""

    def __init__(self, model: BlockModel, pool: Pool, max_sequences: int, replay: Replay) -> None:
        most = bucket(max_sequences)
        self._model = model
        self._pool = pool
        self._masks = [model.mask_token_id] * (model.rows - 1)
        self._buffers = BatchBuffers(pool, rows=most * model.rows, sequences=most, context=model.max_context)
        self._sampling = SamplingBuffers(model.ops.device, most * model.proposals)
        self._graphs = Graphs(
            self._compute, model.ops, self._buffers, pool, replay=replay, block_rows=model.rows
        )

    def __call__(self, sequences: list[Sequence]) -> list[Proposal]:
        block = self.block(sequences)
        tokens = torch.stack(block.tokens, dim=1)
        if block.confidence_logits:
            confidence = torch.cat(block.confidence_logits, dim=1).float().sigmoid().nan_to_num()
        else:
            confidence = torch.full(tokens.shape, _CONFIDENCE_WITHOUT_A_HEAD)
        return list(map(Proposal, tokens.tolist(), confidence.tolist()))

    def on_device(self, sequences: list[Sequence]) -> Tensor:
        """`[sequences, proposals]`, without waiting for the device."""
        return torch.stack(self.block(sequences).tokens, dim=1)

    def block(self, sequences: list[Sequence]) -> Block:
        spans = [sequence.decoding_span(self._masks)._replace(sampled=0) for sequence in sequences]
        shape = self._graphs.load(spans, decoding=True)
        padded = sequences + sequences[:1] * (shape.sequences - len(sequences))
        steps = range(self._model.proposals)
        self._sampling.load(
            [sequence.request.sampling for _ in steps for sequence in padded],
            [len(sequence.tokens) + step for step in steps for sequence in padded],
        )
        parts = self._graphs.run(shape)
        if len(padded) == len(sequences):
            return Block(*parts)
        return Block(*([tensor[: len(sequences)] for tensor in part] for part in parts))

    def _compute(self, shape: BatchShape) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        model, count = self._model, shape.sequences
        hidden = model.backbone(self._buffers.token_ids(shape), self._buffers.batch(shape), self._pool)
        base_logits = model.heads.base_logits(hidden)
        previous = self._buffers.first_token_ids(shape)
        block = Block([], [], [])
        for step in range(model.proposals):
            rows = slice(model.first_predicting_row + step, None, model.rows)
            logits, confidence = model.heads(hidden[rows], base_logits[rows], previous)
            sampling = self._sampling.rows(step * count, (step + 1) * count)
            previous = model.ops.sample(logits, sampling, token_ids=model.heads.token_ids)
            block.tokens.append(previous)
            block.logits.append(logits)
            if confidence is not None:
                block.confidence_logits.append(confidence)
        return block.tokens, block.logits, block.confidence_logits
