"""Sums what one request cost over all of its attempts."""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

from pdserve_api.wire import Output
from pdserve_router.fleet.fleet import Pair
from pdserve_router.fleet.prefixes import Held

_MAX_RECORDS = 16  # of a choice's attempts, and of an attempt's fills; a further one replaces the last


class Fill(NamedTuple):
    """One computation of a choice's context. Times are those of `time.perf_counter`."""

    ended: float
    queue_seconds: float
    prefill_seconds: float
    transfer_seconds: float
    cached_tokens: int

    @property
    def seconds(self) -> float:
        return self.queue_seconds + max(self.prefill_seconds, self.transfer_seconds)


@dataclass(slots=True)
class Attempt:
    """One dispatch of a choice to a pair of workers."""

    started: float
    decode_name: str
    prefill_name: str | None
    prefiller: str  # the URL of the worker whose cache could spare computing
    page_tokens: int | None  # None if that worker has no prefix cache
    fills: list[Fill] = field(default_factory=list)  # all but the first follow a retraction
    ended: float | None = None
    failure: str | None = None


@dataclass(slots=True)
class Statistics:
    """One choice's times and counts, for its usage and its log line."""

    cached_tokens: int = 0  # of the prompt, when the request started
    held: dict[str, Held] = field(default_factory=dict)  # just before that, by the URL of a prefiller
    queue_seconds: float = 0.0
    prefill_seconds: float = 0.0
    transfer_seconds: float = 0.0
    decode_seconds: float = 0.0
    spec_steps: int = 0
    spec_accepted: int = 0
    retractions: int = 0
    failovers: int = 0
    revision: str = ""  # of the latest attempt
    workers: dict[str, str] = field(default_factory=dict)  # names by URL, in the order of their first use
    attempts: list[Attempt] = field(default_factory=list)

    def begin_attempt(self, pair: Pair) -> Attempt:
        self.workers |= {worker.url: worker.name for worker in reversed(pair.workers)}
        info, prefill_name = pair.prefiller.info, pair.prefill.name if pair.prefill else None
        page_tokens = info.compatibility.layout.page_tokens if info.prefix_tokens else None
        attempt = Attempt(
            time.perf_counter(), pair.decode.name, prefill_name, pair.prefiller.url, page_tokens
        )
        self.attempts[_MAX_RECORDS - 1 :] = [attempt]
        return attempt

    def count_failover(self, cause: str) -> None:
        self.failovers += 1
        self.attempts[-1].failure = cause

    def count(self, output: Output, *, first: bool) -> None:
        self.decode_seconds += output.seconds
        if output.proposed:
            self.spec_steps += 1
            self.spec_accepted += len(output.tokens) - 1
        if (fill := output.fill) is not None:
            self.cached_tokens = fill.cached_tokens if first else self.cached_tokens
            self.queue_seconds += fill.queue_seconds
            self.prefill_seconds += fill.prefill_seconds
            self.transfer_seconds += fill.transfer_seconds
            self.retractions += fill.retractions
            seconds = fill.queue_seconds, fill.prefill_seconds, fill.transfer_seconds
            record = Fill(time.perf_counter() - output.seconds, *seconds, fill.cached_tokens)
            self.attempts[-1].fills[_MAX_RECORDS - 1 :] = [record]
