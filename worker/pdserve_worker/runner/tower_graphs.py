"""Replays a tower from graphs, where all its tiles have one size.

Such a tower's launches take a host about as long as its arithmetic takes a GPU, and streams wait for both.
"""

import functools
import math

import torch
from torch import Tensor

from pdserve_api.image_processors import Layout
from pdserve_kernels.interface import Ops
from pdserve_worker.models.vision.tower import Pieces, Tower


class TowerGraphs:
    """Takes tiles in groups of a power of two. The smaller the group, the more layers a graph has."""

    def __init__(self, tower: Tower, ops: Ops) -> None:
        self._tower = tower
        layout = tower.processor.layout(1, 1)  # a square has the most tiles
        self._grid = layout.tile[0] // tower.processor.patch, layout.tile[1] // tower.processor.patch
        fitting = min(layout.tiles, max(1, tower.ops.block_rows // math.prod(self._grid)))
        self._counts = [1 << bits for bits in reversed(range(fitting.bit_length()))]
        most, zeros = self._counts[0], functools.partial(torch.zeros, device=ops.device)
        self._pixels = zeros(most, *layout.tile[::-1], 3, dtype=torch.uint8)
        self._states = zeros(
            most, math.prod(self._grid), tower.heads * tower.head_width, dtype=tower.ops.dtype
        )
        rows = tower.projector(tower.cells(self._states, self._grid))
        self._rows = rows.view(most, -1, rows.shape[1])
        self._parked: Tensor | None = None  # where the states go if another image's come before they end
        self._graphs = {
            count: [
                ops.capture(functools.partial(self._compute, count, first, first + most // count))
                for first in range(0, len(tower.layers), most // count)
            ]
            for count in self._counts
        }

    def warm_up(self) -> None:
        for graphs in self._graphs.values():
            for graph in graphs:
                graph()

    def encode(self, layout: Layout, pixels: Tensor) -> Pieces:
        """As `Tower.encode`. Several images may be unfinished at once."""
        rows, start = self._rows.new_empty(layout.tiles, *self._rows.shape[1:]), 0
        tile_flops = self._tower.flops(layout) // layout.tiles
        while start < layout.tiles:
            count = next(count for count in self._counts if start + count <= layout.tiles)
            graphs, own = self._graphs[count], torch.empty_like(self._states[:count])
            for graph in graphs:
                self._claim(own, is_new=graph is graphs[0])
                if graph is graphs[0]:
                    self._pixels[:count] = pixels[start : start + count]
                graph()
                if graph is graphs[-1]:
                    rows[start : start + count], self._parked = self._rows[:count], None
                yield count * tile_flops // len(graphs)
            start += count
        return rows.flatten(0, 1)

    def _claim(self, own: Tensor, *, is_new: bool) -> None:
        if self._parked is own:
            return
        if self._parked is not None:
            self._parked.copy_(self._states[: len(self._parked)])
        if not is_new:
            self._states[: len(own)] = own
        self._parked = own

    def _compute(self, count: int, first: int, stop: int) -> None:
        tower, states = self._tower, self._states[:count]
        if first == 0:
            x = tower.embed(self._pixels[:count], tower.places(slice(0, states.shape[1]), self._grid))
        else:
            x = states.flatten(0, 1)
        for layer in tower.layers[first:stop]:
            x = tower.transform(layer, x, count)
        if stop < len(tower.layers):
            states.copy_(x.view_as(states))
        else:
            rows = tower.projector(tower.cells(x.view_as(states), self._grid))
            self._rows[:count] = rows.unflatten(0, (count, -1))
