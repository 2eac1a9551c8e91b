"""Decides how many proposed tokens to verify. No choice made here can change a request's tokens."""

import itertools
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from pdserve_worker.speculation.interface import Proposal

_REMEMBERED_PROPOSALS = 48
_STEPS_PER_DECISION = 8
_STEPS_PER_PROBE = 64  # while drafting is off, one step in this many looks whether it would pay again
_TOLERATED_LOSS = 0.01  # keeps a draft that costs next to nothing switched on


class Policy(Protocol):
    """Decides whether to draft, and how much of each proposal to verify.

    `drafted` is false for proposals that cost nothing, made while drafting is off.
    """

    def should_draft(self, sequences: int, threads: int) -> bool: ...

    def lengths(self, proposals: list[Proposal], threads: int, *, drafted: bool = True) -> list[int]: ...


class StaticPolicy:
    def should_draft(self, sequences: int, threads: int) -> bool:
        return True

    def lengths(self, proposals: list[Proposal], threads: int, *, drafted: bool = True) -> list[int]:
        return [len(proposal.tokens) for proposal in proposals]


@dataclass(frozen=True)
class StepCosts:
    verify: list[float]  # seconds, by the number of rows
    draft: list[float]  # seconds, by the number of sequences


class AdaptivePolicy:
    """Maximises the step's expected tokens per second."""

    def __init__(self, costs: Mapping[int, StepCosts]) -> None:
        """`costs` is by thread count."""
        self._costs = costs
        self._recent: deque[list[float]] = deque(maxlen=_REMEMBERED_PROPOSALS)
        self._decisions: dict[tuple[int, int], bool] = {}
        self._steps = 0

    def should_draft(self, sequences: int, threads: int) -> bool:
        self._steps += 1
        if self._steps % _STEPS_PER_DECISION == 0:
            self._decisions.clear()
        if len(self._recent) < _STEPS_PER_DECISION or self._steps % _STEPS_PER_PROBE == 0:
            return True
        if (sequences, threads) not in self._decisions:
            self._decisions[sequences, threads] = self._would_pay(sequences, self._costs_at(threads))
        return self._decisions[sequences, threads]

    def lengths(self, proposals: list[Proposal], threads: int, *, drafted: bool = True) -> list[int]:
        survivals = [proposal.survival for proposal in proposals]
        if drafted:
            self._recent.extend(survivals)
        # Survival only falls along a proposal, so the best candidates always form prefixes.
        candidates = sorted(
            ((chance, index) for index, survival in enumerate(survivals) for chance in survival), reverse=True
        )
        costs, sequences = self._costs_at(threads), len(proposals)
        drafting = costs.draft[sequences] if drafted else 0
        count, _ = _best_count([chance for chance, _ in candidates], sequences, costs.verify, drafting)
        lengths = [0] * len(proposals)
        for _, index in candidates[:count]:
            lengths[index] += 1
        return lengths

    def _would_pay(self, sequences: int, costs: StepCosts) -> bool:
        """Judges by a typical batch, drawn evenly from the recent proposals' tokens."""
        chances = sorted(itertools.chain.from_iterable(self._recent), reverse=True)
        stride = len(self._recent) / sequences
        typical = [chances[int((index + 0.5) * stride)] for index in range(int(len(chances) / stride))]
        _, rate = _best_count(typical, sequences, costs.verify, costs.draft[sequences])
        return rate >= (1 - _TOLERATED_LOSS) * sequences / costs.verify[sequences]

    def _costs_at(self, threads: int) -> StepCosts:
        return self._costs[min(self._costs, key=lambda measured: abs(measured - threads))]


def _best_count(
    chances: list[float], sequences: int, verify: list[float], drafting: float
) -> tuple[int, float]:
    """How many of the descending `chances` to verify, and the expected tokens per second."""
    expected = itertools.accumulate(chances, initial=float(sequences))
    rates = [
        tokens / (drafting + seconds) for tokens, seconds in zip(expected, verify[sequences:], strict=False)
    ]
    best = max(rates)
    return rates.index(best), best
