"""Reads request bodies. Their limits are checked as the bytes arrive, before anything is decoded."""

import asyncio
from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple, TypeVar

from aiohttp import web

from pdserve_api.image_files import MAX_REQUEST_IMAGE_BYTES
from pdserve_router.budget import Account
from pdserve_router.errors import ApiError
from pdserve_router.fleet.fleet import Fleet
from pdserve_router.generation.lane import Lane
from pdserve_router.generation.sizes import INTEGER, TOKEN
from pdserve_router.text.chat import Chat
from pdserve_router.timeouts import Timeouts

Body = TypeVar("Body")

# Decoding holds up the streams, so a body may be only as large as the model's context can justify.
BYTES_PER_TOKEN = 32
MIN_BYTE_LIMIT = 4 * 2**20
IMAGE_BYTE_LIMIT = MAX_REQUEST_IMAGE_BYTES * 4 // 3  # of `data:` URLs, on top of that
MAX_DEPTH = 128
MAX_NODES = 2**17  # objects, arrays and fields
MAX_VALUES = 2**20  # and one for each token of the context

_CHUNK_BYTES = 2**16
_CHUNKS_AT_ONCE = 8  # of all large bodies, in one turn of the loop
_NODE_BYTES = 200  # once it is decoded
_WORKING_COPIES = 3  # of a chat's text, while it is escaped, templated and joined
_MOST_TOKENS = 2**21  # about where tokenising gives up
_BEYOND_16_BITS = (b"\xf0", b"\xf1", b"\xf2", b"\xf3", b"\xf4", b"\\ud", b"\\uD")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},:'))
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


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
        for_images = IMAGE_BYTE_LIMIT if prompt_of and self._fleet.takes_images else 0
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

    async def _receive(self, request: web.Request, account: Account, shape: "JsonMeter", limit: int) -> bytes:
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


class JsonMeter:
    """Measures JSON, in chunks that may be cut anywhere. Whether it is valid is the decoder's to say."""

    def __init__(self, max_values: int) -> None:
        self._max_values = max_values
        self._open_escape = b""
        self._in_string = 0
        self._depth = 0
        self.deepest = self.nodes = self.commas = 0
        self.character_bytes = 1  # Python stores every character of a string at the width of the widest
        self._tail = b""

    def feed(self, chunk: bytes) -> None:
        self._note_width(self._tail + chunk)
        data = (self._open_escape + chunk).replace(b"\\\\", b"")
        self._open_escape = b"\\" if data.endswith(b"\\") else b""
        between_quotes = data.replace(b'\\"', b"").translate(None, _NOT_STRUCTURE).split(b'"')
        structure = b"".join(between_quotes[self._in_string :: 2])
        self._in_string ^= (len(between_quotes) - 1) % 2
        steps = memoryview(structure.translate(_DEPTH_STEPS, b",:")).cast("b")
        depths = list(accumulate(steps, initial=self._depth))
        self._depth, self.deepest = depths[-1], max(self.deepest, max(depths))
        self.nodes += sum(map(structure.count, b"[{:"))
        self.commas += structure.count(b",")
        if self.deepest > MAX_DEPTH:
            raise ApiError(f"the body is nested more than {MAX_DEPTH} levels deep")
        if self.nodes > MAX_NODES:
            raise ApiError(f"the body has more than {MAX_NODES} objects, arrays and fields", status=413)
        if self.commas >= self._max_values:
            raise ApiError(f"the body has more than {self._max_values} values", status=413)

    def _note_width(self, data: bytes) -> None:
        self._tail = data[-2:]  # an escape may be cut
        if self.character_bytes < 4 and not (data.isascii() and (b"\\" not in data or b"\\u" not in data)):
            self.character_bytes = 4 if any(start in data for start in _BEYOND_16_BITS) else 2


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ApiError(f"the body is larger than {limit} bytes", status=413)
