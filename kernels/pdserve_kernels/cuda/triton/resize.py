"""Resizes images of 8 bits, and gives the very bytes that Pillow 13 does.

Each axis is a pass of its own, which rounds to 8 bits. Its weights are computed in float64 and applied in
fixed point.
"""

import functools
import math
from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdserve_kernels.cuda.triton.launch import launch
from pdserve_kernels.cuda.triton.tiles import span

RADII = {1: 3, 2: 1, 3: 2}  # of Lanczos, bilinear and bicubic, by Pillow's numbers

_LANCZOS, _BILINEAR = tl.constexpr(RADII[1]), tl.constexpr(RADII[2])
_FRACTION_BITS, _ONE = tl.constexpr(22), tl.constexpr(1 << 22)
_PI = tl.constexpr(math.pi)
_TILE_PLACES, _TILE_VALUES = tl.constexpr(128), tl.constexpr(1024)
_KEPT_TABLES = 32  # screenshots come in few sizes


@triton.jit
def _sinc(x):
    angle = x * tl.full([], _PI, tl.float64)
    return tl.where(x == 0, 1.0, tl.sin(angle) / angle)


@triton.jit
def _weight(place, stop, centre, stretch, radius: tl.constexpr):
    x = tl.abs((place.to(tl.float64) - centre + 0.5) * (1.0 / stretch))
    if radius == _LANCZOS:
        weight = _sinc(x) * _sinc(x / 3.0)
    elif radius == _BILINEAR:
        weight = 1.0 - x
    else:
        weight = tl.where(x < 1, (1.5 * x - 2.5) * x * x + 1.0, (((x - 5.0) * x + 8.0) * x - 4.0) * -0.5)
    return tl.where((place < stop) & (x < radius), weight, 0.0)


@triton.jit(do_not_specialize=["old", "new", "taps"])
def resize_weights_kernel(table, old, new, taps, radius: tl.constexpr):
    """`table` is `[1 + taps, new]`: where each new pixel's window starts, and then its weights."""
    place = span(0, _TILE_PLACES)
    scale = old.to(tl.float64) / new.to(tl.float64)
    stretch, centre = tl.maximum(scale, 1.0), (place.to(tl.float64) + 0.5) * scale
    start = tl.maximum((centre - radius * stretch + 0.5).to(tl.int32), 0)
    stop = tl.minimum((centre + radius * stretch + 0.5).to(tl.int32), old)
    total = tl.zeros([_TILE_PLACES], tl.float64)
    for tap in range(taps):
        total += _weight(start + tap, stop, centre, stretch, radius)
    tl.store(table + place, start, place < new)
    for tap in range(taps):
        fixed = _weight(start + tap, stop, centre, stretch, radius) / total * _ONE
        rounded = (fixed + tl.where(fixed < 0, -0.5, 0.5)).to(tl.int32)
        tl.store(table + (1 + tap) * new + place, rounded, place < new)


@triton.jit(do_not_specialize=["old", "new", "taps", "stride", "values"])
def resize_kernel(image, table, result, old, new, taps, stride, values):
    """`image` is `[lines, old, stride]`, and `result` is `[lines, new, stride]`."""
    at = tl.program_id(0) * _TILE_VALUES + tl.arange(0, _TILE_VALUES)
    line, place, inside = at // stride // new, at // stride % new, at < values
    start, source = tl.load(table + place), image + line * old * stride + at % stride
    total = tl.full([_TILE_VALUES], _ONE // 2, tl.int32)
    for tap in range(taps):
        value = tl.load(source + (start + tap) * stride, inside & (start + tap < old), 0)
        total += value.to(tl.int32) * tl.load(table + (1 + tap) * new + place)
    tl.store(result + at, tl.minimum(tl.maximum(total >> _FRACTION_BITS, 0), 255), inside)


class TritonResizer:
    """Implements `Resizer`."""

    filters = frozenset(RADII)

    def __call__(self, image: Tensor, size: tuple[int, int], resample: int) -> Iterator[Tensor]:
        (width, height), (old_height, old_width, _) = size, image.shape
        passes = [(1, width), (0, height)]
        if old_height - height > max(0, 2 * (old_width - width)):
            passes.reverse()
        for axis, new in passes:
            if image.shape[axis] != new:
                yield (image := _along(image, axis, new, RADII[resample]))


def _along(image: Tensor, axis: int, new: int, radius: int) -> Tensor:
    old, result = image.shape[axis], image.new_empty(*image.shape[:axis], new, *image.shape[axis + 1 :])
    table, values = _weights(old, new, radius, image.device), result.numel()
    sizes = old, new, len(table) - 1, math.prod(image.shape[axis + 1 :]), values
    launch(resize_kernel, (triton.cdiv(values, _TILE_VALUES.value),), image, table, result, *sizes)
    return result


@functools.lru_cache(_KEPT_TABLES)
def _weights(old: int, new: int, radius: int, device: torch.device) -> Tensor:
    taps = 2 * math.ceil(radius * max(1, old / new)) + 1
    table = torch.empty(1 + taps, new, dtype=torch.int32, device=device)
    launch(resize_weights_kernel, (triton.cdiv(new, _TILE_PLACES.value),), table, old, new, taps, radius)
    return table
