"""Arranges a quantised matrix's own codes into the layout of `Matrix` in csrc/commands.h."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from pdserve_kernels.formats import PackedMatrix
from pdserve_kernels.formats.elements import BITS, ZERO, Element
from pdserve_kernels.formats.matrices import decode_scales

_CHUNK_INPUTS = 128
_WORD_BITS = 32


@dataclass(frozen=True, slots=True)
class Codes:
    words: Tensor  # int32
    element: Element
    group: int  # inputs that share a scale
    order: Tensor | None = None  # int32: the input that each column takes

    @property
    def nbytes(self) -> int:
        return self.words.nbytes


def group_of(weight: PackedMatrix) -> int | None:
    """None unless the kernels can take the matrix's codes."""
    if weight.element is None or weight.input_groups is not None:
        return None
    group = _CHUNK_INPUTS if weight.by_row else math.gcd(weight.block[1], _CHUNK_INPUTS)
    return None if group * BITS[weight.element] % _WORD_BITS else group


def words_of_output(element: Element, group: int, inputs: int) -> int:
    return -(-inputs // group) * (1 + (element in ZERO) + group * BITS[element] // _WORD_BITS)


def fill(codes: Codes, parts: list[PackedMatrix], panel_width: int) -> None:
    """Each part fills an equal share of every panel."""
    width, length = panel_width // len(parts), words_of_output(codes.element, codes.group, parts[0].inputs)
    for place, part in zip(codes.words.view(-1, length, len(parts), width).unbind(2), parts, strict=True):
        words = _by_output(part.to(torch.device("cpu")), codes)
        place.copy_(functional.pad(words, (0, 0, 0, -len(words) % width)).view(-1, width, length).mT)


def _by_output(weight: PackedMatrix, codes: Codes) -> Tensor:
    """For each group its scale, the value of code 0 if that is an integer, and its codes."""
    assert weight.scales is not None
    rows = torch.arange(weight.outputs)[:, None] // weight.block[0]
    groups = torch.arange(0, weight.inputs, codes.group) // weight.block[1]
    scales = decode_scales(weight.scales)[rows, groups]
    floats = [scales if weight.factor is None else scales * weight.factor[:, None]]
    if codes.element in ZERO:
        floats.append(
            -floats[0] * (ZERO[codes.element] if weight.zeros is None else weight.zeros[rows, groups])
        )
    values = functional.pad(weight.values, (0, -weight.inputs % codes.group * BITS[codes.element] // 8))
    words = values.contiguous().view(torch.int32).view(weight.outputs, len(groups), -1)
    return torch.cat([torch.stack(floats, dim=-1).view(torch.int32), words], dim=-1).flatten(1)
