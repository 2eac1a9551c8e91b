"""Writes server-sent events, with keep-alive comments, since proxies drop idle connections."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable

from aiohttp import HttpVersion11, web

from pdserve_router.generation.choices import Shortcut
from pdserve_router.generation.job import Update
from pdserve_router.http.connections import Connection
from pdserve_router.http.middleware import STREAM
from pdserve_router.http.writing import SLICE_BYTES, write_slices

_KEEP_ALIVE = b": keep-alive\n\n"  # a comment, which clients skip
_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # or nginx would collect the chunks
}


class EventStream:
    """Writes one streamed reply.

    Its headers go out with its first bytes. Until then, an error still gets its own HTTP status.
    """

    def __init__(self, request: web.Request) -> None:
        self.response = web.StreamResponse(headers=_HEADERS)
        self.has_events = False
        self._request = request
        self._writing = asyncio.Lock()
        self._last_write = time.monotonic()

    def shortcut(self, render: Callable[[list[Update]], bytes]) -> Shortcut:
        """Returns a function that writes a small update at once, past aiohttp, whose writer is a coroutine.

        It declines before the stream has begun, and while the client lags. No `send` may be in progress.
        """
        connection, is_chunked = Connection.of(self._request), self._request.version >= HttpVersion11
        is_closing, write = connection.transport.is_closing, connection.transport.write

        def write_now(update: Update) -> bool:
            if not self.has_events or connection.is_paused or update.delta.logprobs or is_closing():
                return False
            if events := render([update]):
                write(b"%x\r\n%b\r\n" % (len(events), events) if is_chunked else events)
                self._last_write = time.monotonic()
            return True

        return write_now

    async def send(self, events: bytes) -> None:
        if self.has_events and 0 < len(events) <= SLICE_BYTES:  # one write needs no lock
            await self.response.write(events)
            self._last_write = time.monotonic()
        elif events:
            self.has_events = True
            await self._write(events)

    async def end(self, events: bytes) -> None:
        async with self._writing:
            await self.response.write_eof(events)

    @contextlib.asynccontextmanager
    async def kept_alive(self, interval: float) -> AsyncIterator[None]:
        task = asyncio.create_task(self._keep_alive(interval))
        try:
            yield
        finally:
            task.cancel()

    async def _keep_alive(self, interval: float) -> None:
        with contextlib.suppress(ConnectionError):  # the handler hears of it too
            while True:
                await asyncio.sleep(self._last_write + interval - time.monotonic())
                if time.monotonic() >= self._last_write + interval:
                    await self._write(_KEEP_ALIVE)

    async def _write(self, data: bytes) -> None:
        async with self._writing:
            if STREAM not in self._request:
                self._request[STREAM] = self.response
                await self.response.prepare(self._request)
            if len(data) > SLICE_BYTES:
                await write_slices(self._request, self.response, data)
            else:
                await self.response.write(data)
            self._last_write = time.monotonic()
