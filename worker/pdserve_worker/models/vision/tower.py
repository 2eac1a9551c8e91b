"""The vision transformer that all families share.

It computes an image in pieces, between which steps of text can run. The pieces follow from the image alone,
so its bits do not depend on what else runs.
"""

import math
from collections.abc import Generator
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from pdserve_api.image_processors import ImageProcessor, Layout, Size
from pdserve_kernels.interface.vision import VisionOps
from pdserve_worker.models.vision.parts import Linear, Mlp, Norm
from pdserve_worker.models.vision.positions import Places, PositionTable, Rotary, rotate

Pieces = Generator[int, None, Tensor]  # yields the floating-point operations of each, or `BREAK`
BREAK = 0  # sets off work that is little arithmetic but many launches, where a GPU's step may end

_LEAST_BLOCK_ROWS = 16


@dataclass(frozen=True, kw_only=True)
class Layer:
    attention_norm: Norm
    qkv: Linear
    output: Linear
    mlp_norm: Norm
    mlp: Mlp
    head_norms: tuple[Norm, Norm, Norm] | None = None  # of queries, keys and values
    after: tuple[Norm, Norm] | None = None  # of the attention's result, and the MLP's

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        if self.after is None:
            x = self.output(attended, x)
            return self.mlp(self.mlp_norm(x), x)
        x = x + self.after[0](self.output(attended))
        return x + self.after[1](self.mlp(self.mlp_norm(x)))


class Projector(Protocol):
    @property
    def flops(self) -> int:
        """For one token."""

    def __call__(self, cells: Tensor) -> Tensor:
        """From each token's patches, `[tokens, rows, columns, width]`, to the text model's embeddings."""


