"""Logs one line of JSON for each request. Of what a client sent, it holds only the request id."""

import json
import logging
import re
import time
import uuid
from collections import Counter
from datetime import UTC, datetime

from pdserve_router.fleet.statistics import Statistics
from pdserve_router.text.detokenizer import Delta

ID_HEADER = "X-Request-Id"

_USABLE_ID = re.compile(r"[\w.:/+=@-]{1,128}", re.ASCII)
_SECONDS = ("queue_seconds", "prefill_seconds", "transfer_seconds", "decode_seconds")
_COUNTS = ("cached_tokens", "spec_steps", "spec_accepted", "retractions", "failovers")

logger = logging.getLogger("pdserve.requests")


def log_without_prefix() -> None:
    """Drops the time and level that start other lines, so that a collector can parse these."""
    logger.addHandler(logging.StreamHandler())
    logger.propagate = False


class RequestLog:
    """Collects one request's counts and times, and writes its log line."""

    def __init__(self, route: str, given_id: str) -> None:
        self.arrived, self.started = time.time(), time.perf_counter()
        self.unique = uuid.uuid4().hex  # a client may use one id twice
        self.request_id = given_id if _USABLE_ID.fullmatch(given_id) else self.unique
        self.reply_id: str | None = None
        self.statistics: list[Statistics] = []  # one for each choice
        self._route = route
        self._first_token: float | None = None
        self._prompt_tokens = self._completion_tokens = 0
        self._finishes = Counter[str]()

    def begin(self, statistics: list[Statistics]) -> None:
        """A request that starts over on another model forgets what it had generated."""
        self.statistics, self._finishes = statistics, Counter()
        self._prompt_tokens = self._completion_tokens = 0

    def count(self, delta: Delta, prompt_tokens: int) -> None:
        if self._first_token is None:
            self._first_token = self._elapsed()
        self._prompt_tokens += prompt_tokens
        self._completion_tokens += len(delta.tokens)
        if delta.finish:
            self._finishes[delta.finish] += 1

    def write(self, status: int, error_code: str | None) -> None:
        record = {
            "time": datetime.fromtimestamp(self.arrived, UTC).isoformat(timespec="milliseconds"),
            "request_id": self.request_id,
            "route": self._route,
            "status": status,
            "error": error_code,  # not the message, which may quote the request
            "seconds": self._elapsed(),
        }
        logger.info(json.dumps(record | self._work() if self.statistics else record, separators=(",", ":")))

    def _work(self) -> dict[str, object]:
        totals = {name: sum(getattr(each, name) for each in self.statistics) for name in _SECONDS + _COUNTS}
        steps = totals["spec_steps"]
        return {
            "id": self.reply_id,
            "workers": list(dict.fromkeys(url for each in self.statistics for url in each.workers)),
            "choices": len(self.statistics),
            "finish_reasons": self._finishes,
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "first_token_seconds": self._first_token,
            **{name: round(total, 4) for name, total in totals.items()},
            "acceptance_length": round(1 + totals["spec_accepted"] / steps, 3) if steps else None,
        }

    def _elapsed(self) -> float:
        return round(time.perf_counter() - self.started, 4)
