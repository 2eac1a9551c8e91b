"""Hashes the keys of cached pages. Workers find pages by them, and routers find the workers."""

import hashlib
from array import array
from typing import NamedTuple

from pdserve_api.identity import Compatibility
from pdserve_api.wire import Request

_MOST_REPORTED_PAGES = 2**16  # by one worker, on average
_DIGEST_BYTES = 8


class KeyScheme(NamedTuple):
    """Says which tokens a page's state depends on."""

    page_tokens: int
    looks_ahead: bool  # also on the token after the page


def key_scheme(compatibility: Compatibility) -> KeyScheme:
    return KeyScheme(compatibility.layout.page_tokens, compatibility.speculative_method in ("mtp", "eagle3"))


def extend_keys(
    keys: list[bytes], request: Request, tokens: list[int], count: int, scheme: KeyScheme
) -> list[bytes]:
    """Extends `keys` to `count`. Each stands for the salt, adapter, tokens and images to its page's end.

    The hash is cryptographic, or a client could make another's request read a page of its choosing.
    """
    if len(keys) < count:
        size, ahead = scheme
        key = keys[-1] if keys else _first_key(request)
        packed = array("I", tokens[len(keys) * size : count * size + ahead])
        images: dict[int, bytes] = {}
        for image in request.images:
            place = b"%d-%d:" % (image.start, image.stop)
            images[image.start // size] = images.get(image.start // size, b"image:") + place + image.digest
        for start in range(0, (count - len(keys)) * size, size):
            if len(keys) in images:
                key = hashlib.sha256(images[len(keys)] + key).digest()
            key = hashlib.sha256(b"page:" + key + packed[start : start + size + ahead].tobytes()).digest()
            keys.append(key)
    return keys


def _first_key(request: Request) -> bytes:
    key = hashlib.sha256(b"salt:" + request.cache_salt.encode()).digest()
    return hashlib.sha256(b"adapter:" + key + request.adapter.encode()).digest() if request.adapter else key


def digest_of(key: bytes) -> int:
    """What a router is told of a key. Two keys with one digest cost only time."""
    return int.from_bytes(key[:_DIGEST_BYTES])


def reporting_stride(pages: int) -> int:
    """A worker that can cache so many pages reports only the digests that are multiples of this."""
    return max(1, -(-pages // _MOST_REPORTED_PAGES))
