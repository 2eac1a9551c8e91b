"""Reads and writes the bytes that `pdserve_kernels.formats` defines. Values are unpacked in registers."""

import functools
import math
from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from pdserve_kernels.cuda.triton.e4m3 import as_argument, decode_e4m3, encode_e4m3, load_floats
from pdserve_kernels.formats import PackedMatrix, RowFormat, elements
from pdserve_kernels.formats.rows import PlainRows


@dataclass(frozen=True)
class RowLayout:
    """A row format at one width, as a kernel's constant."""

    width: int
    tile: int  # a power of two that holds the width
    row_bytes: int
    element: str
    largest: float = 0.0
    scale: str = ""
    floor: float = 0.0
    group: int = 0
    groups: int = 0
    tail: int = 0
    tail_offset: int = 0
    scale_offset: int = 0


@dataclass(frozen=True)
class WeightLayout:
    """A matrix's format, for tiles of `tile` inputs."""

    element: str | None
    packing: int  # values in each item of the stored tensor
    tile: int
    block_outputs: int
    block_inputs: int
    group: int  # neighbours in a tile that always share a scale
    zero: int | None  # the usual code of zero, if the matrix has its own
    has_order: bool  # whether it has `input_groups`


@functools.cache
def row_layout(rows: RowFormat, width: int) -> RowLayout:
    tile = max(16, triton.next_power_of_2(width))
    if isinstance(rows, PlainRows):
        return RowLayout(width, tile, rows.row_bytes(width), rows.name)
    return RowLayout(
        *(width, tile, rows.row_bytes(width), rows.element, elements.LARGEST[rows.element]),
        *(rows.scale, rows.floor, min(rows.group, tile), rows.groups(width)),
        *(rows.tail, rows.tail_offset(width), rows.scale_offset(width)),
    )


def weight_layout(weight: PackedMatrix, tile: int) -> WeightLayout:
    packing = 8 // elements.BITS[weight.element] if weight.element else 1
    zero = elements.ZERO[weight.element] if weight.element and weight.zeros is not None else None
    has_order = weight.input_groups is not None
    group = 1 if has_order else math.gcd(weight.block[1], tile)
    return WeightLayout(weight.element, packing, tile, *weight.block, group, zero, has_order)


def weight_parts(weight: PackedMatrix) -> tuple[Tensor, ...]:
    """What `load_weights` reads. The values stand in for a part that is absent."""
    parts = (weight.values, weight.scales, weight.zeros, weight.input_groups)
    return tuple(weight.values if part is None else as_argument(part) for part in parts)


@triton.jit
def decode_e8m0(codes):
    """The codes are bfloat16's exponents. One mantissa bit makes the lowest 2**-127, and the highest NaN."""
    codes = codes.to(tl.int32)
    bits = codes << 7 | tl.where((codes == 0) | (codes == 255), 1 << 6, 0)
    return bits.to(tl.int16).to(tl.bfloat16, bitcast=True)


@triton.jit
def decode_e2m1(codes):
    """Spreads a byte over two bfloat16s. As their sign and bits 6 to 8, a code is 2**-126 of its value."""
    both = codes.to(tl.uint32) * 0x1001  # the odd code, 16 bits above the even one
    both = (both << 6 & 0x01C001C0) | (both << 12 & 0x80008000)
    return (
        tl.interleave(both.to(tl.uint16), (both >> 16).to(tl.uint16)).to(tl.bfloat16, bitcast=True) * 2.0**126
    )


@triton.jit
def _couple(first, second, bytes_from: tl.constexpr, factor: tl.constexpr, mask: tl.constexpr):
    """Widens two bytes with their signs, and moves their codes to the low end of two bfloat16s' exponents."""
    code: tl.constexpr = "prmt.b32 $0, $1, $2, $3;"
    both = tl.inline_asm_elementwise(code, "=r,r,r,r", [first, second, bytes_from], tl.uint32, True, 1)
    return both * factor & mask


