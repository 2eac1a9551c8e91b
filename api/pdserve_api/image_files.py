"""Reads PNG, JPEG, WebP and GIF files: routers their headers, and prefill workers their pixels.

Pillow is imported on first use, so a deployment that gets no image never loads it.
"""

import contextlib
import io
from collections.abc import Iterator
from typing import TYPE_CHECKING

from pdserve_api.errors import UserError

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_IMAGES = 256  # in a request
MAX_IMAGE_BYTES = 20 * 2**20
MAX_REQUEST_IMAGE_BYTES = 48 * 2**20
MAX_PIXELS = 2**26  # a phone's 64 megapixels fit
MAX_ASPECT = 200  # the longer side over the shorter

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
# Each read is a turn of Pillow's Python, and each scan a pass over all pixels.
_MAX_READS = 2**16
_MAX_SCANS = 1024
_START_OF_SCAN = b"\xff\xda"
_ORIENTATION = 0x0112
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
_FIRST_SIDEWAYS = 5


class ImageError(UserError):
    """An image cannot be used. The message goes on from the image's name."""


def upright_size(data: bytes) -> tuple[int, int]:
    """Returns the width and height that `decode` will give, from the header alone."""
    with _opened(data) as image:
        width, height = image.size
        return (height, width) if _orientation(image) >= _FIRST_SIDEWAYS else (width, height)


def media_type(data: bytes) -> str:
    with _opened(data) as image:
        return f"image/{'jpeg' if image.format == 'MPO' else str(image.format).lower()}"


def decode(data: bytes) -> "Image":
    """Returns the first frame as a viewer shows it: upright, and in RGB or RGBA of 8 bits."""
    from PIL import Image

    with _opened(data) as image:
        turn = _TURNS.get(_orientation(image))
        image.load()
        if image.mode.startswith("I"):  # grey of 16 bits, which `convert` would clip
            image = image.point(lambda value: value / 257 + 0.5).convert("L")
        if image.mode != (mode := "RGBA" if image.has_transparency_data else "RGB"):
            image = image.convert(mode)
        return image.transpose(Image.Transpose[turn]) if turn else image


class _CountedReads(io.BytesIO):
    reads = 0

    def read(self, size: int | None = -1) -> bytes:
        self.reads += 1
        if self.reads > _MAX_READS:
            raise ImageError("is cut into too many pieces")
        return super().read(size)


@contextlib.contextmanager
def _opened(data: bytes) -> Iterator["Image"]:
    from PIL import Image, UnidentifiedImageError

    try:
        image = Image.open(_CountedReads(data), formats=_FORMATS)
        width, height = image.size
        if width * height > MAX_PIXELS:
            raise ImageError(f"has {width} x {height} pixels, above the limit of {MAX_PIXELS:,}")
        if max(width, height) > MAX_ASPECT * min(width, height):
            raise ImageError(f"has {width} x {height} pixels: one side is over {MAX_ASPECT} times the other")
        if image.info.get("progressive") and data.count(_START_OF_SCAN) > _MAX_SCANS:
            raise ImageError(f"has more than {_MAX_SCANS} scans")
        yield image
    except ImageError:
        raise
    except Image.DecompressionBombError:
        raise ImageError(f"has more pixels than the limit of {MAX_PIXELS:,}") from None
    except UnidentifiedImageError:
        raise ImageError("is not a PNG, JPEG, WebP or GIF file") from None
    except Exception as error:  # Pillow's readers raise many kinds
        raise ImageError(f"is damaged: {error}") from None


def _orientation(image: "Image") -> int:
    """Damaged EXIF data is ignored, as in a viewer."""
    from PIL import Image

    try:
        found = Image.Image.getexif(image).get(_ORIENTATION)  # a PNG's own method would decode it all
    except Exception:
        return 1
    return found if isinstance(found, int) and found in _TURNS else 1
