"""Encodes and decodes 4- and 8-bit numbers. Rounding is to nearest, ties to even, and saturates."""

from typing import Literal

import torch
from torch import Tensor

Element = Literal["e4m3", "e2m1", "int4", "int8"]

BITS: dict[Element, int] = {"e4m3": 8, "e2m1": 4, "int4": 4, "int8": 8}
LARGEST: dict[Element, float] = {"e4m3": 448.0, "e2m1": 6.0, "int4": 7.0, "int8": 127.0}
ZERO: dict[Element, int] = {"int4": 8, "int8": 128}  # the code of an integer's zero

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def encode(x: Tensor, element: Element) -> Tensor:
    """Two 4-bit codes share a byte, the even one in the low nibble. A float's zero keeps its sign."""
    if element == "e4m3":
        return x.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    if element == "e2m1":
        return pack(_e2m1_codes(x), element)
    zero = ZERO[element]
    return pack((x.round() + zero).clamp(0, 2 * zero - 1).to(torch.uint8), element)


def pack(codes: Tensor, element: Element) -> Tensor:
    """Takes a byte for each code."""
    return codes if BITS[element] == 8 else codes[..., 0::2] | codes[..., 1::2] << 4


def unpack(codes: Tensor, element: Element) -> Tensor:
    """Gives each code a byte."""
    return codes if BITS[element] == 8 else torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2)


def _e2m1_codes(x: Tensor) -> Tensor:
    size = x.abs().clamp(max=6)
    # The grid's step is 1/2 below 2, then 1, and 2 from 4 on. `round` takes ties to the even code.
    steps = torch.where(size < 2, 2 * size, torch.where(size < 4, size, size / 2)).round()
    codes = (steps + 2 * (size >= 2) + 2 * (size >= 4)).nan_to_num().to(torch.uint8)
    return codes | x.signbit().to(torch.uint8) << 3


def decode(codes: Tensor, element: Element) -> Tensor:
    if element == "e4m3":
        return codes.view(torch.float8_e4m3fn).float()
    if element in ZERO:
        return unpack(codes, element).float() - ZERO[element]
    values = torch.tensor((*_E2M1, *(-value for value in _E2M1)), dtype=torch.float32, device=codes.device)
    return values[unpack(codes, element).int()]


def covering_e8m0(largest: Tensor, element: Element) -> Tensor:
    """The least power of two that scales `largest` into the element's range; 255 if not finite."""
    # From the bits, as DeepSeek does: a float32 log2 rounds down just above a power of two.
    bits = (largest * (1 / LARGEST[element])).view(torch.int32)
    return ((bits >> 23 & 255) + (bits & 0x7FFFFF != 0)).clamp(max=255).to(torch.uint8)


def decode_e8m0(codes: Tensor) -> Tensor:
    """`2 ** (code - 127)`, and NaN for 255."""
    return codes.view(torch.float8_e8m0fnu).float()
