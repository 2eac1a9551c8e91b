"""Decides which revisions take requests, and keeps the evidence by which the operator judges a new one."""

import hashlib
import os
import time
from collections import deque
from collections.abc import Callable

import msgspec

from pdserve_api.fleet_report import Outcomes, Traffic
from pdserve_api.launch import TRAFFIC_VARIABLE
from pdserve_router.shared import Shared

_WINDOW = 100  # outcomes kept for each side of a rollout
_FAULT_SECONDS = 10  # within which all that goes wrong on one worker is one fault


class _Outcome(msgspec.Struct, array_like=True):
    revision: str
    fault: str = ""  # its key; empty for a success
    cause: str = ""


class Revisions:
    """Follows the operator's `Traffic`. All processes of a router share that, and the outcomes."""

    def __init__(self, shared: Shared, on_change: Callable[[], None]) -> None:
        self.traffic = _first_traffic()
        self.on_outcome: Callable[[str, str], None] = lambda revision, result: None
        self.held = shared.tally("held")  # requests that wait for any worker
        self._on_change = on_change
        self._latest_request = shared.tally("latest request")  # in milliseconds of the monotonic clock
        self._probed = {""}  # local workers have no revision
        self._candidate, self._others = (deque[_Outcome](maxlen=_WINDOW) for _ in range(2))
        self._share_traffic = shared.channel("traffic", Traffic, self._adopt)
        self._share_outcome = shared.channel("outcome", _Outcome, self._keep)

    def follow(self, traffic: Traffic) -> None:
        self._adopt(traffic)
        self._share_traffic(traffic)

    def is_proven(self, revision: str) -> bool:
        return revision in self._probed or revision == self.traffic.stable

    def is_rejected(self, revision: str) -> bool:
        return self.traffic.rejected and revision == self.traffic.candidate

    def note_probe(self, revision: str) -> None:
        self._probed.add(revision)
        self._on_change()

    def goes_to_candidate(self, conversation: str) -> bool:
        """Every router agrees, and a higher percentage only adds conversations."""
        place = int(_digest(f"{self.traffic.candidate} {conversation}"), 16) % 100
        return place < (self.traffic.percent or 0)

    def note_request(self) -> None:
        self._latest_request.set_own(int(1000 * time.monotonic()))

    @property
    def idle_seconds(self) -> float | None:
        latest = max(self._latest_request.parts)
        return time.monotonic() - latest / 1000 if latest else None

    def note_success(self, revision: str) -> None:
        self._note(_Outcome(revision))

    def note_refusal(self, revision: str, conversation: str, cause: str) -> None:
        """Notes a request that the revision could not take. A client's retries are one fault."""
        self._note(_Outcome(revision, _digest(conversation), cause))

    def note_fault(self, revision: str, incarnation: str, cause: str) -> None:
        """Notes an attempt that a worker failed. One crash ends many, and says little of its revision."""
        self._note(_Outcome(revision, _digest(f"{incarnation} {time.time() // _FAULT_SECONDS}"), cause))

    def outcomes(self) -> tuple[Outcomes, Outcomes]:
        """The candidate's, and those of all other revisions."""
        return _summary(self._candidate), _summary(self._others)

    def _adopt(self, traffic: Traffic) -> None:
        if (traffic.candidate, traffic.rejected) != (self.traffic.candidate, self.traffic.rejected):
            self._candidate.clear()
            self._others.clear()
        if self.traffic.stable:
            self._probed.add(self.traffic.stable)  # its last workers still serve
        self.traffic = traffic
        self._on_change()

    def _note(self, outcome: _Outcome) -> None:
        if outcome.revision:
            self.on_outcome(outcome.revision, "failed" if outcome.fault else "ok")
        if self.traffic.candidate:
            self._keep(outcome)
            self._share_outcome(outcome)

    def _keep(self, outcome: _Outcome) -> None:
        window = self._candidate if outcome.revision == self.traffic.candidate else self._others
        if not outcome.fault or all(outcome.fault != each.fault for each in window):
            window.append(outcome)


def _first_traffic() -> Traffic:
    """A damaged value must not keep a router from starting. The operator soon sends the right one."""
    try:
        return msgspec.json.decode(os.environ.get(TRAFFIC_VARIABLE, "{}"), type=Traffic)
    except msgspec.DecodeError:
        return Traffic()


def _summary(window: deque[_Outcome]) -> Outcomes:
    failed = [each for each in window if each.fault]
    return Outcomes(
        succeeded=len(window) - len(failed),
        faults=[each.fault for each in failed],
        cause=failed[-1].cause if failed else "",
    )


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=6).hexdigest()
