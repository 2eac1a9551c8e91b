"""Drafts without a model: proposes what followed the last time that the newest tokens appeared."""

from array import array

from torch import Tensor

from pdserve_api._layout import Component
from pdserve_kernels._ops import Batch
from pdserve_worker._cache.pool import Pool
from pdserve_worker._speculate.interface import Proposal, Proposer

_MATCH_LENGTHS = (8, 5, 3, 2)  # the longest match wins
_EVEN_ODDS_LENGTH = 3  # a prior: a repeat this long is taken to go on half of the time


class NgramDraft:
    components: tuple[Component, ...] = ()
    taps: tuple[int, ...] = ()
    fingerprint: str | None = None

    def __init__(self, block_size: int) -> None:
        self.block_size = self.lookahead = block_size

    def absorb(self, taps: list[Tensor], batch: Batch, pool: Pool) -> None:
        """A sequence's tokens are all the state there is."""

    def proposer(self, pool: Pool, max_sequences: int) -> Proposer:
        return lambda sequences: [continuation(sequence.tokens, self.block_size) for sequence in sequences]


def continuation(tokens: list[int], count: int) -> Proposal:
    history = array("i", tokens)
    for length in _MATCH_LENGTHS:
        if (end := _end_of_last_match(history, length)) is not None:
            period = len(tokens) - end  # a repeat may run on into its own proposal
            return Proposal(
                [tokens[end + step % period] for step in range(count)],
                [matched / (matched + _EVEN_ODDS_LENGTH) for matched in range(length, length + count)],
            )
    return Proposal([], [])


def _end_of_last_match(history: "array[int]", length: int) -> int | None:
    """Searches bytes, which is fast, and skips matches that straddle two tokens."""
    size, text, suffix = history.itemsize, history.tobytes(), history[-length:].tobytes()
    stop = len(text) - size
    while (start := text.rfind(suffix, 0, stop)) >= 0:
        if start % size == 0:
            return start // size + length
        stop = start + len(suffix) - 1
    return None
