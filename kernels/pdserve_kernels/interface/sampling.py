"""Ops that turn logits into tokens and logprobs."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


@dataclass(frozen=True, slots=True)
class SamplingRows:
    """Sampling parameters, with one entry for each row of logits. Each tensor is contiguous."""

    temperature: Tensor  # float32; 0 takes the argmax, and the lowest index on a tie
    top_k: Tensor  # int32; 0 keeps all
    top_p: Tensor  # float32; 1 keeps all
    min_p: Tensor  # float32; 0 keeps all
    seed: Tensor  # int64, used as 64 raw bits
    position: Tensor  # int32: where the sampled token will sit


class SamplingOps(Protocol):
    def sample(self, logits: Tensor, rows: SamplingRows, *, token_ids: Tensor | None = None) -> Tensor:
        """Gumbel-max over float32 `[rows, columns]` logits. Returns int32 token ids.

        Applies temperature, top-k, top-p and min-p in that order, as transformers does; of equal
        logits the lower column is kept. The noise depends on (seed, position, token id) alone.
        `token_ids` gives each column's id, ascending, where a draft has a reduced vocabulary.
        NaN counts as minus infinity, and a row without a finite maximum takes the argmax.
        """

    def logprobs(self, logits: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, Tensor, Tensor]:
        """Each token's log-softmax `[rows]`, then the ids and values of the best `[rows, top]`."""
