"""Decides how many proposed tokens to verify. No choice made here can change a request's tokens."""

import itertools
import operator
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from pdserve_worker.speculation.interface import Proposal

_REMEMBERED_PROPOSALS = 48
_STEPS_PER_DECISION = 8
_PROBING_SHARE = 0.005  # of the time, at most, goes to drafts that only look whether drafting would pay again
_LEAST_PROBING_SHARE = 0.001  # it halves after each probe that changed nothing
_TOLERATED_LOSS = 0.01  # keeps a draft that costs next to nothing switched on
_REPEAT_MARGIN = 1.25  # over a row's cost, which is measured roughly and leaves out the search
_DECAY = 0.995  # for each token judged
_PRIOR_TOKENS = 2.0


class Load(NamedTuple):
    """What a step decodes, and with how many threads."""

    sequences: int
    keys: int  # the tokens of all their contexts
    threads: int


@dataclass(frozen=True)
class StepCosts:
    """What the parts of a step take, in seconds."""

    verify: list[float]  # without contexts, by the number of rows
    draft: list[float]  # the same, by the number of sequences
    key: float = 0.0  # for each token of context
    drafted_row_key: float = 0.0  # and for each drafted row that attends to it
    draft_key: float = 0.0  # in the draft's own attention

    def of_verifying(self, load: Load, drafts: int) -> float:
        per_key = self.key + self.drafted_row_key * drafts / load.sequences
        return self.verify[load.sequences + drafts] + load.keys * per_key

    def of_drafting(self, load: Load, sequences: int) -> float:
        return (
            self.draft[sequences] + load.keys * self.draft_key * sequences / load.sequences
            if sequences
            else 0
        )


class Record:
    """Follows how one source of proposals fares, and corrects its confidences by that."""

    def __init__(self) -> None:
        self.recent: deque[list[float]] = deque(maxlen=_REMEMBERED_PROPOSALS)  # their confidences
        self._right = self._expected = 0.0

    @property
    def trust(self) -> float:
        return (self._right + _PRIOR_TOKENS) / (self._expected + _PRIOR_TOKENS)

    def observe(self, proposal: Proposal, sampled: list[int]) -> None:
        self.recent.append(proposal.confidence)
        for guess, confidence, token in zip(*proposal, sampled, strict=False):
            self._right = self._right * _DECAY + (guess == token)
            self._expected = self._expected * _DECAY + confidence
            if guess != token:
                break

    def survival(self, confidence: list[float]) -> list[float]:
        """Returns each token's chance of being kept."""
        trust = self.trust
        return list(itertools.accumulate((min(1.0, each * trust) for each in confidence), operator.mul))

    def typical(self) -> list[float]:
        """Returns the mean survival of recent proposals."""
        return [sum(each) / len(each) for each in zip(*map(self.survival, self.recent), strict=True)]


class AdaptivePolicy:
    """Maximises the step's expected tokens per second."""

    def __init__(self, costs: Mapping[int, StepCosts], *, sees_proposals: bool = True) -> None:
        """`costs` is by thread count. If it never sees a step's own proposals, all get about one length."""
        self.drafts = Record()
        self.repeats = Record()
        self._costs = costs
        self._sees_proposals = sees_proposals
        self._decisions: dict[tuple[int, int, int], bool] = {}
        self._steps = self._drafted_at = 0
        self._undrafted = 0.0  # seconds since the last draft
        self._probing_share = _PROBING_SHARE

    def should_draft(self, load: Load) -> bool:
        costs, key = self._costs_at(load.threads), (load.sequences, load.keys.bit_length(), load.threads)
        self._steps += 1
        has_news = self._steps - self._drafted_at <= 2 * _STEPS_PER_DECISION  # proposals are judged late
        if has_news and self._steps % _STEPS_PER_DECISION == 0:
            self._decisions.clear()
        if len(self.drafts.recent) >= _STEPS_PER_DECISION:
            if key not in self._decisions:
                self._decisions[key] = self._would_pay(load, costs)
            if self._decisions[key]:
                self._probing_share = _PROBING_SHARE
            elif self._undrafted * self._probing_share >= costs.of_drafting(load, load.sequences):
                self._probing_share = max(_LEAST_PROBING_SHARE, self._probing_share / 2)
            else:
                self._undrafted += costs.of_verifying(load, 0)
                return False
        self._undrafted, self._drafted_at = 0.0, self._steps
        return True

    def least_repeat_confidence(self, load: Load) -> float:
        """Returns what a repeat's token needs to pay for its row, in a step without drafts."""
        costs, count = self._costs_at(load.threads), load.sequences
        plain = costs.of_verifying(load, 0)
        row = min(costs.of_verifying(load, 1) - plain, (costs.of_verifying(load, count) - plain) / count)
        return _REPEAT_MARGIN * row * count / plain / self.repeats.trust

    def lengths(self, survivals: list[list[float]], load: Load, *, drafted: int = 0) -> list[int]:
        """Returns how much of each proposal to verify, after the draft model ran for `drafted` sequences."""
        # Survival only falls along a proposal, so the best candidates always form prefixes.
        candidates = sorted(
            ((chance, index) for index, survival in enumerate(survivals) for chance in survival), reverse=True
        )
        count, _ = _best_count(
            [chance for chance, _ in candidates], load, self._costs_at(load.threads), drafted
        )
        lengths = [0] * len(survivals)
        for _, index in candidates[:count]:
            lengths[index] += 1
        return lengths

    def _would_pay(self, load: Load, costs: StepCosts) -> bool:
        """Judges by a typical batch, drawn evenly from the recent proposals' tokens."""
        recent = (
            list(map(self.drafts.survival, self.drafts.recent))
            if self._sees_proposals
            else [self.drafts.typical()]
        )
        chances = sorted(itertools.chain.from_iterable(recent), reverse=True)
        stride = len(recent) / load.sequences
        typical = [chances[int((index + 0.5) * stride)] for index in range(int(len(chances) / stride))]
        _, rate = _best_count(typical, load, costs, load.sequences)
        return rate >= (1 - _TOLERATED_LOSS) * load.sequences / costs.of_verifying(load, 0)

    def _costs_at(self, threads: int) -> StepCosts:
        return self._costs[min(self._costs, key=lambda measured: abs(measured - threads))]


def _best_count(chances: list[float], load: Load, costs: StepCosts, drafted: int) -> tuple[int, float]:
    """Returns how many of the descending `chances` to verify, and the expected tokens per second."""
    fixed = costs.of_drafting(load, drafted) + load.keys * costs.key
    per_draft = load.keys * costs.drafted_row_key / load.sequences
    expected = itertools.accumulate(chances, initial=float(load.sequences))
    rates = [
        tokens / (fixed + count * per_draft + seconds)
        for count, (tokens, seconds) in enumerate(zip(expected, costs.verify[load.sequences :], strict=False))
    ]
    best = max(rates)
    return rates.index(best), best
