"""Runs a rank's tower a little in each step, and keeps its results."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pdserve_api.image_processors import Size
from pdserve_worker.models.interface import Model
from pdserve_worker.models.vision.tower import BREAK, Pieces, Tower
from pdserve_worker.pixels.job import pixel_bytes
from pdserve_worker.runner.copies import upload
from pdserve_worker.runner.tiles import tiles_on_device
from pdserve_worker.runner.tower_graphs import TowerGraphs
from pdserve_worker.sequence import Encoding

CACHE_BYTES = 256 << 20  # of embeddings
_MOST_RESIZED_PIXELS = 2**24  # larger images shrink on the host, which spares the device's memory
_STEPS_TO_CATCH_UP = 8  # a step ends at a break only if so many are left to share its work

# A layer has about 12 weights for each square of the hidden size, and each takes two operations. A tower
# gets two thirds of that for a token, since its norms and activations are not fused.
_FLOPS_PER_SQUARE = 16


@dataclass
class _Unfinished:
    pieces: Pieces
    flops: int
    missing: Tensor  # the part of its pixels that has yet to come
    share: float = 0.0
    allowed: float = 0.0  # the operations that the steps so far were to do
    spent: int = 0


class ImageEncoder:
    """Holds the embeddings that the leader's `ImageScheduler` keeps track of."""

    def __init__(self, tower: Tower, model: Model, ranks: int, graphs: TowerGraphs | None = None) -> None:
        """`ranks` share the text model's work, but each runs all of the tower."""
        self.tower = tower
        self.capacity = CACHE_BYTES // (model.hidden_size * tower.ops.dtype.itemsize)  # in tokens
        self.embeddings: dict[bytes, Tensor] = {}
        self._token_flops = _FLOPS_PER_SQUARE * model.layer_count * model.hidden_size**2 / ranks
        self._graphs = graphs
        self._takes_breaks = tower.ops.device.type != "cpu"
        self._unfinished: dict[bytes, _Unfinished] = {}

    def cost(self, size: Size) -> float:
        """Returns how many prompt tokens take about as long as the tower does."""
        return self.tower.flops(self.tower.processor.layout(*size)) / self._token_flops

    def takes_tiles(self, size: Size) -> bool:
        """Or else it takes the whole image, and makes the tiles on the device."""
        resizer, processor = self.tower.ops.resizer, self.tower.processor
        can_resize = resizer and processor.resample in resizer.filters and not processor.checkers
        return not can_resize or math.prod(size) > _MOST_RESIZED_PIXELS

    def advance(self, encoding: Encoding) -> None:
        _, digest, size, share, pixels = encoding
        if digest in self.embeddings:  # it took less than its estimate
            return
        image = self._unfinished.get(digest) or self._begin(digest, size)
        for piece in pixels:
            upload(piece, image.missing)
            image.missing = image.missing[len(piece) :]
        part, image.share = (share - image.share) / (1 - image.share), share  # of the work that is left
        image.allowed += part * (image.flops - image.allowed)
        may_break = self._takes_breaks and part * _STEPS_TO_CATCH_UP < 1
        try:
            while share == 1 or image.spent < image.allowed:
                image.spent += (flops := next(image.pieces))
                if may_break and flops == BREAK:
                    image.allowed = image.spent
        except StopIteration as end:
            del self._unfinished[digest]
            self.embeddings[digest] = end.value

    def evict(self, digest: bytes) -> None:
        self._unfinished.pop(digest, None)
        self.embeddings.pop(digest, None)

    def warm_up(self) -> None:
        """Loads the libraries' kernels, for which the first image would otherwise wait."""
        ops, size = self.tower.ops, (640, 480)
        if ops.resizer and not self.takes_tiles(size):
            dot = torch.zeros(1, 1, 3, dtype=torch.uint8, device=ops.device)
            list(ops.resizer(dot, size, self.tower.processor.resample))
        if self._graphs:
            self._graphs.warm_up()
        self.advance(Encoding(0, b"", size, 1, [bytes(self._pixel_bytes(size))]))
        self.evict(b"")

    def _begin(self, digest: bytes, size: Size) -> _Unfinished:
        pixels = torch.empty(self._pixel_bytes(size), dtype=torch.uint8, device=self.tower.ops.device)
        flops = self.tower.flops(self.tower.processor.layout(*size))
        image = self._unfinished[digest] = _Unfinished(self._pieces(size, pixels), flops, pixels)
        return image

    def _pieces(self, size: Size, pixels: Tensor) -> Pieces:
        tower, layout = self.tower, self.tower.processor.layout(*size)
        if tower.ops.resizer and not self.takes_tiles(size):
            whole = pixels.view(*size[::-1], 3)
            pixels = yield from tiles_on_device(whole, layout, tower.processor.resample, tower.ops.resizer)
        tiles = pixels.view(layout.tiles, *layout.tile[::-1], 3)
        return (yield from (self._graphs or tower).encode(layout, tiles))

    def _pixel_bytes(self, size: Size) -> int:
        return pixel_bytes(self.tower.processor, size, is_tiled=self.takes_tiles(size))