@dataclass(frozen=True, kw_only=True)
class Tower:
    """Turns an image's pixels into the embeddings of its tokens."""

    ops: VisionOps
    processor: ImageProcessor
    heads: int
    head_width: int
    patches: Linear  # its inputs are in the order of colour, row and column
    positions: PositionTable | None = None
    rotary: Rotary | None = None
    scale: float | None = None  # of the scores, if not one over the root of the head's size
    layers: list[Layer]
    norm: Norm | None
    projector: Projector
    marks: Tensor | None = None  # the embeddings that start an image, end each row and end the image

    def flops(self, layout: Layout) -> int:
        count = math.prod(layout.tile) // self.processor.patch**2
        layers = sum(layer.qkv.flops + self._mixing_flops(layer, count) for layer in self.layers)
        return layout.tiles * count * (self.patches.flops + layers) + layout.tokens * self.projector.flops

    def encode(self, layout: Layout, pixels: Tensor) -> Pieces:
        """Takes uint8 `[tiles, height, width, 3]`, and returns `[tokens, hidden]`."""
        patch, merge = self.processor.patch, self.processor.merge
        grid = layout.tile[0] // patch, layout.tile[1] // patch
        found = []
        for tiles in pixels.split(max(1, self.ops.block_rows // math.prod(grid))):
            yield BREAK
            x = yield from self._in_blocks(tiles, grid)
            for some in self.cells(x, grid).split(self.ops.block_rows // merge):
                found.append(self.projector(some))
                yield len(some) * self.projector.flops
        rows = torch.cat(found)
        if self.marks is None:
            return rows
        start, newline, end = self.marks[:, None]
        lines = rows.view(-1, math.ceil(grid[0] / merge), rows.shape[1])
        lines = torch.cat([lines, newline.expand(len(lines), 1, -1)], dim=1)
        return torch.cat([start, lines.flatten(0, 1), end])

    def places(self, block: slice, grid: Size) -> Places:
        numbers = torch.arange(block.start, block.stop, device=self.ops.device)
        return Places(numbers % grid[0], numbers // grid[0], grid)

    def embed(self, tiles: Tensor, places: Places) -> Tensor:
        processor, (columns, rows) = self.processor, places.grid
        by_patch = tiles.view(len(tiles), rows, processor.patch, columns, processor.patch, 3)
        values = by_patch.permute(0, 1, 3, 5, 2, 4)[:, places.down, places.across].float()
        for colour, mean, deviation in zip(
            values.unbind(2), processor.mean, processor.deviation, strict=True
        ):
            colour.div_(255).sub_(mean).div_(deviation)
        x = self.patches(values.to(self.ops.dtype).reshape(-1, 3 * processor.patch**2))
        if self.positions is not None:
            x.view(len(tiles), -1, x.shape[1]).add_(self.positions(places))
        return x

    def transform(self, layer: Layer, x: Tensor, tiles: int) -> Tensor:
        """Computes a layer for whole tiles at once, in a tower without rotary positions."""
        parts = self._heads(layer, x, tiles)
        if padding := -self.head_width % self.ops.head_multiple:
            parts = functional.pad(parts, (0, padding))
        return self._mix(layer, x, *parts.permute(2, 0, 3, 1, 4))

    def cells(self, x: Tensor, grid: Size) -> Tensor:
        """From the patches of whole tiles to what the projector takes."""
        merge, x = self.processor.merge, x.view(-1, grid[1], grid[0], x.shape[-1])
        if grid[0] % merge or grid[1] % merge:
            x = functional.pad(x, (0, 0, 0, -grid[0] % merge, 0, -grid[1] % merge))
        x = x.unflatten(2, (-1, merge)).unflatten(1, (-1, merge))
        return x.transpose(2, 3).flatten(0, 2)

    def _in_blocks(self, tiles: Tensor, grid: Size) -> Pieces:
        """Returns `[tiles * patches, width]`. Several tiles make one block, and one may make several."""
        ops, count = self.ops, math.prod(grid)
        most = max(_LEAST_BLOCK_ROWS, min(ops.block_rows, ops.block_scores // count))
        size = math.ceil(count / math.ceil(count / most))
        blocks = [slice(start, min(start + size, count)) for start in range(0, count, size)]
        states, turns = [], []
        for block in blocks:
            states.append(self.embed(tiles, places := self.places(block, grid)))
            turns.append(self.rotary.table(places, self.head_width) if self.rotary else None)
            yield len(states[-1]) * self.patches.flops
        yield BREAK

        padding = -self.head_width % ops.head_multiple
        allocate = states[0].new_zeros if padding else states[0].new_empty
        qkv = allocate(3, len(tiles), self.heads, count, self.head_width + padding)
        for layer in self.layers:
            for block, x, turn in zip(blocks, states, turns, strict=True):
                self._project(layer, x, turn, qkv[:, :, :, block, : self.head_width])
                yield len(x) * layer.qkv.flops
            for index, block in enumerate(blocks):
                states[index] = self._mix(layer, states[index], qkv[0, :, :, block], qkv[1], qkv[2])
                yield len(states[index]) * self._mixing_flops(layer, count)
        return torch.cat(states)

    def _heads(self, layer: Layer, x: Tensor, tiles: int) -> Tensor:
        """Returns `[tiles, patches, 3, heads, width]`."""
        parts = layer.qkv(layer.attention_norm(x)).view(tiles, -1, 3, self.heads, self.head_width)
        if not layer.head_norms:
            return parts
        pairs = zip(layer.head_norms, parts.unbind(2), strict=True)
        return torch.stack([norm(part) for norm, part in pairs], dim=2)

    def _project(self, layer: Layer, x: Tensor, turn: Tensor | None, out: Tensor) -> None:
        out = out.permute(1, 3, 0, 2, 4)
        parts = self._heads(layer, x, len(out))
        if turn is None:
            out.copy_(parts)
        else:
            out[:, :, :2], out[:, :, 2] = rotate(parts[:, :, :2], turn), parts[:, :, 2]

    def _mix(self, layer: Layer, x: Tensor, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        mixed = self.ops.attend(queries, keys, values, self.scale or self.head_width**-0.5)
        x = layer.finish(x, mixed[..., : self.head_width].transpose(1, 2).reshape(len(x), -1))
        return self.norm(x) if self.norm and layer is self.layers[-1] else x

    def _mixing_flops(self, layer: Layer, keys: int) -> int:
        return 4 * keys * self.heads * self.head_width + layer.output.flops + layer.mlp.flops


@dataclass(frozen=True)
class Merger:
    """A projector that lays a token's patches end to end."""

    network: Linear | Mlp
    before: Norm | None = None  # of each patch
    after: Norm | None = None
    by_channel: bool = False  # all patches' first values come first

    @property
    def flops(self) -> int:
        return self.network.flops

    def __call__(self, cells: Tensor) -> Tensor:
        cells = self.before(cells) if self.before else cells
        rows = self.network((cells.permute(0, 3, 1, 2) if self.by_channel else cells).flatten(1))
        return self.after(rows) if self.after else rows
