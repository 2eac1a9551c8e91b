"""Makes an image's tiles on the device, as `pixels.tiles` does on the host."""

import torch
from torch import Tensor

from pdserve_api.image_processors import Layout
from pdserve_kernels.interface.vision import Resizer
from pdserve_worker.models.vision.tower import BREAK, Pieces


def tiles_on_device(image: Tensor, layout: Layout, resample: int, resize: Resizer) -> Pieces:
    """From uint8 `[height, width, 3]` to `[tiles, height, width, 3]`."""
    for size in layout.resizes:
        yield BREAK
        image = resize(image, size, resample)
    if layout.resizes[-1] != layout.canvas:
        inner, image = image, image.new_full((*layout.canvas[::-1], 3), layout.grey)
        (left, top), (height, width, _) = layout.corner, inner.shape
        image[top : top + height, left : left + width] = inner
    width, height = layout.tile
    tiles: Tensor = image.unflatten(1, (-1, width)).unflatten(0, (-1, height)).transpose(1, 2).flatten(0, 1)
    if layout.overview:
        yield BREAK
        return torch.cat([tiles, resize(image, layout.tile, resample)[None]])
    return tiles.contiguous()
