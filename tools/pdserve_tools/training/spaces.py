"""Changes coordinates so that a draft learns from little data. Export folds the changes away.

A small model's embeddings and hidden states vary thousands of times more in some directions than in
others. In whitened coordinates all directions learn at one pace.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from pdserve_tools.training.statistics import Statistics, principal_axes
from pdserve_tools.training.target import TargetWeights

_PRIOR_OCCURRENCES = 3


class Whitening(NamedTuple):
    mean: Tensor
    axes: Tensor
    spreads: Tensor

    @classmethod
    def of(cls, rows: Tensor, weights: Tensor) -> "Whitening":
        weights = weights / weights.sum()
        mean = weights @ rows
        return cls(mean, *principal_axes((rows - mean).T @ ((rows - mean) * weights[:, None])))

    @property
    def matrix(self) -> Tensor:
        return self.axes / self.spreads

    def __call__(self, rows: Tensor) -> Tensor:
        return (rows - self.mean) @ self.matrix


class Spaces:
    def __init__(
        self, target: TargetWeights, statistics: Statistics, vocabulary_size: int, markov_rank: int
    ) -> None:
        size = target.config.vocab_size
        # Tokenizers number common tokens first, which speaks for words that the answers happen to lack.
        frequency = statistics.usage / statistics.usage.sum() + 0.02 / (torch.arange(size) + 1000)
        self.token_ids = frequency.topk(vocabulary_size).indices.sort().values
        self.frequency = frequency[self.token_ids]
        self.columns = torch.full([size], vocabulary_size)  # one past the end for tokens left out
        self.columns[self.token_ids] = torch.arange(vocabulary_size)
        self.mask_token_id = int(statistics.usage.argmin())
        self.tap_whitening = statistics.whitening

        weights = self.frequency.sqrt()
        self.inputs = Whitening.of(target.embedding[self.token_ids], weights)
        self.outputs = Whitening.of(target.head[self.token_ids], weights)
        self.embedding = target.embedding
        self.white_embedding = self.inputs(target.embedding)
        # The anchor's embedding stays in the residual stream. Outputs use the directions it uses least.
        rotation = self.inputs.axes.flip(1).T
        # The head is only rotated and scaled: whitening it would lend the stream's noise more weight.
        gains = self.outputs.spreads / self.outputs.spreads[len(rotation) // 6]
        self.white_head = self.outputs(target.head[self.token_ids])
        self.head = (self.white_head * gains) @ rotation
        # `output @ output_to_stream @ head.T` scores each row of `white_head` by `output`.
        self.output_to_stream = rotation / gains[:, None]

        # `successors[token] @ successor_to_stream @ head.T` are the target's mean logits after a token.
        states = _mean_states(statistics, self.white_embedding) @ (self.outputs.axes * self.outputs.spreads)
        mean, axes, spreads = Whitening.of(states[self.token_ids], weights)
        scales = (spreads * spreads[markov_rank - 1]).sqrt()
        self.successors = (states - mean) @ (axes / scales)
        self.successor_to_stream = (axes * scales).T @ self.output_to_stream


def _mean_states(statistics: Statistics, embedding: Tensor) -> Tensor:
    """The head's mean input at each token. For a rare token it leans on a linear guess."""
    counts, sums = statistics.occurrences[:, None], statistics.state_sums
    overall = sums.sum(0) / counts.sum()
    seen = statistics.occurrences > 0
    weighted = (embedding[seen] * counts[seen] / (counts[seen] + _PRIOR_OCCURRENCES)).T
    gram = weighted @ embedding[seen] + 200 * torch.eye(embedding.shape[1])
    slope: Tensor = torch.linalg.solve(gram, weighted @ (sums[seen] / counts[seen] - overall))
    return (sums + _PRIOR_OCCURRENCES * (overall + embedding @ slope)) / (counts + _PRIOR_OCCURRENCES)
