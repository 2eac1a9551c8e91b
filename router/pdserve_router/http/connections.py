"""Bounds clients' connections: their number, their idle time, and the bytes that wait in them."""

import asyncio
import math
import resource
import time
from collections import deque
from collections.abc import Callable
from typing import cast

from aiohttp import StreamReader, web

from pdserve_router.budget import Account, Budget
from pdserve_router.errors import ApiError
from pdserve_router.processes import Processes
from pdserve_router.timeouts import Timeouts

MAX_CONNECTIONS = 8192
MAX_HEAD_BYTES = 128 << 10  # new connections queue behind the parsing of others' headers
STALL_SECONDS = 1.0  # a client that keeps the router waiting for this long is the first to make way

_CONNECTION_BYTES = 16 << 10  # aiohttp's objects, and what is written without a pause
_UNSENT_BYTES = 8 << 10
_CLOSED_AT_ONCE = 64  # idle connections whose clients have left, in one turn of the loop
_HEAD_SLACK_BYTES = 256  # for the spaces and line ends that parsing drops
_HEAD_END = b"\r\n\r\n"
_HEAD_TOO_LARGE = (
    b"HTTP/1.1 431 Request Header Fields Too Large\r\nConnection: close\r\nContent-Type: text/plain\r\n\r\n"
    b"the request line and headers are larger than %d bytes\n" % MAX_HEAD_BYTES
)


def raise_open_files_limit() -> int:
    """Returns how many connections fit. The rest is for links, key files and a burst of new connections."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft = max(soft, min(hard, MAX_CONNECTIONS * 3 // 2))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return min(MAX_CONNECTIONS, soft * 2 // 3)


class Connections:
    """Holds the open connections. At the limit, the one that has been idle the longest makes way."""

    def __init__(self, budget: Budget, timeouts: Timeouts, limit: int, processes: Processes) -> None:
        self.processes = processes
        self.budget = budget
        self.timeouts = timeouts
        self.open: set[Connection] = set()
        self.idle: dict[Connection, asyncio.TimerHandle] = {}  # oldest first
        self._limit = limit
        self._abandoned = deque[asyncio.Transport]()

    def wrap(
        self, make_protocol: Callable[[], asyncio.Protocol], *, movable: bool
    ) -> Callable[[], "Connection"]:
        """`movable`: another of the router's processes may serve the connection."""
        return lambda: Connection(self, make_protocol(), movable=movable)

    def enforce_limit(self) -> None:
        if len(self.open) > self._limit:
            next(iter(self.idle)).abort()

    def close_soon(self, transport: asyncio.Transport) -> None:
        """Closes a few in each turn of the loop, since a client may leave thousands at once."""
        if not self._abandoned:
            asyncio.get_running_loop().call_soon(self._close_some)
        self._abandoned.append(transport)

    def _close_some(self) -> None:
        for _ in range(min(_CLOSED_AT_ONCE, len(self._abandoned))):
            self._abandoned.popleft().close()
        if self._abandoned:
            asyncio.get_running_loop().call_soon(self._close_some)