@triton.jit
def decode_words(words, element: tl.constexpr):
    """For Hopper: each word's values in bfloat16, in order along new axes. A NaN is left to its scale."""
    if element == "e2m1":
        even, odd = words & 0x0F0F0F0F, words >> 4 & 0x0F0F0F0F
        first = tl.join(
            _couple(even, odd, 0x8480, 0x1040, 0x81C081C0), _couple(even, odd, 0x8682, 0x1040, 0x81C081C0)
        )
        second = tl.join(
            _couple(even, odd, 0x8581, 0x1040, 0x81C081C0), _couple(even, odd, 0x8783, 0x1040, 0x81C081C0)
        )
        couples = tl.join(first, second)
    else:
        couples = tl.join(
            _couple(words, words, 0x9180, 16, 0x87F087F0), _couple(words, words, 0xB3A2, 16, 0x87F087F0)
        )
    values = tl.join(couples.to(tl.uint16), (couples >> 16).to(tl.uint16)).to(tl.bfloat16, bitcast=True)
    return values * (2.0**126 if element == "e2m1" else 2.0**120)


@triton.jit
def decode_int4(codes):
    """As the low bits of a bfloat16 that is 128, a code adds itself."""
    both = (codes.to(tl.uint32) * 0x1001 & 0x000F000F) | 0x43004300
    return tl.interleave(both.to(tl.uint16), (both >> 16).to(tl.uint16)).to(tl.bfloat16, bitcast=True) - 136


