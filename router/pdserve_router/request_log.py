"""Logs one line of JSON for each request. It holds no part of a prompt or a reply."""

import logging
import re
import time
import uuid
from collections import Counter
from collections.abc import Mapping

from pdserve_router.errors import ApiError
from pdserve_router.fleet.misses import Miss, Precedent
from pdserve_router.fleet.statistics import Statistics
from pdserve_router.json_log import iso_time
from pdserve_router.tenants import Tenant
from pdserve_router.text.detokenizer import Delta

ID_HEADER = "X-Request-Id"

_USABLE_ID = re.compile(r"[\w.:/+=@-]{1,128}", re.ASCII)
_BEFORE_QUOTING = re.compile(r"""(?:[^:'"]|(?<=\w)'(?=s ))*""")  # what follows may quote the request
_CODES = {404: "not_found", 405: "method_not_allowed", 408: "request_timeout", 413: "request_too_large"}
_SECONDS = ("queue_seconds", "prefill_seconds", "transfer_seconds", "decode_seconds")
_TRACE_HEADERS = ("traceparent", "tracestate")
_COUNTS = ("spec_steps", "spec_accepted", "retractions", "failovers")

logger = logging.getLogger("pdserve.requests")


class RequestLog:
    """Collects one request's counts and times, and writes its log line."""

    def __init__(self, route: str, headers: Mapping[str, str]) -> None:
        given_id = headers.get(ID_HEADER, "")
        self.arrived, self.started = time.time(), time.perf_counter()
        self.unique = uuid.uuid4().hex  # a client may use one id twice
        self.request_id = given_id if _USABLE_ID.fullmatch(given_id) else self.unique
        self.reply_id: str | None = None
        self.tenant: Tenant | None = None  # None until its key is accepted
        self.trace_headers = {name: headers[name] for name in _TRACE_HEADERS if name in headers}
        self.trace_id: str | None = None
        self.precedent: Precedent | None = None  # of its first prompt
        self.choices_per_prompt = 1
        self.statistics: list[Statistics] = []  # one for each choice
        self.route = route
        self.first_token_seconds: float | None = None
        self.prompt_tokens = self.completion_tokens = 0
        self.finishes = Counter[str]()

    def begin(self, statistics: list[Statistics]) -> None:
        """A request that starts over on another model forgets what it had generated."""
        self.statistics, self.finishes = statistics, Counter()
        self.prompt_tokens = self.completion_tokens = 0

    def count(self, delta: Delta, prompt_tokens: int) -> None:
        if self.first_token_seconds is None:
            self.first_token_seconds = self._elapsed()
        self.prompt_tokens += prompt_tokens
        self.completion_tokens += len(delta.tokens)
        if delta.finish:
            self.finishes[delta.finish] += 1

    @property
    def cached_tokens(self) -> int:
        """A prompt counts once, as in a reply's usage."""
        return sum(each.cached_tokens for each in self.statistics[:: self.choices_per_prompt])

    @property
    def miss(self) -> Miss | None:
        return self.precedent.explain(self.statistics[0]) if self.precedent and self.statistics else None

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
                **({"trace_id": self.trace_id} if self.trace_id else {}),
                "tenant": self.tenant.name if self.tenant else None,
                "route": self.route,
                "status": status,
                "error": error and error_code(error),
                "seconds": self._elapsed(),
            }
            message = _summary(error) if error else "answered" if status < 400 else "the client left"
            logger.log(level, message, extra={"fields": fields | self._work() if self.statistics else fields})

    @property
    def revision(self) -> str:
        """The revision that has, or last had, the first choice. It is empty off a cluster."""
        return self.statistics[0].revision if self.statistics else ""

    def _work(self) -> dict[str, object]:
        totals = {name: sum(getattr(each, name) for each in self.statistics) for name in _SECONDS + _COUNTS}
        workers = {url: name for each in self.statistics for url, name in each.workers.items()}
        steps, miss = totals["spec_steps"], self.miss
        return {
            "id": self.reply_id,
            "workers": list(workers),
            "worker_names": list(workers.values()),
            **({"revision": self.revision} if self.revision else {}),
            "choices": len(self.statistics),
            "finish_reasons": self.finishes,
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "cached_tokens": self.cached_tokens,
            "prefix_miss": miss.reason if miss else None,
            "changed_message": miss.message if miss else None,
            "first_token_seconds": self.first_token_seconds,
            **{name: round(total, 4) for name, total in totals.items()},
            "acceptance_length": round(1 + totals["spec_accepted"] / steps, 3) if steps else None,
        }

    def _elapsed(self) -> float:
        return round(time.perf_counter() - self.started, 4)


def error_code(error: ApiError) -> str:
    return error.code or _CODES.get(
        error.status, "internal_error" if error.status >= 500 else "invalid_request"
    )


def _summary(error: ApiError) -> str:
    match = _BEFORE_QUOTING.match(str(error))
    summary = match[0].strip() if match else ""
    return f"{summary} ({error.param})" if error.param and error.code != "unknown_parameter" else summary