class Connection(asyncio.Protocol):
    """Stands between a socket and aiohttp. It is idle until a request's headers are complete."""

    def __init__(self, connections: Connections, inner: asyncio.Protocol, *, movable: bool) -> None:
        self._is_movable, self._has_moved = movable, False
        self._connections = connections
        self._inner = inner
        self._body: StreamReader | None = None  # of the latest request, which counts those bytes itself
        self._unclaimed = 0  # bytes of requests that have not begun
        self._head_room: int | None = MAX_HEAD_BYTES  # while a request's headers are arriving
        self._head_tail = b""
        self.is_paused = False  # its client takes less than is written
        self._paused_at = math.inf
        self._active_at = time.monotonic()

    @staticmethod
    def of(request: web.Request) -> "Connection":
        if request.transport is None or request.transport.is_closing():
            raise ConnectionResetError
        return cast(Connection, request.transport.get_protocol())

    @property
    def is_stalled(self) -> bool:
        is_half_sent = self._unclaimed > 0 and self in self._connections.idle
        return time.monotonic() > STALL_SECONDS + (self._active_at if is_half_sent else self._paused_at)

    def begin_request(self, request: web.Request) -> int:
        """Returns the size of its headers."""
        self._stop_idling()
        self._head_room = None
        head = len(request.raw_path) + sum(len(name) + len(value) + 4 for name, value in request.raw_headers)
        self._body = request.content if request.body_exists else None
        self._claim(head + _HEAD_SLACK_BYTES + (self._body.total_raw_bytes if self._body else 0))
        return head

    def end_request(self, *, had_key: bool) -> None:
        timeouts = self._connections.timeouts
        if not self._unclaimed and (self._body is None or self._body.is_eof()):
            self._head_room, self._head_tail = MAX_HEAD_BYTES, b""
        if self in self._connections.open:
            self._start_idling(timeouts.idle_with_key if had_key else timeouts.idle)

    def end(self, error: ApiError) -> None:
        self.abort()

    def abort(self) -> None:
        self._forget()
        self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        processes = self._connections.processes
        if self._is_movable and processes.hand_over(transport.get_extra_info("socket").fileno()):
            self._has_moved = True
            self.transport.close()  # only this process's descriptor; nothing has been read yet
            return
        self.transport.set_write_buffer_limits(_UNSENT_BYTES)
        self._inner.connection_made(transport)
        self._account = Account(self._connections.budget, self, None)
        self._connections.open.add(self)
        processes.connections.set_own(len(self._connections.open))
        self._start_idling(self._connections.timeouts.idle)
        self._connections.enforce_limit()
        self._settle()

    def connection_lost(self, exc: Exception | None) -> None:
        if not self._has_moved:
            self._forget()
            self._inner.connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._head_room is not None and not self._fits_head(data, self._head_room):
            self.transport.write(_HEAD_TOO_LARGE)
            self.transport.close()
            return
        body = self._body
        before = body.total_raw_bytes if body else 0
        self._inner.data_received(data)
        if not self._unclaimed:
            self._active_at = time.monotonic()
        self._unclaimed += len(data)
        self._claim(body.total_raw_bytes - before if body else 0)

    def eof_received(self) -> bool:
        """Returns whether the transport stays open for now."""
        if is_idle := self in self._connections.idle:
            self._connections.close_soon(self.transport)
        return is_idle

    def pause_writing(self) -> None:
        self.is_paused, self._paused_at = True, time.monotonic()
        self._inner.pause_writing()
        self._settle()

    def resume_writing(self) -> None:
        self.is_paused, self._paused_at = False, math.inf
        self._inner.resume_writing()
        self._settle()

    def _fits_head(self, data: bytes, room: int) -> bool:
        seen = self._head_tail + data[:room]
        self._head_room, self._head_tail = None if _HEAD_END in seen else room - len(data), seen[-3:]
        return self._head_room is None or self._head_room > 0

    def _claim(self, count: int) -> None:
        is_in_body = self._body is not None and not self._body.is_eof()  # so nothing can have followed it
        self._unclaimed = 0 if is_in_body else max(0, self._unclaimed - count)
        self._settle()

    def _settle(self) -> None:
        """A header is held both as bytes and as text."""
        held = _CONNECTION_BYTES + 2 * self._unclaimed + self.transport.get_write_buffer_size()
        self._account.add(held - self._account.size)

    def _start_idling(self, seconds: float) -> None:
        self._stop_idling()
        self._connections.idle[self] = asyncio.get_running_loop().call_later(seconds, self.transport.close)

    def _stop_idling(self) -> None:
        if timer := self._connections.idle.pop(self, None):
            timer.cancel()

    def _forget(self) -> None:
        self._stop_idling()
        self._connections.open.discard(self)
        self._connections.processes.connections.set_own(len(self._connections.open))
        self._account.close()
        self._body = None
