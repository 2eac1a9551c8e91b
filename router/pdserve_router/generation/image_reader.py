"""Gets the files of a chat's images, from `data:` URLs or from allowed hosts, and checks their headers."""

import asyncio
import binascii
import hashlib
import re
from collections.abc import Callable, Iterable
from functools import partial

from pdserve_api.image_files import (
    MAX_IMAGE_BYTES,
    MAX_IMAGES,
    MAX_REQUEST_IMAGE_BYTES,
    ImageError,
    read_header,
)
from pdserve_api.image_processors import ImageProcessor
from pdserve_router.budget import Account
from pdserve_router.errors import ApiError
from pdserve_router.generation.image_hosts import ImageHosts
from pdserve_router.generation.lane import Lane
from pdserve_router.text.chat import Chat, Image
from pdserve_router.text.images import ImageFile, Pictures

_DATA_URL = re.compile(r"data:[^,]{0,255};base64,", re.IGNORECASE)
_DECODED_AT_ONCE = 2**19  # characters, for which the streams wait about a millisecond
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class ImageReader:
    """Reads images within the limits on their number and bytes."""

    def __init__(self, hosts: Iterable[str], fetch_seconds: float) -> None:
        self._hosts = ImageHosts(hosts)
        self._fetch_seconds = fetch_seconds
        self._lane = Lane("images")

    async def read(
        self, chat: Chat, processor: ImageProcessor | None, salt: str, account: Account
    ) -> Pictures | None:
        """Equal files have equal digests only under one `salt`, so that tenants share no cached image."""
        if not (images := chat.images):
            return None
        if processor is None:
            raise _refusal(images[0], "is an image, but this model takes only text", "unsupported_parameter")
        instructions = Chat([turn for turn in chat.turns[1:] if turn.role == "system"])
        if misplaced := instructions.images:  # a format may move these turns, and their images would swap
            raise _refusal(misplaced[0], "is an image in a later system message; send it as the user's")
        if len(images) > MAX_IMAGES:
            raise _refusal(images[MAX_IMAGES], f"is one image too many: a request may have {MAX_IMAGES}")
        pictures, total = Pictures(processor, {}), 0
        deadline = asyncio.get_running_loop().time() + self._fetch_seconds

        def count(size: int, more: int) -> None:
            nonlocal total
            if size > MAX_IMAGE_BYTES:
                raise ImageError(f"is larger than {MAX_IMAGE_BYTES >> 20} MiB")
            if (total := total + more) > MAX_REQUEST_IMAGE_BYTES:
                raise ImageError(f"takes the request's images over {MAX_REQUEST_IMAGE_BYTES >> 20} MiB")
            account.reserve(2 * more)  # its pieces, and then the whole

        for image in images:
            try:
                load = await self._source(image.url, deadline, count)
                pictures.files[image.name] = await self._lane.run(partial(_file, load, salt), len(image.url))
            except ImageError as error:
                raise _refusal(image, str(error)) from None
        return pictures

    async def aclose(self) -> None:
        self._lane.close()
        await self._hosts.aclose()

    async def _source(
        self, url: str, deadline: float, count: Callable[[int, int], None]
    ) -> Callable[[], bytes]:
        if head := _DATA_URL.match(url):
            size = (len(url) - head.end()) * 3 // 4 - url[-2:].count("=")
            count(size, max(0, size))
            return partial(_from_base64, url, head.end())
        if url[:5].lower() == "data:":
            raise ImageError("is a `data:` URL that does not start like `data:image/png;base64,`")
        try:
            async with asyncio.timeout_at(deadline):
                return partial(b"".join, await self._hosts.fetch(url, count))
        except TimeoutError:
            raise ImageError(f"did not arrive within {self._fetch_seconds:g} s") from None


def _file(load: Callable[[], bytes], salt: str) -> ImageFile:
    digest = hashlib.sha256(hashlib.sha256(salt.encode()).digest())
    digest.update(data := load())
    return ImageFile(data, digest.digest(), read_header(data).upright_size)


def _from_base64(url: str, start: int) -> bytes:
    """Takes either alphabet, lines of any length, and an end without padding."""
    pieces, rest = [], b""
    try:
        for at in range(start, len(url), _DECODED_AT_ONCE):
            text = rest + url[at : at + _DECODED_AT_ONCE].encode("ascii").translate(_URL_SAFE, b" \t\r\n=")
            whole = len(text) - len(text) % 4
            pieces.append(binascii.a2b_base64(text[:whole], strict_mode=True))
            rest = text[whole:]
        pieces.append(binascii.a2b_base64(rest + b"=" * (-len(rest) % 4), strict_mode=True))
    except ValueError:
        raise ImageError("is not valid base64") from None
    return b"".join(pieces)


def _refusal(image: Image, fault: str, code: str = "invalid_image") -> ApiError:
    return ApiError(f"`{image.name}` {fault}", param=image.name, code=code)
