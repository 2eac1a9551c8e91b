"""Reads the headers of PNG, JPEG, WebP and GIF files, at a cost that only their length decides.

Pillow cannot do this in a router. As it opens a small file, it may unpack or allocate gigabytes.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from pdserve_api.errors import UserError

MAX_IMAGES = 256  # in a request
MAX_IMAGE_BYTES = 20 * 2**20
MAX_REQUEST_IMAGE_BYTES = 48 * 2**20
MAX_PIXELS = 2**26  # a phone's 64 megapixels fit
MAX_ASPECT = 200  # the longer side over the shorter

_MAX_PARTS = 2**16  # that come before the pixels
_EXIF = b"Exif\0\0"
_ORIENTATION = 0x0112
_INTEGERS = {3: "H", 4: "I"}  # by their EXIF types
_FIRST_SIDEWAYS = 5
_JPEG_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_JPEG_BARE_MARKERS = {0x00, 0x01, 0xFF, *range(0xD0, 0xD9)}
_JPEG_EXIF, _JPEG_SCAN = 0xE1, 0xDA


class ImageError(UserError):
    """An image cannot be used. The message goes on from the image's name."""


class Header(NamedTuple):
    kind: str  # as in its media type
    width: int  # as stored
    height: int
    orientation: int = 1  # EXIF's

    @property
    def upright_size(self) -> tuple[int, int]:
        return (self.height, self.width) if self.orientation >= _FIRST_SIDEWAYS else (self.width, self.height)


def read_header(data: bytes) -> Header:
    """Refuses an image that is beyond the limits on its pixels."""
    try:
        _, width, height, _ = header = _read(data)
    except (struct.error, IndexError):
        raise ImageError("is damaged: its header is cut short") from None
    if not width * height:
        raise ImageError("is damaged: its header gives it no pixels")
    if width * height > MAX_PIXELS:
        raise ImageError(f"has {width} x {height} pixels, above the limit of {MAX_PIXELS:,}")
    if max(width, height) > MAX_ASPECT * min(width, height):
        raise ImageError(f"has {width} x {height} pixels: one side is over {MAX_ASPECT} times the other")
    return header


def _read(data: bytes) -> Header:
    if data.startswith(b"\x89PNG\r\n\x1a\n"):
        return _png(data)
    if data.startswith(b"\xff\xd8\xff"):
        return _jpeg(data)
    if data.startswith(b"RIFF") and data.startswith(b"WEBPVP8", 8):
        return _webp(data)
    if data.startswith((b"GIF87a", b"GIF89a")):
        return Header("gif", *struct.unpack_from("<HH", data, 6))
    raise ImageError("is not a PNG, JPEG, WebP or GIF file")


def _png(data: bytes) -> Header:
    (width, height), at, orientation = struct.unpack_from(">II", data, 16), 8, 1
    for _ in _parts():
        length, kind = struct.unpack_from(">I4s", data, at)
        if kind in (b"eXIf", b"IDAT"):
            orientation = _orientation(data, at + 8, length) if kind == b"eXIf" else 1
            break
        at += 12 + length
    return Header("png", width, height, orientation)


def _jpeg(data: bytes) -> Header:
    at, width, height, orientation = 2, 0, 0, 0
    for _ in _parts():
        if data[at] != 0xFF or (marker := data[at + 1]) in _JPEG_BARE_MARKERS:
            at += 1
            continue
        if marker == _JPEG_SCAN:
            break
        (length,) = struct.unpack_from(">H", data, at + 2)
        if marker in _JPEG_FRAMES:
            height, width = struct.unpack_from(">HH", data, at + 5)
        elif marker == _JPEG_EXIF and not orientation and data.startswith(_EXIF, at + 4):
            orientation = _orientation(data, at + 4, length - 2)
        at += 2 + length
    return Header("jpeg", width, height, orientation or 1)


def _webp(data: bytes) -> Header:
    if data.startswith(b"VP8 ", 12):
        width, height = struct.unpack_from("<HH", data, 26)
        return Header("webp", width % 2**14, height % 2**14)
    if data.startswith(b"VP8L", 12):
        (bits,) = struct.unpack_from("<I", data, 21)
        return Header("webp", 1 + bits % 2**14, 1 + (bits >> 14) % 2**14)
    width, height = (1 + int.from_bytes(side, "little") for side in struct.unpack_from("3s3s", data, 24))
    at, end = 12, min(len(data), 8 + int.from_bytes(data[4:8], "little"))
    for _ in _parts():
        if at + 8 > end:
            break
        kind, length = struct.unpack_from("<4sI", data, at)
        if kind == b"EXIF":
            return Header("webp", width, height, _orientation(data, at + 8, length))
        at += 8 + length + length % 2
    return Header("webp", width, height)


def _parts() -> Iterator[int]:
    yield from range(_MAX_PARTS)
    raise ImageError(f"has a header of more than {_MAX_PARTS:,} parts")


def _orientation(data: bytes, start: int, length: int) -> int:
    """Damaged EXIF data is ignored, as in a viewer."""
    tiff = memoryview(data)[start + len(_EXIF) * data.startswith(_EXIF, start) : start + length]
    order = "<" if bytes(tiff[:2]) == b"II" else ">"
    try:
        (table,) = struct.unpack_from(f"{order}I", tiff, 4)
        for entry in range(struct.unpack_from(f"{order}H", tiff, table)[0]):
            tag, kind, _, value = struct.unpack_from(f"{order}HHI4s", tiff, table + 2 + 12 * entry)
            if tag == _ORIENTATION and kind in _INTEGERS:
                found: int = struct.unpack_from(order + _INTEGERS[kind], value)[0]
                return found if 1 <= found <= 8 else 1
    except struct.error:
        pass
    return 1
