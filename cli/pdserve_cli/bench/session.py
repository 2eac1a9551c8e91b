"""Keeps what load tests and GSM8K runs share: the server, the progress bar and the count of errors."""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from rich import progress
from rich.console import Console

from pdserve_api.errors import UserError
from pdserve_cli.bench.client import Client, Outcome, Reply
from pdserve_cli.endpoint import Endpoint, RequestError

_LOG_SECONDS = 10  # between two lines of progress, where there is no terminal
_MAX_FAILURES_IN_A_ROW = 32


class Session:
    """Makes a client for each stage of a run, and counts the errors of all."""

    def __init__(self, endpoint: Endpoint, body: Mapping[str, Any], seed: int) -> None:
        self.endpoint = endpoint
        self.body = dict(body)
        self.seed = seed
        self.errors: Counter[str] = Counter()
        self.tokens_are_chunks = False
        self._console = Console(stderr=True)

    def warm_up(self) -> None:
        """Also finds a wrong key, model or setting, before it fails every request."""
        outcome = Client(self.endpoint, self.body).chat("Say hello.", max_tokens=16, seed=self.seed)
        if isinstance(outcome, RequestError):
            raise outcome

    @contextlib.contextmanager
    def stage(self, name: str, total: int | None, *, streams: int, done: int = 0) -> Iterator[Client]:
        """A client whose requests move a progress bar. It gives up on a server that only fails."""
        columns = (
            progress.TextColumn("{task.description}"),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.fields[rate]}"),
            progress.TimeRemainingColumn(),
        )
        is_live = self._console.is_terminal
        bar = progress.Progress(
            *columns, console=self._console, transient=True, refresh_per_second=2, disable=not is_live
        )
        task = bar.add_task(name, total=total, completed=done, rate="")
        lock, counts = threading.Lock(), Counter(done=done)
        started = logged = time.monotonic()

        def count(outcome: Outcome) -> None:
            nonlocal logged
            with lock:
                counts["done"] += 1
                if isinstance(outcome, Reply):
                    counts["tokens"] += outcome.tokens
                    counts["in a row"] = 0
                    self.tokens_are_chunks |= outcome.tokens_are_chunks
                else:
                    counts.update(["errors", "in a row"])
                    self.errors[str(outcome)] += 1
                now = time.monotonic()
                rate = f"{counts['tokens'] / (now - started):,.0f} tokens/s, {counts['errors']} errors"
                bar.update(task, advance=1, rate=rate)
                if not is_live and (now - logged >= _LOG_SECONDS or counts["done"] == total):
                    logged = now
                    self._console.out(f"{name}: {counts['done']}/{total or '?'}, {rate}", highlight=False)
                # An overloaded server refuses quickly, so its refusals also come in long rows.
                is_busy = isinstance(outcome, RequestError) and outcome.status == 429
                if counts["in a row"] >= _MAX_FAILURES_IN_A_ROW + streams and not is_busy:
                    raise ServerLostError(f"stopped after {counts['in a row']} failures in a row: {outcome}")

        with bar:
            yield Client(self.endpoint, self.body, count)


class ServerLostError(UserError):
    """Stops a run whose requests keep failing. What was measured until then is still reported."""
