"""Runs any DSpark draft: one pass over a block of masks, then one cheap step for each token."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from pdserve_kernels.interface import Batch, Ops
from pdserve_worker.cache.pool import Pool
from pdserve_worker.distributed.group import Group
from pdserve_worker.runner.graphs import Graphs
from pdserve_worker.runner.request_table import Inputs
from pdserve_worker.runner.shapes import Shape
from pdserve_worker.speculation.interface import Block
from pdserve_worker.speculation.own_sequences import OwnSequences

_CONFIDENCE_WITHOUT_A_HEAD = 0.6


class BlockHeads(Protocol):
    token_ids: Tensor | None  # the target's id for each column of the logits, if the vocabulary is reduced

    def base_logits(self, hidden: Tensor) -> Tensor:
        """Takes all rows, and returns the logits of this rank's even share."""

    def __call__(self, hidden: Tensor, base_logits: Tensor, previous: Tensor) -> tuple[Tensor, list[Tensor]]:
        """One position of each sequence: logits, and the parts of what the confidence head reads, if any."""

    def confidence(self, features: Tensor) -> Tensor:
        """The logit `[rows, 1]` of a token's acceptance."""


@dataclass(frozen=True, kw_only=True)
class BlockModel:
    ops: Ops
    group: Group  # of tensor-parallel ranks
    backbone: Callable[[Tensor, Batch, Pool], Tensor]  # from the block's token ids to `[rows, hidden]`
    heads: BlockHeads
    first_predicting_row: int = 0
    proposals: int
    can_replay: bool  # a recording holds the calls of one set of ops only


class DSparkProposer:
    """Samples with the target's own noise and filters, so that the two agree as often as they can."""

    keeps_logits = False

    def __init__(self, model: BlockModel, pool: Pool, inputs: Inputs) -> None:
        self._model = model
        self._pool = pool
        self._inputs = inputs
        self._graphs = Graphs(self._compute, model.ops)

    def __call__(self, shape: Shape) -> Block:
        drawn, logits, confidence = (
            self._graphs.run(shape) if self._model.can_replay else self._compute(shape)
        )
        own = OwnSequences(self._model.group, shape.sequences)
        tokens = own.gather(torch.stack(drawn, dim=1))
        if confidence is None:
            return Block(
                tokens, torch.full_like(tokens, _CONFIDENCE_WITHOUT_A_HEAD, dtype=torch.float32), logits
            )
        # In float32, the last bit of torch's sigmoid depends on the batch.
        return Block(tokens, own.gather(confidence.double().sigmoid().float()), logits)

    def _compute(self, shape: Shape) -> tuple[list[Tensor], list[Tensor], Tensor | None]:
        """For this rank's sequences: each position's tokens and logits, and the logits of acceptance."""
        model, inputs, count = self._model, self._inputs, shape.sequences
        hidden = model.backbone(inputs.token_ids(shape), inputs.batch(shape), self._pool)
        own = OwnSequences(model.group, count)
        base_logits, hidden = model.heads.base_logits(own.padded(hidden)), own.take(hidden)
        tokens, kept_logits, features = [own.take(inputs.buffers.first_token_ids[:count])], [], []
        for step in range(model.proposals):
            rows = slice(model.first_predicting_row + step, None, shape.most_rows)
            logits, read = model.heads(hidden[rows], base_logits[rows], tokens[-1])
            sampling = own.sampling(inputs.sampling(step * count, (step + 1) * count))
            tokens.append(model.ops.sample(logits, sampling, token_ids=model.heads.token_ids))
            if self.keeps_logits:
                kept_logits.append(logits)
            features += read
        if not features:
            return tokens[1:], kept_logits, None
        by_token = model.ops.concat(features).view(len(tokens[0]) * model.proposals, -1)
        return tokens[1:], kept_logits, model.heads.confidence(by_token).view(-1, model.proposals)
