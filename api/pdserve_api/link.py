"""Sends and receives typed messages over a link: an ordered WebSocket with heartbeats."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from http import HTTPStatus
from typing import Any, Generic, TypeVar

import aiohttp
import msgspec
from aiohttp import web

from pdserve_api.keys import Keys, authorization, has_secret
from pdserve_api.wire import (
    HEARTBEAT_SECONDS,
    MAX_FRAME_BYTES,
    SILENCE_SECONDS,
    WIRE_VERSION,
    WIRE_VERSION_HEADER,
    Heartbeat,
)

Incoming = TypeVar("Incoming")
Message = TypeVar("Message")

_CLOSE_SECONDS = 1.0
MAX_BACKLOG_BYTES = 4 * MAX_FRAME_BYTES
_encode = msgspec.msgpack.Encoder().encode


class LinkError(Exception):
    """The link could not be opened, or has ended."""


class WireVersionError(LinkError):
    """The other process has no such link, because its wire version differs."""

    def __init__(self, theirs: str | None) -> None:
        version = f"wire version {theirs}" if theirs else "another wire version"
        super().__init__(f"it speaks {version}, and this process speaks version {WIRE_VERSION}")


class Link(Generic[Incoming]):
    """One end of a link.

    `send` never blocks, so a slow or frozen peer delays nobody else. One too far behind loses its link.
    """

    def __init__(
        self, socket: aiohttp.ClientWebSocketResponse | web.WebSocketResponse, incoming: Any
    ) -> None:
        self._socket = socket
        self._decoder: msgspec.msgpack.Decoder[Incoming] = msgspec.msgpack.Decoder(incoming)
        self._frames: asyncio.Queue[bytes] = asyncio.Queue()
        self._backlog = 0  # bytes in `_frames`
        self._overflowed = False
        self._tasks = [asyncio.create_task(self._write())]

    @property
    def is_behind(self) -> bool:
        """Whether a sender that can wait should, to stay far from losing the link."""
        return self._backlog > MAX_BACKLOG_BYTES // 8 and not self._tasks[0].done()

    def send(self, message: msgspec.Struct) -> None:
        self._overflowed |= self._backlog > MAX_BACKLOG_BYTES
        if not self._overflowed:  # after a gap, nothing more may arrive
            self._frames.put_nowait(frame := _encode(message))
            self._backlog += len(frame)

    def start_heartbeats(self, heartbeat: Callable[[], Heartbeat] = Heartbeat) -> None:
        self._tasks.append(asyncio.create_task(self._beat(heartbeat)))

    async def receive(self) -> Incoming:
        try:
            frame = await self._socket.receive(timeout=SILENCE_SECONDS)
        except TimeoutError:
            raise LinkError(f"silent for {SILENCE_SECONDS:g} s") from None
        if self._overflowed:
            raise LinkError(f"it has left more than {MAX_BACKLOG_BYTES // 2**20} MiB unread")
        if frame.type is not aiohttp.WSMsgType.BINARY:
            raise LinkError("the connection closed")
        try:
            return self._decoder.decode(frame.data)
        except msgspec.DecodeError as error:
            raise LinkError(f"unreadable message: {error}") from None

    async def expect(self, kind: type[Message]) -> Message:
        """Receives the next message of the link's set-up."""
        if not isinstance(message := await self.receive(), kind):
            raise LinkError(f"it sent {type(message).__name__} in place of {kind.__name__}")
        return message

    async def flush(self) -> None:
        """Waits until what is queued has been sent, unless the peer has stopped reading."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._frames.join(), _CLOSE_SECONDS)

    async def aclose(self) -> None:
        try:
            await self.flush()
        finally:
            for task in self._tasks:
                task.cancel()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._socket.close(), _CLOSE_SECONDS)

    async def _write(self) -> None:
        while True:
            frame = await self._frames.get()
            with contextlib.suppress(ConnectionError):  # `receive` reports it
                await self._socket.send_bytes(frame)
            self._backlog -= len(frame)
            self._frames.task_done()

    async def _beat(self, heartbeat: Callable[[], Heartbeat]) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            self.send(heartbeat())


@contextlib.asynccontextmanager
async def connect(
    session: aiohttp.ClientSession, url: str, secret: Keys, incoming: Any, *, limits_frames: bool = True
) -> AsyncIterator[Link[Any]]:
    try:
        async with asyncio.timeout(SILENCE_SECONDS):
            socket = await session.ws_connect(
                url, headers=authorization(secret), max_msg_size=MAX_FRAME_BYTES if limits_frames else 0
            )
    except (aiohttp.ClientError, OSError) as error:
        if isinstance(error, aiohttp.WSServerHandshakeError) and error.status == HTTPStatus.NOT_FOUND:
            raise WireVersionError(
                error.headers.get(WIRE_VERSION_HEADER) if error.headers else None
            ) from None
        raise LinkError(f"cannot connect to {url}: {str(error) or 'no answer'}") from None
    async with contextlib.aclosing(Link[Any](socket, incoming)) as link:
        yield link


@contextlib.asynccontextmanager
async def accept(
    request: web.Request, socket: web.WebSocketResponse, incoming: Any
) -> AsyncIterator[Link[Any]]:
    try:
        await socket.prepare(request)
    except ConnectionError:  # the caller gave up, as a router does while a worker loads
        raise web.HTTPRequestTimeout from None
    async with contextlib.aclosing(Link[Any](socket, incoming)) as link:
        yield link


def require_secret(request: web.Request, secret: Keys) -> None:
    if not has_secret(request.headers, secret):
        raise web.HTTPUnauthorized(text="this route needs the deployment's internal secret")


def server_socket() -> web.WebSocketResponse:
    return web.WebSocketResponse(max_msg_size=MAX_FRAME_BYTES, compress=False)
