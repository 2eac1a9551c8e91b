"""Makes an image's tiles on the device, as `pixels.tiles` does on the host."""

from torch import Tensor

from pdserve_api.image_processors import Layout, Size
from pdserve_kernels.interface.vision import Resizer
from pdserve_worker.models.vision.tower import BREAK, Pieces


def tiles_on_device(image: Tensor, layout: Layout, resample: int, resize: Resizer) -> Pieces:
    """From uint8 `[height, width, 3]` to `[tiles, height, width, 3]`."""
    yield BREAK
    for size in layout.resizes:
        image = yield from _resized(image, size, resample, resize)
    if layout.resizes[-1] != layout.canvas:
        inner, image = image, image.new_full((*layout.canvas[::-1], 3), layout.grey)
        (left, top), (height, width, _) = layout.corner, inner.shape
        image[top : top + height, left : left + width] = inner
    width, height = layout.tile
    tiles = image.new_empty(layout.tiles, height, width, 3)
    if layout.overview:
        tiles[-1] = yield from _resized(image, layout.tile, resample, resize)
    cut = image.view(-1, height, layout.canvas[0] // width, width, 3).transpose(1, 2)
    tiles[: layout.tiles - layout.overview].view(cut.shape).copy_(cut)
    yield BREAK
    return tiles


def _resized(image: Tensor, size: Size, resample: int, resize: Resizer) -> Pieces:
    for result in resize(image, size, resample):
        image = result
        yield BREAK
    return image
