"""Batches, caches and packed weights for the large families' cases."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pdserve_kernels.formats import PackedMatrix, RowFormat
from pdserve_kernels.formats.elements import BITS, Element
from pdserve_kernels.formats.matrices import SCALE_DTYPES, Scale
from pdserve_tools.selftest.cases.case import Draw
from pdserve_tools.selftest.cases.paged import Heads, Pages, Spans

MakeRows = Callable[[int], Tensor]

_SPARE_RING_ROWS = 17
_TYPICAL_ELEMENT = {"e4m3": 100, "e2m1": 3, "int4": 4, "int8": 70}  # of a uniformly drawn code


class Packing(NamedTuple):
    element: Element | None
    block: tuple[int, int] = (1, 1)
    scale: Scale = "e8m0"

    def __str__(self) -> str:
        return (
            f"{self.element} {self.block[0]}x{self.block[1]} {self.scale}" if self.element else "unquantised"
        )


class Layout(NamedTuple):
    spans: Spans
    page_tokens: int = 16
    table_tokens: int = 0  # a replayed step's page table is as wide as the longest context

    def __str__(self) -> str:
        longest = max((length for _, length in self.spans), default=0)
        return f"{sum(rows for rows, _ in self.spans)} rows to {longest:,}"


class State:
    """A batch on shuffled pages and slots. Whatever the step may not read is poisoned."""

    def __init__(self, draw: Draw, layout: Layout) -> None:
        pages = Pages(draw, Heads(0, 0, 0, layout.page_tokens), layout.spans, layout.table_tokens)
        slots = torch.randperm(len(layout.spans) + 1, generator=draw.generator)[1:]
        self.batch = dataclasses.replace(pages.batch, request_slots=draw.ints(slots))
        self.rows = len(self.batch.positions)
        self._draw, self._layout, self._pages = draw, layout, len(pages.memory)

    def ring(self, make: MakeRows, window: int) -> Tensor:
        """Holds the `window` positions before each sequence's rows."""
        firsts = [length - rows for rows, length in self._layout.spans]
        sequences, positions = self._places([range(max(0, first - window), first) for first in firsts])
        size, slots = window + _SPARE_RING_ROWS, self.batch.request_slots[sequences]
        return _poisoned(len(firsts) + 1, size, slots, positions % size, make(len(slots)))

    def pages(self, make: MakeRows, ratio: int, *, with_new_entries: bool = True) -> Tensor:
        ends = [length - (0 if with_new_entries else rows) for rows, length in self._layout.spans]
        sequences, entries = self._places([range(end // ratio) for end in ends])
        size = self._layout.page_tokens // ratio
        pages = self.batch.page_table[sequences, entries // size]
        return _poisoned(self._pages, size, pages, entries % size, make(len(pages)))

    def _places(self, ranges: list[range]) -> tuple[Tensor, Tensor]:
        sequences = [sequence for sequence, places in enumerate(ranges) for _ in places]
        return self._draw.ints(sequences), self._draw.ints([place for places in ranges for place in places])


def _poisoned(units: int, size: int, unit: Tensor, place: Tensor, rows: Tensor) -> Tensor:
    """`[units, size, columns]`, with other components' bytes between the units, as in a pool."""
    unit_bytes = size * rows.shape[1] * rows.itemsize
    memory = torch.full((units, (unit_bytes // 64 + 2) * 64), 0xFF, dtype=torch.uint8, device=rows.device)
    cache = memory[:, 64 : 64 + unit_bytes].view(rows.dtype).view(units, size, rows.shape[1])
    cache[unit, place] = rows
    return cache


def whole_numbers(draw: Draw, *shape: int, scale: float) -> Tensor:
    """Float32 sums of their products are exact in any order, and often tie."""
    return draw.normal(*shape, scale=scale).round()


def encoded(draw: Draw, row_format: RowFormat, width: int, *, exact: bool = False) -> MakeRows:
    """Neighbouring groups differ in size, so that a wrong scale shows."""

    def make(count: int) -> Tensor:
        values = whole_numbers(draw, count, width, scale=2) if exact else draw.normal(count, width, scale=0.5)
        sizes = whole_numbers(draw, count, -(-width // 16), scale=1).clamp(-1, 1).exp2()
        return row_format.encode(values * sizes.repeat_interleave(16, dim=1)[:, :width])

    return make


def packed(draw: Draw, packing: Packing, outputs: int, inputs: int, *stack: int) -> PackedMatrix:
    """Uniformly drawn codes, with scales that keep a product near 1."""
    element, block, scale = packing
    if element is None:
        return PackedMatrix(draw.normal(*stack, outputs, inputs, scale=inputs**-0.5, dtype=draw.dtype))
    values = _bytes(draw, stack, outputs, inputs * BITS[element] // 8)
    if element == "e4m3":
        values.masked_fill_(values & 0x7F == 0x7F, 0)  # NaN
    middle = round(math.log2(inputs**-0.5 / _TYPICAL_ELEMENT[element]))
    exponents = _bytes(draw, stack, -(-outputs // block[0]), -(-inputs // block[1])) % 3 + (middle + 126)
    if scale == "e8m0":
        return PackedMatrix(values, exponents, element, block)
    scales, factor = (exponents - 127.3).exp2(), None
    if scale == "e4m3":  # its range is narrow, so each output has a factor
        factor = (draw.normal(*stack, outputs).sigmoid() + 0.5) * 2.0**middle
        scales /= 2.0**middle
    return PackedMatrix(values, scales.to(SCALE_DTYPES[scale]), element, block, factor)


def _bytes(draw: Draw, stack: tuple[int, ...], height: int, width: int) -> Tensor:
    """A stack's matrices are shifted copies of one, because drawing gigabytes would take minutes."""
    size = (height * width + math.prod(stack) - 1,)
    if draw.device.type == "meta":
        return torch.empty(*stack, height, width, dtype=torch.uint8, device=draw.device)
    flat = torch.randint(256, size, dtype=torch.uint8, generator=draw.generator).to(draw.device)
    return flat.unfold(0, height * width, 1).contiguous().view(*stack, height, width)
