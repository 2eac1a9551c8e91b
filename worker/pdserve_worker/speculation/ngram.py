"""Drafts without a model: proposes what followed the last time that the newest tokens appeared."""

from collections.abc import Iterable

from pdserve_api.wire import TOKEN_BYTES
from pdserve_worker.sequence import Sequence
from pdserve_worker.speculation.interface import Proposal

_MATCH_LENGTHS = (2, 3, 5, 8)  # the longest match wins
_EVEN_ODDS_LENGTH = 2  # a repeat this long goes on about half of the time


def match_lengths(least_confidence: float) -> list[int]:
    """Returns those whose first token has that confidence."""
    return [each for each in _MATCH_LENGTHS if each / (each + _EVEN_ODDS_LENGTH) >= least_confidence]


def continuation(
    sequence: Sequence, count: int, window: int, lengths: Iterable[int] = _MATCH_LENGTHS
) -> Proposal:
    """Looks for a match among the last `window` tokens."""
    tokens, history = sequence.tokens, sequence.packed_tokens()
    earliest, end, matched = max(0, len(tokens) - window), len(tokens) - 1, 0
    # A longer match ends no later than the last shorter one, so together they scan the context once.
    for length in lengths:
        if (found := _end_of_last_match(history, length, earliest, end)) is None:
            break
        end, matched = found, length
    if not matched:
        return Proposal([], [])
    period = len(tokens) - end  # a repeat may run on into its own proposal
    return Proposal(
        [tokens[end + step % period] for step in range(count)],
        [length / (length + _EVEN_ODDS_LENGTH) for length in range(matched, matched + count)],
    )


def _end_of_last_match(history: bytearray, length: int, earliest: int, latest: int) -> int | None:
    """Searches bytes, which is fast, and skips matches that straddle two tokens."""
    suffix, stop = history[-length * TOKEN_BYTES :], latest * TOKEN_BYTES
    while (start := history.rfind(suffix, earliest * TOKEN_BYTES, stop)) >= 0:
        if start % TOKEN_BYTES == 0:
            return start // TOKEN_BYTES + length
        stop = start + len(suffix) - 1
    return None
