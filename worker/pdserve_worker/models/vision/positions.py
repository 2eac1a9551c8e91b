"""Tells a tower where each patch lies: by a learned table, and by turning queries and keys."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from pdserve_api.image_processors import Size


class Places(NamedTuple):
    """The columns and rows of some patches, in a tile of `grid` patches."""

    across: Tensor
    down: Tensor
    grid: Size


class PositionTable(Protocol):
    def __call__(self, places: Places) -> Tensor: ...


@dataclass(frozen=True)
class FixedTable:
    table: Tensor  # [patches, width]

    def __call__(self, places: Places) -> Tensor:
        return self.table[places.down * places.grid[0] + places.across]


@dataclass(frozen=True)
class AxisTables:
    tables: Tensor  # [2, positions, width]

    def __call__(self, places: Places) -> Tensor:
        return self.tables[0, places.across] + self.tables[1, places.down]


@dataclass(frozen=True)
class StretchedTable:
    """A table that is interpolated to the tile's size."""

    table: Tensor  # float32 [rows, columns, width]
    mode: Literal["bilinear", "bicubic"]
    aligns_corners: bool = False

    def __call__(self, places: Places) -> Tensor:
        axes = [
            2 * at / max(1, count - 1) if self.aligns_corners else (2 * at + 1) / count
            for at, count in zip(places[:2], places.grid, strict=True)
        ]
        table, points = self.table.permute(2, 0, 1)[None], torch.stack(axes, dim=1)[None, None] - 1
        return functional.grid_sample(table, points, self.mode, "border", self.aligns_corners)[0, :, 0].T


@dataclass(frozen=True)
class Rotary:
    """Turns half of a head's pairs by the patch's row, and half by its column.

    A pair's values lie in the head's two `halves`, side by side as `neighbours`, or in the two halves
    of each of the head's halves, which are `quarters`.
    """

    pairs: Literal["halves", "neighbours", "quarters"]
    theta: float = 10_000.0

    def table(self, places: Places, width: int) -> Tensor:
        """`[2, patches, 1, 1, groups, 2, pairs]`: the factors of a value, and of its partner."""
        steps = torch.arange(0, width // 2, 2, device=places.across.device, dtype=torch.float32)
        across, down = (at[:, None] * self.theta ** -(steps / (width // 2)) for at in places[:2])
        match self.pairs:
            case "halves":
                angles = torch.cat([down, across], dim=1)[:, None]
            case "neighbours":
                angles = torch.stack([across, down], dim=2).flatten(1)[:, :, None]
            case "quarters":
                angles = torch.stack([across, down], dim=1)
        cos, sin = angles.cos(), angles.sin()
        return torch.stack([torch.stack([cos, cos], 2), torch.stack([-sin, sin], 2)])[:, :, None, None]


def rotate(x: Tensor, table: Tensor) -> Tensor:
    """Takes `[tiles, patches, parts, heads, width]`, and returns float32."""
    pairs = x.reshape(*x.shape[:-1], *table.shape[-3:])
    return (pairs * table[0]).addcmul_(pairs.flip(-2), table[1]).flatten(-3)
