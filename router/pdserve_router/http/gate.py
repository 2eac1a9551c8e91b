"""Counts and limits the requests in progress, and waits for them when the router drains."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from pdserve_router.errors import ApiError

MAX_OPEN_REQUESTS = 4096


class Gate:
    """Admits requests up to a limit, and none once the router drains."""

    def __init__(self, max_requests: int = MAX_OPEN_REQUESTS) -> None:
        self._max_requests = max_requests
        self._deadlines: set[asyncio.Timeout] = set()  # one for each request, unset until a drain
        self._empty = asyncio.Event()
        self._empty.set()
        self._draining = False

    @property
    def open_requests(self) -> int:
        return len(self._deadlines)

    def refuse_if_draining(self) -> None:
        if self._draining:
            raise ApiError("the router is shutting down", status=503, code="draining")

    @contextlib.asynccontextmanager
    async def admit(self) -> AsyncIterator[None]:
        self.refuse_if_draining()
        if self.open_requests >= self._max_requests:
            raise ApiError(
                f"the router is at its limit of {self._max_requests} open requests",
                status=429,
                code="too_many_requests",
            )
        deadline = asyncio.timeout(None)
        self._deadlines.add(deadline)
        self._empty.clear()
        try:
            async with deadline:
                yield
        except TimeoutError:
            if not deadline.expired():
                raise
            raise ApiError(
                "the router shut down before this request finished", status=503, code="draining"
            ) from None
        finally:
            self._deadlines.remove(deadline)
            if not self._deadlines:
                self._empty.set()

    async def drain(self, seconds: float) -> None:
        """Returns once no request is left. Those that outlast `seconds` end with an error."""
        self._draining = True
        end = asyncio.get_running_loop().time() + seconds
        for deadline in self._deadlines:
            deadline.reschedule(end)
        await self._empty.wait()
