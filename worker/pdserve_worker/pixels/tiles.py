"""Turns an image's file into the tiles that a tower takes."""

import io

from PIL import Image, UnidentifiedImageError

from pdserve_api.image_files import ImageError, read_header
from pdserve_api.image_processors import Checkers, ImageProcessor, Size

_TURNS = {  # by EXIF's orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def pixels_of(data: bytes, size: Size) -> bytes:
    """Returns uint8 `[height, width, 3]`, for a device that makes the tiles itself."""
    return _on_white(_decode(data, size)).tobytes()


def tiles_of(data: bytes, processor: ImageProcessor, size: Size) -> bytes:
    """Returns uint8 `[tiles, height, width, 3]`."""
    image = _decode(data, size) if processor.checkers else _on_white(_decode(data, size))
    layout, resample = processor.layout(*size), Image.Resampling(processor.resample)
    for each in layout.resizes:
        image = image if image.size == each else image.resize(each, resample)
    if image.mode == "RGBA" and processor.checkers:
        image = _laid_on(_chequered(processor.checkers, image.size), image)
    if image.size != layout.canvas:
        inner, image = image, Image.new("RGB", layout.canvas, (layout.grey,) * 3)
        image.paste(inner, layout.corner)
    width, height = layout.tile
    tiles = [
        image.crop((left, top, left + width, top + height))
        for top in range(0, image.height, height)
        for left in range(0, image.width, width)
    ]
    if layout.overview:
        tiles.append(image.resize(layout.tile, resample))
    return b"".join(tile.tobytes() for tile in tiles)


def _decode(data: bytes, size: Size) -> Image.Image:
    """Returns the first frame as a viewer shows it: upright, and in RGB or RGBA of 8 bits."""
    header = read_header(data)
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=[header.kind])
        image.load()
        if image.mode.startswith("I"):
            image = _narrowed(image)
        if image.mode != (mode := "RGBA" if image.has_transparency_data else "RGB"):
            image = image.convert(mode)
    except MemoryError:
        raise
    except UnidentifiedImageError:
        raise ImageError(f"is damaged: it only begins like a {header.kind.upper()} file") from None
    except Exception as error:  # Pillow's readers raise many kinds
        raise ImageError(f"is damaged: {error}") from None
    image = image.transpose(_TURNS[header.orientation]) if header.orientation in _TURNS else image
    if image.size != size:
        raise ImageError("is damaged: its size is not the one in its header")
    return image


def _narrowed(image: Image.Image) -> Image.Image:
    """Takes grey of 16 bits, which `convert` would clip."""
    clear = image.info.pop("transparency", None)
    grey = image.point(lambda value: value / 257 + 0.5).convert("L")
    if clear is not None:
        grey.putalpha(image.convert("I").point([255 * (value != clear) for value in range(2**16)], "L"))
    return grey


def _on_white(image: Image.Image) -> Image.Image:
    return _laid_on(Image.new("RGB", image.size, "white"), image) if image.mode == "RGBA" else image


def _laid_on(background: Image.Image, image: Image.Image) -> Image.Image:
    background.paste(image, mask=image)
    return background


def _chequered(checkers: Checkers, size: Size) -> Image.Image:
    (width, height), side = size, checkers.side
    line = b"".join(bytes([grey]) * side for grey in checkers.greys) * (1 + width // side)
    rows = (line[row // side % 2 * side :][:width] for row in range(height))
    return Image.frombytes("L", size, b"".join(rows)).convert("RGB")
