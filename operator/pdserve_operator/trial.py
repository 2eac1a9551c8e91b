"""Compares a new revision's requests with those of the old ones. Nothing here does I/O."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pdserve_api.fleet_report import FleetReport, Outcomes

_MIN_FAULTS = 3
_MIN_FAULT_SHARE = 0.1
_CHANCE = 1e-4  # that a revision as good as the old one looks so bad; small, since we look again and again
_MAX_COMPARED = 2000  # requests of each side, which bounds the cost of the test

_TRIAL_REQUESTS = 5  # and as many more for each fault that the old revision would not have had
_TRIAL_SECONDS = 60
_SUSPECT_TRIAL_SECONDS = 600
_QUIET_SECONDS = 30  # without a request for this long, there is nothing to wait for


class Score(NamedTuple):
    """Counts one side's latest requests, over all routers."""

    requests: int
    faults: int
    cause: str


class Trial(NamedTuple):
    """Holds the evidence on a candidate revision."""

    candidate: Score
    others: Score
    has_traffic: bool

    @classmethod
    def of(cls, reports: Sequence[FleetReport], revision: str) -> "Trial":
        own = [each for each in reports if each.traffic and each.traffic.candidate == revision]
        own = [each for each in own if each.traffic and not each.traffic.rejected]
        idle = [each.idle_seconds for each in reports if each.idle_seconds is not None]
        return cls(
            _score(each.candidate for each in own),
            _score(each.others for each in own),
            has_traffic=min(idle, default=math.inf) < _QUIET_SECONDS,
        )

    @property
    def has_failed(self) -> bool:
        """By Fisher's exact test, so that requests that fail on any revision do not count against one."""
        new, old = self.candidate, self.others
        if new.faults < max(_MIN_FAULTS, _MIN_FAULT_SHARE * new.requests):
            return False
        faults, requests = new.faults + old.faults, new.requests + old.requests
        as_bad = sum(
            math.comb(faults, count) * math.comb(requests - faults, new.requests - count)
            for count in range(new.faults, min(faults, new.requests) + 1)
        )
        return as_bad / math.comb(requests, new.requests) < _CHANCE

    def is_open(self, seconds_served: float) -> bool:
        """Whether the old revision should keep its workers until more requests have shown the new one."""
        new, old = self.candidate, self.others
        excess = max(0, new.faults - new.requests * old.faults / max(1, old.requests))
        limit = _SUSPECT_TRIAL_SECONDS if excess else _TRIAL_SECONDS
        return self.has_traffic and new.requests < _TRIAL_REQUESTS * (1 + excess) and seconds_served < limit


def _score(parts: Iterable[Outcomes]) -> Score:
    succeeded, faults, cause = 0, set[str](), ""
    for each in parts:
        if succeeded + len(faults) < _MAX_COMPARED:
            succeeded, faults, cause = (
                succeeded + each.succeeded,
                faults | set(each.faults),
                each.cause or cause,
            )
    return Score(succeeded + len(faults), len(faults), cause)
