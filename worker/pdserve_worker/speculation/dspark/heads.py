"""Computes logits and confidences from the block's hidden states, one position at a time."""

import torch
from torch import Tensor

from pdserve_api.errors import UserError
from pdserve_kernels.interface import Matrix
from pdserve_worker.models.layers.weights import Weights
from pdserve_worker.speculation.dspark.config import DSparkConfig


class Heads:
    def __init__(self, weights: Weights, config: DSparkConfig, target_head: Matrix) -> None:
        settings, hidden, markov_rank = (
            config.settings,
            config.layers.hidden_size,
            config.settings.markov_rank,
        )
        self._ops = weights.ops
        # The target's id for each column of the logits, or None if the vocabulary is whole.
        self.token_ids = _token_ids(weights, config) if config.vocab_size != target_head.outputs else None
        has_own_head = self.token_ids is not None or weights.has("lm_head")
        self._head = weights.vocabulary("lm_head", config.vocab_size, hidden) if has_own_head else target_head
        self._markov: tuple[Matrix, Matrix] | None = None
        if markov_rank:
            self._markov = (
                weights.matrix("markov_head.markov_w1", config.layers.vocab_size, markov_rank),
                weights.matrix("markov_head.markov_w2", config.vocab_size, markov_rank),
            )
        self._confidence: tuple[Matrix, Tensor] | None = None
        self._confidence_sees_markov = settings.confidence_head_with_markov
        if settings.enable_confidence_head:
            self._confidence = (
                weights.matrix(
                    "confidence_head.proj", 1, hidden + markov_rank * self._confidence_sees_markov
                ),
                weights.bias({"confidence_head.proj": 1}),
            )

    def base_logits(self, hidden: Tensor) -> Tensor:
        return self._ops.logits(hidden, self._head)

    def __call__(self, hidden: Tensor, base_logits: Tensor, previous: Tensor) -> tuple[Tensor, Tensor | None]:
        """One position of each sequence: logits, and the logit `[sequences, 1]` of its acceptance."""
        ops, logits, features = self._ops, base_logits, [hidden]
        if self._markov is not None:
            embedded = ops.embed(previous, self._markov[0])
            logits = ops.logits(embedded, self._markov[1], residual=base_logits)
            if self._confidence_sees_markov:
                features.append(embedded)
        if self._confidence is None:
            return logits, None
        return logits, ops.linear(ops.concat(features), self._confidence[0], bias=self._confidence[1])


def _token_ids(weights: Weights, config: DSparkConfig) -> Tensor:
    checkpoint = weights.checkpoint
    ids = torch.arange(config.vocab_size) + checkpoint.tensor("d2t", config.vocab_size).long()
    if not ids.is_meta and not torch.equal(
        ids, checkpoint.tensor("t2d", config.layers.vocab_size).nonzero().flatten()
    ):
        raise UserError(f"the draft in {checkpoint.folder} is damaged: d2t and t2d name different tokens")
    return ids.to(weights.ops.device, torch.int32)
