"""Quantised matrices. Every checkpoint's layout is brought to this one, with no value changed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import torch
from torch import Tensor

from pdserve_kernels.formats import elements
from pdserve_kernels.formats.elements import Element

MXFP4_BLOCK = (1, 32)
NVFP4_BLOCK = (1, 16)

Scale = Literal["e8m0", "e4m3", "bfloat16", "float16", "float32"]

SCALE_DTYPES: dict[Scale, torch.dtype] = {
    "e8m0": torch.uint8,
    "e4m3": torch.float8_e4m3fn,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float32": torch.float32,
}
_SCALES = {dtype: name for name, dtype in SCALE_DTYPES.items()}
_PARTS = ("values", "scales", "factor", "zeros", "input_groups")


@dataclass(frozen=True, slots=True)
class PackedMatrix:
    """Holds a weight with its checkpoint's codes and scales.

    `[outputs, inputs]`, or a stack of experts `[experts, outputs, inputs]`, in row-major order.

    Entry `(o, i)` is its element times `scales[o // block[0], i // block[1]]`, times `factor[o]`. The last
    block of either side may be partial. An unquantised matrix has no element and no scales.
    """

    values: Tensor  # uint8 codes, `inputs / 2` to a row if of 4 bits; unquantised, float32 or bfloat16
    scales: Tensor | None = None  # in one of `SCALE_DTYPES`
    element: Element | None = None
    block: tuple[int, int] = (1, 1)
    factor: Tensor | None = None  # float32, one for each output; it goes with e4m3 scales, as in NVFP4
    zeros: Tensor | None = None  # uint8, one for each scale: the code of zero, if not `elements.ZERO`
    input_groups: Tensor | None = None  # int32 `[inputs]`, in the place of `i // block[1]`: act-order
    fp8_inputs: bool = False  # a kernel may round its inputs with `quantise_inputs`

    @property
    def outputs(self) -> int:
        return self.values.shape[-2]

    @property
    def inputs(self) -> int:
        return self.values.shape[-1] * (8 // elements.BITS[self.element] if self.element else 1)

    @property
    def scale(self) -> Scale | None:
        return None if self.scales is None else _SCALES[self.scales.dtype]

    @property
    def by_row(self) -> bool:
        """Whether each output has one scale."""
        return self.element is not None and self.input_groups is None and self.block == (1, self.inputs)

    @property
    def format(self) -> str:
        if self.scales is None:
            return str(self.values.dtype).removeprefix("torch.")
        blocks = f"{self.element} with {self.scale} scales for {self.block[0]}x{self.block[1]} blocks"
        extras = {"zero points": self.zeros, "act-order": self.input_groups}
        return " and ".join([blocks, *(name for name, part in extras.items() if part is not None)])

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self._parts().values())

    def __getitem__(self, index: int | Tensor | None) -> Self:
        """Some experts of a stack, or some rows of a matrix whose blocks are one row high.

        None makes a stack of one.
        """
        assert index is None or self.values.dim() == 3 or (self.block[0] == 1 and self.input_groups is None)
        return self._with_each(lambda part: part[index])

    def __setitem__(self, expert: int, matrix: "PackedMatrix") -> None:
        for own, given in zip(self._parts().values(), matrix._parts().values(), strict=True):
            own[expert].copy_(given)

    def to(self, device: torch.device) -> Self:
        return self._with_each(lambda part: part.to(device))

    def empty_stack(self, count: int, device: torch.device) -> Self:
        """Room for `count` matrices like this one, to be filled one by one."""
        return self._with_each(lambda part: torch.empty(count, *part.shape, dtype=part.dtype, device=device))

    def followed_by(self, stack: "PackedMatrix") -> Self:
        """Joins two stacks of one shape and format."""
        others = stack._parts()
        joined: dict[str, Any] = {
            name: torch.cat([part, others[name]]) for name, part in self._parts().items()
        }
        return replace(self, **joined)

    def part(self, rows: range | None = None, columns: range | None = None) -> Self:
        """Copies some of a matrix's entries. A block that the part starts within becomes narrower blocks."""
        matrix = self
        if rows is not None and len(rows) < self.outputs:
            matrix = matrix._cut(0, rows, _side_within(self.block[0], rows))
        if columns is not None and len(columns) < self.inputs:
            matrix = matrix._cut(
                1, columns, len(columns) if self.by_row else _side_within(self.block[1], columns)
            )
        return matrix

    def _cut(self, axis: int, span: range, side: int) -> Self:
        packing = self.inputs // self.values.shape[-1] if axis else 1
        assert span.start % packing == len(span) % packing == 0 and self.values.dim() == 2
        values = self.values.narrow_copy(axis, span.start // packing, len(span) // packing)
        changed: dict[str, Any] = {"values": values}
        if axis and self.input_groups is not None:
            changed["input_groups"] = self.input_groups.narrow_copy(0, span.start, len(span))
        elif self.scales is not None:
            blocks = torch.arange(span.start, span.stop, side, device=values.device) // self.block[axis]
            changed["scales"] = self.scales.index_select(axis, blocks)
            changed["zeros"] = None if self.zeros is None else self.zeros.index_select(axis, blocks)
            changed["block"] = (self.block[0], side) if axis else (side, self.block[1])
        if not axis and self.factor is not None:
            changed["factor"] = self.factor.narrow_copy(0, span.start, len(span))
        return replace(self, **changed)

    def dequantise(self) -> Tensor:
        """In float32, which is exact unless the scales are float32 or there is a factor."""
        if self.element is None or self.scales is None:
            return self.values.float()
        values = elements.decode(self.values, self.element)
        if self.zeros is not None:
            values += elements.ZERO[self.element] - self._of_each_entry(self.zeros.float())
        values *= self._of_each_entry(decode_scales(self.scales))
        return values if self.factor is None else values * self.factor[..., None]

    def unpacked(self) -> Tensor:
        """As `dequantise`, but an unquantised matrix keeps its dtype."""
        return self.dequantise() if self.element else self.values

    def _of_each_entry(self, by_block: Tensor) -> Tensor:
        if self.input_groups is None:
            return _spread(by_block, self.block, self.outputs, self.inputs)
        return by_block.take_along_dim(self.input_groups.long()[..., None, :], dim=-1)

    def _parts(self) -> dict[str, Tensor]:
        return {name: part for name in _PARTS if (part := getattr(self, name)) is not None}

    def _with_each(self, change: Callable[[Tensor], Tensor]) -> Self:
        changed: dict[str, Any] = {name: change(part) for name, part in self._parts().items()}
        return replace(self, **changed)


def have_one_format(parts: Sequence[PackedMatrix]) -> bool:
    """Returns whether `concatenate` takes them. The heights of their blocks may differ."""
    first = parts[0]
    kinds = {(replace(part, block=(1, part.block[1])).format, part.fp8_inputs) for part in parts}
    if len(kinds) > 1 or first.input_groups is None or first.values.is_meta:
        return len(kinds) == 1
    return all(
        part.input_groups is not None and part.input_groups.equal(first.input_groups) for part in parts
    )


def concatenate(parts: Sequence[PackedMatrix]) -> PackedMatrix:
    """Stacks the outputs of matrices in one format. Blocks get lower if one would span two of them."""
    height = math.gcd(*(part.block[0] for part in parts), *(part.outputs for part in parts[:-1]))
    lowered = [
        (part if part.block[0] == height else part._cut(0, range(part.outputs), height))._parts()
        for part in parts
    ]
    joined: dict[str, Any] = {
        name: torch.cat([each[name] for each in lowered]) for name in lowered[0] if name != "input_groups"
    }
    return replace(parts[0], block=(height, parts[0].block[1]), **joined)


def in_group_order(parts: Sequence[PackedMatrix]) -> tuple[list[PackedMatrix], Tensor] | None:
    """Sorts the columns of matrices with one act-order. Returns them, and the input that each column takes.

    None if there is no such order, as where a rank has only some inputs of each group.
    """
    groups, element = parts[0].input_groups, parts[0].element
    if groups is None or groups.dim() > 1 or groups.is_meta or not have_one_format(parts):
        return None
    ordered, order = groups.sort(stable=True)
    wanted = torch.arange(len(groups), device=groups.device) // parts[0].block[1]
    assert parts[0].scales is not None and element
    if (ordered != wanted).any() or wanted[-1] + 1 != parts[0].scales.shape[1]:
        return None
    columns = [elements.pack(elements.unpack(part.values, element)[:, order], element) for part in parts]
    pairs = zip(parts, columns, strict=True)
    return [replace(part, values=values, input_groups=None) for part, values in pairs], order.int()


def quantise(
    weight: Tensor, element: Element, block: tuple[int, int], *, e8m0: bool = True, scale: Scale | None = None
) -> PackedMatrix:
    """Each block gets the least power of two that covers it, or else the nearest scale that just does.

    Without `scale`, that is e8m0 or else float32.
    """
    scale, (outputs, inputs) = scale or ("e8m0" if e8m0 else "float32"), weight.shape
    padded = torch.nn.functional.pad(weight.float().abs(), (0, -inputs % block[1], 0, -outputs % block[0]))
    blocks = padded.view(padded.shape[0] // block[0], block[0], -1, block[1])
    largest = blocks.amax(dim=(1, 3)).clamp(min=1e-20)
    wanted, factor = largest / elements.LARGEST[element], None
    if scale == "e4m3":
        factor = wanted.max() / elements.LARGEST["e4m3"]
        weight, wanted = weight.float() / factor, (wanted / factor).clamp(2**-9, elements.LARGEST["e4m3"])
        factor = factor.repeat(outputs)
    scales = elements.covering_e8m0(largest, element) if scale == "e8m0" else wanted.to(SCALE_DTYPES[scale])
    codes = elements.encode(weight.float() / _spread(decode_scales(scales), block, outputs, inputs), element)
    return PackedMatrix(codes, scales, element, block, factor)


def quantise_inputs(x: Tensor, weight: PackedMatrix) -> PackedMatrix:
    """Rounds `[rows, inputs]` to FP8. A row has a float32 scale for each of the weight's blocks of inputs."""
    return quantise(x, "e4m3", (1, weight.block[1]), scale="float32")


def decode_scales(scales: Tensor) -> Tensor:
    return elements.decode_e8m0(scales) if scales.dtype == torch.uint8 else scales.float()


def _side_within(side: int, span: range) -> int:
    return math.gcd(side, span.start, len(span)) if span.start % side else side


def _spread(by_block: Tensor, block: tuple[int, int], outputs: int, inputs: int) -> Tensor:
    across = by_block.repeat_interleave(block[1], dim=-1)[..., :inputs]
    return across.repeat_interleave(block[0], dim=-2)[..., :outputs, :]
