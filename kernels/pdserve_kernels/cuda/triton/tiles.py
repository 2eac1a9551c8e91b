"""Cuts work into Triton programs."""

import triton
import triton.language as tl

_TILE = 2048  # values for each program of a row-wise kernel
_MULTIPROCESSORS = 128  # roughly
# Between large products a kernel's code has left the caches, so more warps with less code each end sooner.
BRIEF_WARPS = 16


@triton.jit
def span(axis: tl.constexpr, tile: tl.constexpr):
    """This program's 64-bit indices along one axis of the grid."""
    return tl.program_id(axis).to(tl.int64) * tile + tl.arange(0, tile)


def whole_rows(rows: int, width: int) -> tuple[tuple[int], dict[str, int]]:
    """The grid and tiles of a kernel that reduces along each row."""
    tile_width = triton.next_power_of_2(width)
    tile_rows = max(1, _TILE // tile_width)
    tiles = {"tile_rows": tile_rows, "tile_width": tile_width, "num_warps": 4 if tile_width <= _TILE else 8}
    return (triton.cdiv(rows, tile_rows),), tiles


def patches(rows: int, width: int) -> tuple[tuple[int, int], dict[str, int]]:
    """The grid and tiles of a kernel whose columns are independent."""
    tile_rows, tile_width = 8, _TILE // 8
    grid = (triton.cdiv(rows, tile_rows), triton.cdiv(width, tile_width))
    return grid, {"tile_rows": tile_rows, "tile_width": tile_width}


def splits_for(programs: int, most: int, resident: int = 4) -> int:
    """Into how many parts to cut each program's loop, so that each multiprocessor has `resident` programs."""
    return max(1, min(resident * _MULTIPROCESSORS // max(1, programs), most))