@triton.jit
def _scaled(codes, scales, layout: tl.constexpr, shifts=None):
    """Bytes `[rows, columns]` times `[rows, groups]`. Products with an e8m0 scale fit bfloat16 exactly."""
    if layout.element == "e4m3":
        values = decode_e4m3(codes)
    elif layout.element == "e2m1":
        values = decode_e2m1(codes)
    elif layout.element == "int4":
        values = decode_int4(codes)
    else:
        values = codes.to(tl.float32) - 128
    grouped = tl.reshape(values, [scales.shape[0], scales.shape[1], values.shape[1] // scales.shape[1]])
    if shifts is not None:
        grouped += shifts.to(grouped.dtype)[:, :, None]
    return tl.reshape(grouped * scales[:, :, None], values.shape)


@triton.jit
def load_weights(
    weight, matrix, row, is_row, step, outputs, stored, layout: tl.constexpr, dtype: tl.constexpr
):
    """Tile number `step` of some rows of one matrix in a stack `[matrices, outputs, stored]`.

    `weight` is its `weight_parts`. The caller applies the matrix's own `factor`.
    """
    packing: tl.constexpr = layout.packing
    inputs = stored * packing
    column = step * (layout.tile // packing) + tl.arange(0, layout.tile // packing)[None, :]
    row, is_row = row[:, None], is_row[:, None]
    weights = tl.load(weight[0] + (matrix * outputs + row) * stored + column, is_row & (column < stored), 0)
    if layout.element is not None:
        across = tl.cdiv(inputs, layout.block_inputs)
        down = matrix * tl.cdiv(outputs, layout.block_outputs) + row // layout.block_outputs
        first = step * layout.tile + tl.arange(0, layout.tile // layout.group)[None, :] * layout.group
        if layout.has_order:
            block = tl.load(weight[3] + matrix * inputs + first, first < inputs, 0)
        else:
            block = first // layout.block_inputs
        inside = is_row & (first < inputs)
        factors = load_floats(weight[1] + down * across + block, inside)
        if factors.dtype == tl.uint8:
            factors = decode_e8m0(factors)
        elif factors.dtype == tl.float16:
            factors = factors.to(tl.float32)
        elif factors.dtype != tl.float32:
            factors = factors.to(dtype)  # so the product is rounded once, and no further than `dtype` needs
        if layout.zero is None:
            weights = _scaled(weights, factors, layout)
        else:
            zeros = tl.load(weight[2] + down * across + block, inside, 0).to(tl.float32)
            weights = _scaled(weights, factors, layout, layout.zero - zeros)
    return weights.to(dtype)


@triton.jit
def as_pointers(pointers, dtype: tl.constexpr):
    return pointers.to(tl.pointer_type(dtype))


@triton.jit
def load_row_scales(rows, group, is_group, layout: tl.constexpr):
    scales = rows + layout.scale_offset
    return tl.load(
        (as_pointers(scales, tl.float32) if layout.scale == "float32" else scales) + group, is_group, 0.0
    )


@triton.jit
def decode_row_scales(scales, layout: tl.constexpr):
    if layout.scale == "e4m3":
        scales = decode_e4m3(scales).to(tl.bfloat16)
    elif layout.scale == "e8m0":
        scales = decode_e8m0(scales)
    return scales


@triton.jit
def load_rows(rows, is_row, layout: tl.constexpr):
    """`[rows, layout.tile]` from a pointer to each row's bytes, with zeros for what is absent."""
    rows, is_row, column = rows[:, None], is_row[:, None], tl.arange(0, layout.tile)[None, :]
    if layout.element == "float32":
        values = tl.load(as_pointers(rows, tl.float32) + column, is_row & (column < layout.width), 0.0)
    elif layout.element == "bfloat16":
        values = tl.load(as_pointers(rows, tl.bfloat16) + column, is_row & (column < layout.width), 0.0)
    else:
        group = tl.arange(0, layout.tile // layout.group)[None, :]
        is_group = is_row & (group < layout.groups)
        scales = decode_row_scales(load_row_scales(rows, group, is_group, layout), layout)
        byte = tl.arange(0, layout.tile // 2 if layout.element == "e2m1" else layout.tile)[None, :]
        values = _scaled(tl.load(rows + byte, is_row & (byte < layout.tail_offset), 0), scales, layout)
        if layout.tail:
            tail, in_tail = _tail(rows, column, layout)
            values = tl.where(in_tail, tl.load(tail, is_row & in_tail, 0.0), values.to(tl.bfloat16))
    return values


@triton.jit
def _tail(rows, column, layout: tl.constexpr):
    place = column - (layout.width - layout.tail)
    return as_pointers(rows + layout.tail_offset, tl.bfloat16) + place, (place >= 0) & (place < layout.tail)


@triton.jit
def store_rows(rows, is_row, values, layout: tl.constexpr):
    """Encodes float32 `[rows, layout.tile]`."""
    rows, is_row, column = rows[:, None], is_row[:, None], tl.arange(0, layout.tile)[None, :]
    if layout.element == "float32":
        tl.store(as_pointers(rows, tl.float32) + column, values, is_row & (column < layout.width))
    elif layout.element == "bfloat16":
        tl.store(as_pointers(rows, tl.bfloat16) + column, values, is_row & (column < layout.width))
    else:
        body = tl.where(column < layout.width - layout.tail, values, 0.0)
        body = tl.reshape(body, [values.shape[0], layout.tile // layout.group, layout.group])
        scales = _store_scales(rows + layout.scale_offset, is_row, body, layout)
        codes = _codes(
            tl.reshape(tl.div_rn(body, scales[:, :, None]), values.shape), tl.constexpr(layout.element)
        )
        byte = tl.arange(0, codes.shape[1])[None, :]
        tl.store(rows + byte, codes, is_row & (byte < layout.tail_offset))
        if layout.tail:
            tail, in_tail = _tail(rows, column, layout)
            tl.store(tail, values, is_row & in_tail)


@triton.jit
def _store_scales(place, is_row, body, layout: tl.constexpr):
    """Returns them as they will be read."""
    # Compared as integers, NaN is the largest, so it reaches the scale.
    largest = tl.max(body.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 2).to(tl.float32, bitcast=True)
    largest = tl.where(largest < layout.floor, layout.floor, largest)
    if layout.scale == "e4m3":
        codes = _codes(tl.div_rn(largest, layout.largest), "e4m3")
        scales = decode_e4m3(codes)
    else:
        bits = (largest * (1 / layout.largest)).to(tl.int32, bitcast=True)
        codes = tl.minimum((bits >> 23 & 255) + (bits & 0x7FFFFF != 0).to(tl.int32), 255)
        scales = decode_e8m0(codes).to(tl.float32)
    group = tl.arange(0, body.shape[1])[None, :]
    if layout.scale == "float32":
        tl.store(as_pointers(place, tl.float32) + group, scales, is_row & (group < layout.groups))
    else:
        tl.store(place + group, codes, is_row & (group < layout.groups))
        padding = tl.arange(0, 4)[None, :] + layout.groups
        tl.store(place + padding, 0, is_row & (padding < layout.row_bytes - layout.scale_offset))
    return scales


@triton.jit
def _codes(x, element: tl.constexpr):
    if element == "e2m1":
        size, codes = tl.abs(x), x.to(tl.int32, bitcast=True) >> 28 & 8
        # Counts the midpoints that lie below. A tie goes to the even code.
        codes += (size > 0.25).to(tl.int32) + (size >= 0.75) + (size > 1.25) + (size >= 1.75)
        codes += (size > 2.5).to(tl.int32) + (size >= 3.5) + (size > 5.0)
        even, odd = tl.split(tl.reshape(codes, [x.shape[0], x.shape[1] // 2, 2]))
        packed = (even | odd << 4).to(tl.uint8)
    else:
        packed = encode_e4m3(x)
    return packed
