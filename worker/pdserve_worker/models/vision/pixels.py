"""Turns an image's file into the tiles that a tower takes. It may run in any thread."""

import numpy as np
from PIL import Image

from pdserve_api.image_files import ImageError, decode
from pdserve_api.image_processors import Checkers, ImageProcessor, Size


def tiles_of(data: bytes, processor: ImageProcessor, size: Size) -> bytearray:
    """Returns uint8 `[tiles, height, width, 3]`."""
    if (image := decode(data)).size != size:
        raise ImageError("is damaged: its size is not the one in its header")
    layout, resample = processor.layout(*size), Image.Resampling(processor.resample)
    if image.mode == "RGBA" and processor.checkers is None:
        image = _laid_on(Image.new("RGB", size, "white"), image)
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
    return bytearray().join(tile.tobytes() for tile in tiles)


def _laid_on(background: Image.Image, image: Image.Image) -> Image.Image:
    background.paste(image, mask=image)
    return background


def _chequered(checkers: Checkers, size: Size) -> Image.Image:
    across, down = ((np.arange(side) // checkers.side % 2).astype(np.uint8) for side in size)
    return Image.fromarray(np.array(checkers.greys, np.uint8)[down[:, None] ^ across]).convert("RGB")
