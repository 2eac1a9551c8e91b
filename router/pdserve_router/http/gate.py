"""Counts and limits the requests in progress, and waits for them when the router drains."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator

from aiohttp import web

from pdserve_router.budget import Account, Budget
from pdserve_router.errors import ApiError
from pdserve_router.http.connections import STALL_SECONDS, Connection
from pdserve_router.http.middleware import HEAD_BYTES, LOG, TENANT
from pdserve_router.shared import Shared

MAX_OPEN_REQUESTS = 4096  # in each process

_REQUEST_BYTES = 24 << 10  # its tasks, log and response


class _OpenRequest:
    """Lets the gate and the budget end a request."""

    def __init__(self, request: web.Request) -> None:
        self.tenant = request[TENANT].id
        self.priority = request[TENANT].settings.priority
        self.deadline = asyncio.timeout(None)
        self.error: ApiError | None = None
        self._connection = Connection.of(request)
        self._body = request.content
        self._stalls_at = request[LOG].started + STALL_SECONDS

    @property
    def is_stalled(self) -> bool:
        return self._connection.is_stalled if self._body.is_eof() else time.perf_counter() > self._stalls_at

    def end(self, error: ApiError) -> None:
        if self.error is None and not self.deadline.expired():
            self.error = error
            self.deadline.reschedule(0)


class Gate:
    """Admits requests up to a limit, and none once the router drains."""

    def __init__(self, budget: Budget, shared: Shared) -> None:
        self.everywhere = shared.tally("open requests")
        self._budget = budget
        self._open: dict[_OpenRequest, None] = {}  # oldest first
        self._empty = asyncio.Event()
        self._empty.set()
        self._draining = False

    @property
    def open_requests(self) -> int:
        return len(self._open)

    def snapshot(self) -> set[object]:
        """The requests that are open now."""
        return set(self._open)

    def refuse_if_draining(self) -> None:
        if self._draining:
            raise ApiError("the router is shutting down", status=503, code="draining")

    @contextlib.asynccontextmanager
    async def admit(self, request: web.Request) -> AsyncIterator[Account]:
        """The block must last until the reply has been written. It counts its bytes in the account."""
        self.refuse_if_draining()
        own = _OpenRequest(request)
        if self.open_requests >= MAX_OPEN_REQUESTS:
            self._make_way(own)
        self._open[own] = None
        self.everywhere.add(1)
        self._empty.clear()
        try:
            async with own.deadline:
                with contextlib.closing(Account(self._budget, own, own.tenant)) as account:
                    account.reserve(_REQUEST_BYTES + 2 * request[HEAD_BYTES])
                    yield account
        except TimeoutError:
            if not own.deadline.expired():
                raise
            raise own.error or ApiError(
                "the router shut down before this request finished", status=503, code="draining"
            ) from None
        finally:
            del self._open[own]
            self.everywhere.add(-1)
            if not self._open:
                self._empty.set()

    async def drain(self, seconds: float) -> None:
        """Returns once no request is left. Those that outlast `seconds` end with an error."""
        self._draining = True
        end = asyncio.get_running_loop().time() + seconds
        for each in self._open:
            if each.error is None:
                each.deadline.reschedule(end)
        await self._empty.wait()

    def _make_way(self, own: _OpenRequest) -> None:
        """Ends a stalled request, or the newest of a lower priority, or that of an equal with twice as many.

        If there is none, it refuses.
        """
        error = ApiError(
            f"the router is at its limit of {MAX_OPEN_REQUESTS} open requests",
            status=429,
            code="too_many_requests",
        )
        running = [each for each in self._open if each.error is None]
        victim = next((each for each in running if each.is_stalled), None)
        if victim is None and (lower := [each for each in reversed(running) if each.priority < own.priority]):
            victim = min(lower, key=lambda each: each.priority)
        counts = Counter(each.tenant for each in running if each.priority == own.priority)
        if victim is None and (most := max(counts.values(), default=0)) > 2 * (counts[own.tenant] + 1):
            victim = next(each for each in reversed(running) if counts[each.tenant] == most)
        if victim is None:
            raise error
        victim.end(error)
