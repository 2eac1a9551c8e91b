"""Drafts without a model: proposes what followed the last time that the newest tokens appeared."""

from pdserve_worker.cache.pool import Pool
from pdserve_worker.runner.graphs import Replay
from pdserve_worker.sequence import TOKEN_BYTES, Sequence
from pdserve_worker.speculation.interface import Draft, Proposal, Proposer

_MATCH_LENGTHS = (2, 3, 5, 8)  # the longest match wins
_EVEN_ODDS_LENGTH = 2  # a repeat this long goes on about half of the time
_SURE_ENOUGH = 0.7  # of a repeat's next token, to spare a draft model its pass


class NgramDraft(Draft):
    """Proposes repeats. A sequence's tokens are all the state that it has."""

    def proposer(self, pool: Pool, max_sequences: int, replay: Replay) -> Proposer:
        return repeats(self.block_size)


def repeats(count: int) -> Proposer:
    return lambda sequences: [continuation(sequence, count) for sequence in sequences]


def with_repeats(proposer: Proposer, count: int) -> Proposer:
    """Takes a repeat where it promises more than `proposer` does, since small drafts copy poorly."""

    def propose(sequences: list[Sequence]) -> list[Proposal]:
        best = {sequence: continuation(sequence, count) for sequence in sequences}
        unsure = [sequence for sequence, repeat in best.items() if sum(repeat.confidence[:1]) < _SURE_ENOUGH]
        for sequence, drafted in zip(unsure, proposer(unsure) if unsure else [], strict=True):
            best[sequence] = max(drafted, best[sequence], key=lambda proposal: sum(proposal.survival))
        return list(best.values())

    return propose


def continuation(sequence: Sequence, count: int) -> Proposal:
    tokens, history = sequence.tokens, sequence.packed_tokens()
    end, matched = len(tokens) - 1, 0
    # A longer match ends no later than the last shorter one, so together they scan the context once.
    for length in _MATCH_LENGTHS:
        if (found := _end_of_last_match(history, length, end)) is None:
            break
        end, matched = found, length
    if not matched:
        return Proposal([], [])
    period = len(tokens) - end  # a repeat may run on into its own proposal
    return Proposal(
        [tokens[end + step % period] for step in range(count)],
        [length / (length + _EVEN_ODDS_LENGTH) for length in range(matched, matched + count)],
    )


def _end_of_last_match(history: bytearray, length: int, latest: int) -> int | None:
    """Searches bytes, which is fast, and skips matches that straddle two tokens."""
    suffix, stop = history[-length * TOKEN_BYTES :], latest * TOKEN_BYTES
    while (start := history.rfind(suffix, 0, stop)) >= 0:
        if start % TOKEN_BYTES == 0:
            return start // TOKEN_BYTES + length
        stop = start + len(suffix) - 1
    return None
