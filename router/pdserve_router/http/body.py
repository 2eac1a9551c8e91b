"""Reads request bodies. Their limits are checked as the bytes arrive, before anything is decoded."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from aiohttp import web

from pdserve_api.image_files import MAX_REQUEST_IMAGE_BYTES
from pdserve_router.budget import Account
from pdserve_router.errors import ApiError
from pdserve_router.fleet.fleet import Fleet
from pdserve_router.generation.lane import Lane
from pdserve_router.generation.sizes import INTEGER, TOKEN
from pdserve_router.http.json_meter import (
    JsonMeter,
)
from pdserve_router.text.chat import Chat
from pdserve_router.timeouts import Timeouts

Body = TypeVar("Body")

# Decoding holds up the streams, so a body may be only as large as the model's context can justify.
BYTES_PER_TOKEN = 32
MIN_BYTE_LIMIT = 4 * 2**20
IMAGE_BYTE_LIMIT = MAX_REQUEST_IMAGE_BYTES * 4 // 3  # of `data:` URLs, on top of that
MAX_VALUES = 2**20  # and one for each token of the context

_CHUNK_BYTES = 2**16
_CHUNKS_AT_ONCE = 8  # of all large bodies, in one turn of the loop
_NODE_BYTES = 200  # once it is decoded
_WORKING_COPIES = 3  # of a chat's text, while it is escaped, templated and joined
_MOST_TOKENS = 2**21  # about where tokenising gives up


class BodySize(NamedTuple):
    """A body's length, and the part of its reserved memory that is needed only until it is tokenised."""

    length: int
    working: int


class BodyReader:
    """Reads bodies within limits on their size, their shape and the time that they take."""

    def __init__(self, fleet: Fleet, timeouts: Timeouts) -> None:
        self._fleet = fleet
        self._timeouts = timeouts
        self._lane = Lane("parse")
        self._turns = asyncio.Semaphore(_CHUNKS_AT_ONCE)

    def close(self) -> None:
        self._lane.close()

    async def read(
        self,
        request: web.Request,
        account: Account,
        parse: Callable[[bytes], Body],
        prompt_of: Callable[[Body], object] | None = None,
    ) -> tuple[Body, BodySize]:
        """Reserves the body's memory, and parses it. It may be larger by the images in its prompt."""
        tokens = self._fleet.longest_request
        shape, limit = JsonMeter(MAX_VALUES + tokens), max(MIN_BYTE_LIMIT, BYTES_PER_TOKEN * tokens)
        may_take_images = self._fleet.takes_images or not tokens  # a sleeping deployment has yet to say
        for_images = IMAGE_BYTE_LIMIT if prompt_of and may_take_images else 0
        try:
            async with asyncio.timeout(self._timeouts.body):
                data = await self._receive(request, account, shape, limit + for_images)
        except web.RequestPayloadError:
            raise ApiError("the body does not match its Content-Encoding or Transfer-Encoding") from None
        except TimeoutError:
            raise ApiError(f"the body did not arrive within {self._timeouts.body:g} s", status=408) from None
        width, length = shape.character_bytes, min(len(data), limit)
        working = len(data) + _WORKING_COPIES * width * length + TOKEN * min(length, _MOST_TOKENS)
        account.reserve(width * len(data) + _NODE_BYTES * shape.nodes + INTEGER * shape.commas + working)
        body = await self._run(parse, data)
        if prompt_of and len(data) > limit:
            images = chat.images if isinstance(chat := prompt_of(body), Chat) else []
            # Some encoders write the slashes of base64, one character in 64, as two.
            if len(data) - sum(len(image.url) for image in images) * 33 // 32 > limit:
                raise ApiError(f"without its images, the body is larger than {limit} bytes", status=413)
        return body, BodySize(len(data), working)

    async def _run(self, work: Callable[[bytes], Body], data: bytes) -> Body:
        """In a thread, a large body holds up the streams for one pass over it at a time, and not for all."""
        return (
            work(data) if len(data) <= _CHUNK_BYTES else await self._lane.run(lambda: work(data), len(data))
        )

    async def _receive(self, request: web.Request, account: Account, shape: JsonMeter, limit: int) -> bytes:
        _check_size(request.content_length or 0, limit)
        chunks, size = list[bytes](), 0
        async for chunk in request.content.iter_chunked(_CHUNK_BYTES):
            size += len(chunk)
            _check_size(size, limit)  # a chunked or compressed body shows its size only now
            account.reserve(len(chunk))
            shape.feed(chunk)
            chunks.append(chunk)
            if size > _CHUNK_BYTES:
                async with self._turns:  # buffered chunks would come without a turn for the streams
                    await asyncio.sleep(0)
        if size <= _CHUNK_BYTES:
            return b"".join(chunks)
        return await self._lane.run(lambda: b"".join(chunks), size)  # several may end in one turn


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ApiError(f"the body is larger than {limit} bytes", status=413)
