"""Defines the formats in which a cache stores a row of `width` values.

A quantised row has four parts, back to back and little-endian:

1. the codes of its first `width - tail` values;
2. its last `tail` values, as bfloat16;
3. one scale for each `group` of codes, of which the last may be partial;
4. zeros, up to a multiple of four bytes.

A value is its element times its group's scale. Bytes of 0xFF decode to NaN in every format.
"""

import functools
import re
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from pdserve_kernels.formats import elements
from pdserve_kernels.formats.elements import Element


@dataclass(frozen=True, slots=True)
class PlainRows:
    name: str
    dtype: torch.dtype

    def row_bytes(self, width: int) -> int:
        return width * self.dtype.itemsize

    def encode(self, x: Tensor) -> Tensor:
        return x.float().to(self.dtype).contiguous().view(torch.uint8)

    def decode(self, rows: Tensor, width: int) -> Tensor:
        return rows.view(self.dtype).float()

    def round(self, x: Tensor) -> Tensor:
        return x.float().to(self.dtype).float()


@dataclass(frozen=True, slots=True)
class QuantisedRows:
    name: str
    element: Element
    group: int
    scale: Literal["e8m0", "e4m3", "float32"]  # a float32 scale is a power of two, like e8m0
    floor: float  # a group's largest magnitude counts as at least this
    tail: int = 0

    def tail_offset(self, width: int) -> int:
        return (width - self.tail) * elements.BITS[self.element] // 8

    def scale_offset(self, width: int) -> int:
        return self.tail_offset(width) + 2 * self.tail

    def groups(self, width: int) -> int:
        return -(-(width - self.tail) // self.group)

    def row_bytes(self, width: int) -> int:
        if width <= self.tail or self.tail_offset(width) % 4 or width % 2 or self.tail % 2:
            raise ValueError(f"a cache row in {self.name} cannot be {width} values wide")
        return -(-self._end(width) // 4) * 4

    def encode(self, x: Tensor) -> Tensor:
        """`[..., width]`, taken as float32, to uint8 `[..., row_bytes]`."""
        width = x.shape[-1]
        body, tail = x.float().split_with_sizes([width - self.tail, self.tail], dim=-1)
        sizes = torch.nn.functional.pad(body.abs(), (0, -body.shape[-1] % self.group))
        largest = torch.unflatten(sizes, -1, (self.groups(width), self.group)).amax(-1)
        scales = self._encode_scales(largest.clamp(min=self.floor))
        parts = [elements.encode(body / self._scale_of_each_value(scales, width), self.element)]
        if self.tail:
            parts.append(tail.bfloat16().contiguous().view(torch.uint8))
        padding = self.row_bytes(width) - self._end(width)
        return torch.nn.functional.pad(torch.cat([*parts, scales], dim=-1), (0, padding))

    def decode(self, rows: Tensor, width: int) -> Tensor:
        """uint8 `[..., row_bytes]` to float32 `[..., width]`, exactly."""
        tail_offset, scale_offset = self.tail_offset(width), self.scale_offset(width)
        scales = self._scale_of_each_value(rows[..., scale_offset : self._end(width)], width)
        body = elements.decode(rows[..., :tail_offset], self.element) * scales
        if not self.tail:
            return body
        return torch.cat([body, rows[..., tail_offset:scale_offset].view(torch.bfloat16).float()], dim=-1)

    def round(self, x: Tensor) -> Tensor:
        """What the cache would give back."""
        return self.decode(self.encode(x), x.shape[-1])

    def _end(self, width: int) -> int:
        return self.scale_offset(width) + self.groups(width) * (4 if self.scale == "float32" else 1)

    def _encode_scales(self, largest: Tensor) -> Tensor:
        if self.scale == "e4m3":
            return elements.encode(largest / elements.LARGEST[self.element], "e4m3")
        codes = elements.covering_e8m0(largest, self.element)
        return codes if self.scale == "e8m0" else elements.decode_e8m0(codes).contiguous().view(torch.uint8)

    def _scale_of_each_value(self, stored: Tensor, width: int) -> Tensor:
        match self.scale:
            case "e8m0":
                scales = elements.decode_e8m0(stored)
            case "e4m3":
                scales = elements.decode(stored, "e4m3")
            case "float32":
                scales = stored.view(torch.float32)
        return scales.repeat_interleave(self.group, dim=-1)[..., : width - self.tail]


RowFormat = PlainRows | QuantisedRows

FLOAT32 = PlainRows("float32", torch.float32)
BFLOAT16 = PlainRows("bfloat16", torch.bfloat16)
MXFP8 = QuantisedRows("mxfp8", "e4m3", 32, "e8m0", 1e-4)  # V4.1's window: 528 bytes for 512 values
NVFP4 = QuantisedRows("nvfp4", "e2m1", 16, "e4m3", 6 * 2**-9)  # V4.1's compressed rows: 288 for 512
MXFP4 = QuantisedRows("mxfp4", "e2m1", 32, "e8m0", 6 * 2**-126)  # V4.1's index keys: 68 for 128
FP8 = QuantisedRows("fp8", "e4m3", 128, "float32", 1e-4)  # V4's index keys: 132 for 128

_NAMED: dict[str, RowFormat] = {rows.name: rows for rows in (FLOAT32, BFLOAT16, MXFP8, NVFP4, MXFP4, FP8)}


def fp8_with_tail(tail: int) -> QuantisedRows:
    """V4's rows, whose rotary values stay in bfloat16: 584 bytes for 512 values, 64 of them rotary."""
    return QuantisedRows(f"fp8+{tail}bfloat16", "e4m3", 64, "e8m0", 1e-4, tail)


@functools.cache
def row_format(name: str) -> RowFormat:
    if tail := re.fullmatch(r"fp8\+(\d+)bfloat16", name):
        return fp8_with_tail(int(tail[1]))
    return _NAMED[name]
