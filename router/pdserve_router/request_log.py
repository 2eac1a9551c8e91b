"""Logs one line of JSON for each request. It holds no part of a prompt or a reply."""

import logging
import re
import time
import uuid
from collections import Counter

from pdserve_router.errors import ApiError
from pdserve_router.fleet.statistics import Statistics
from pdserve_router.json_log import iso_time
from pdserve_router.text.detokenizer import Delta

ID_HEADER = "X-Request-Id"

_USABLE_ID = re.compile(r"[\w.:/+=@-]{1,128}", re.ASCII)
_BEFORE_QUOTING = re.compile(r"""(?:[^:'"]|(?<=\w)'(?=s ))*""")  # what follows may quote the request
_CODES = {404: "not_found", 405: "method_not_allowed", 408: "request_timeout", 413: "request_too_large"}
_SECONDS = ("queue_seconds", "prefill_seconds", "transfer_seconds", "decode_seconds")
_COUNTS = ("cached_tokens", "spec_steps", "spec_accepted", "retractions", "failovers")

logger = logging.getLogger("pdserve.requests")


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
        self._prompt_tokens = self.completion_tokens = 0
        self._finishes = Counter[str]()

    def begin(self, statistics: list[Statistics]) -> None:
        """A request that starts over on another model forgets what it had generated."""
        self.statistics, self._finishes = statistics, Counter()
        self._prompt_tokens = self.completion_tokens = 0

    def count(self, delta: Delta, prompt_tokens: int) -> None:
        if self._first_token is None:
            self._first_token = self._elapsed()
        self._prompt_tokens += prompt_tokens
        self.completion_tokens += len(delta.tokens)
        if delta.finish:
            self._finishes[delta.finish] += 1

    def write(self, status: int, error: ApiError | None, *, is_poll: bool) -> None:
        """Probes and other polls are logged only at the debug level, unless the client is at fault."""
        if is_poll and not 400 <= status < 499:
            level = logging.DEBUG
        else:
            level = logging.WARNING if status == 429 or status >= 500 else logging.INFO
        if logger.isEnabledFor(level):
            fields = {
                "time": iso_time(self.arrived),
                "request_id": self.request_id,
                "route": self._route,
                "status": status,
                "error": error and _code(error),
                "seconds": self._elapsed(),
            }
            message = _summary(error) if error else "answered" if status < 400 else "the client left"
            logger.log(level, message, extra={"fields": fields | self._work() if self.statistics else fields})

    def _work(self) -> dict[str, object]:
        totals = {name: sum(getattr(each, name) for each in self.statistics) for name in _SECONDS + _COUNTS}
        workers = {url: name for each in self.statistics for url, name in each.workers.items()}
        steps = totals["spec_steps"]
        return {
            "id": self.reply_id,
            "workers": list(workers),
            "worker_names": list(workers.values()),
            "choices": len(self.statistics),
            "finish_reasons": self._finishes,
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "first_token_seconds": self._first_token,
            **{name: round(total, 4) for name, total in totals.items()},
            "acceptance_length": round(1 + totals["spec_accepted"] / steps, 3) if steps else None,
        }

    def _elapsed(self) -> float:
        return round(time.perf_counter() - self.started, 4)


def _code(error: ApiError) -> str:
    return error.code or _CODES.get(
        error.status, "internal_error" if error.status >= 500 else "invalid_request"
    )


def _summary(error: ApiError) -> str:
    match = _BEFORE_QUOTING.match(str(error))
    summary = match[0].strip() if match else ""
    return f"{summary} ({error.param})" if error.param and error.code != "unknown_parameter" else summary
