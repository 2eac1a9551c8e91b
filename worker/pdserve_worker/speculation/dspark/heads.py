"""Computes logits and confidences from the block's hidden states, one position at a time."""

from torch import Tensor

from pdserve_kernels.interface import Matrix
from pdserve_worker.distributed.ops import logits_of_own_rows
from pdserve_worker.models.layers.weights import Weights
from pdserve_worker.speculation.dspark.config import DSparkConfig
from pdserve_worker.speculation.standalone import load_head


class Heads:
    def __init__(self, weights: Weights, config: DSparkConfig, target_head: Matrix) -> None:
        settings, hidden, markov_rank = (
            config.settings,
            config.layers.hidden_size,
            config.settings.markov_rank,
        )
        self._ops = weights.ops
        self._group = weights.mesh.tensor
        self._head, self.token_ids = load_head(weights, target_head, config.vocab_size, hidden)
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
        return logits_of_own_rows(self._ops, self._group, hidden, self._head)

    def __call__(self, hidden: Tensor, base_logits: Tensor, previous: Tensor) -> tuple[Tensor, list[Tensor]]:
        ops, logits, features = self._ops, base_logits, [hidden]
        if self._markov is not None:
            embedded = ops.embed(previous, self._markov[0])
            logits = ops.logits(embedded, self._markov[1], residual=base_logits)
            if self._confidence_sees_markov:
                features.append(embedded)
        return logits, features if self._confidence else []

    def confidence(self, features: Tensor) -> Tensor:
        assert self._confidence is not None
        return self._ops.linear(features, self._confidence[0], bias=self._confidence[1])
