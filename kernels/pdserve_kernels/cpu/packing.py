"""Packs weights into the panels of `Matrix` in csrc/commands.h."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from pdserve_kernels.cpu import codes, commands
from pdserve_kernels.cpu.codes import Codes
from pdserve_kernels.cpu.commands import Field, Opcode
from pdserve_kernels.cpu.int8 import GROUP_BYTES, GROUP_INPUTS, pack_int8
from pdserve_kernels.cpu.library import Library
from pdserve_kernels.cpu.memory import WeightMemory
from pdserve_kernels.cpu.runner import Runner
from pdserve_kernels.formats import PackedMatrix, in_group_order
from pdserve_kernels.interface import Matrix

# By `WeightFormat`.
_WEIGHT_FORMATS = (torch.float32, torch.bfloat16, torch.int8, "int4", "int8", "e2m1", "e4m3")

_Allocate = Callable[[int, torch.dtype], Tensor]


class Packer:
    """A quantised matrix keeps its codes, but one with act-order only if it is whole and no expert."""

    def __init__(self, library: Library, runner: Runner, dtype: torch.dtype) -> None:
        self._library = library
        self._runner = runner
        self._weight_dtype = dtype
        self._weights = WeightMemory()

    def stack(self, weights: Iterable[PackedMatrix], count: int) -> tuple[tuple[Field, ...], int]:
        """Packs weights of one format back to back. Returns the first one's fields, and the bytes of each."""
        places: list[Tensor] = []

        def allocate(length: int, dtype: torch.dtype) -> Tensor:
            if not places:
                places.extend(self._weights.zeros(count * length, dtype).view(count, length).unbind()[::-1])
            return places.pop()

        first, *_ = (self.pack([weight], allocate) for weight in weights)
        return self.fields(first, parts=1), first.data.nbytes

    def pack(self, parts: Sequence[Tensor | PackedMatrix], allocate: _Allocate | None = None) -> Matrix:
        packed = [part if isinstance(part, PackedMatrix) else PackedMatrix(part) for part in parts]
        packed, order = (None if allocate else in_group_order(packed)) or (packed, None)
        allocate = allocate or self._weights.zeros
        outputs, inputs, element = packed[0].outputs, packed[0].inputs, packed[0].element
        if element and (group := codes.group_of(packed[0])):
            length = self._padded(outputs, len(parts)) * codes.words_of_output(element, group, inputs)
            held = Codes(allocate(length, torch.int32), element, group, order)
            codes.fill(held, packed, self._library.panel_width)
            return Matrix(held, outputs, inputs)
        data = allocate(self._packed_length(outputs, inputs, len(parts)), self._weight_dtype)
        matrix = Matrix(data, outputs, inputs)
        self._fill(matrix, [part.unpacked() for part in packed])
        return matrix

    def fields(self, matrix: Matrix, *, parts: int) -> tuple[Field, ...]:
        held, outputs, inputs = matrix.data, matrix.outputs, matrix.inputs
        if isinstance(held, Codes):
            length = self._padded(outputs, parts) * codes.words_of_output(held.element, held.group, inputs)
            words = commands.vector(held.words, length, torch.int32)
            order = commands.vector(held.order, inputs, torch.int32)
            return words, _WEIGHT_FORMATS.index(held.element), outputs, inputs, held.group, order
        data = commands.vector(held, self._packed_length(outputs, inputs, parts), self._weight_dtype)
        return data, _WEIGHT_FORMATS.index(self._weight_dtype), outputs, inputs, 0, None

    def _fill(self, matrix: Matrix, parts: list[Tensor]) -> None:
        if self._weight_dtype == torch.int8:
            pack_int8(matrix.data, parts, self._library.panel_width)
            return
        for index, part in enumerate(parts):
            is_bf16 = part.dtype == torch.bfloat16
            source = part.detach().to("cpu", torch.bfloat16 if is_bf16 else torch.float32)
            source = source if source.stride(1) == 1 else source.contiguous()
            self._runner.run(
                Opcode.PACK,
                *self.fields(matrix, parts=len(parts)),
                *commands.rows(source, matrix.outputs, matrix.inputs, source.dtype),
                *(is_bf16, index, len(parts)),
            )

    def _padded(self, outputs: int, parts: int) -> int:
        """The outputs of all parts, in whole panels."""
        return parts * (outputs + -outputs % (self._library.panel_width // parts))

    def _packed_length(self, outputs: int, inputs: int, parts: int) -> int:
        if self._weight_dtype == torch.int8:
            return self._padded(outputs, parts) * -(-inputs // GROUP_INPUTS) * GROUP_BYTES
        padded_inputs = inputs + inputs % 2 if self._weight_dtype == torch.bfloat16 else inputs
        return self._padded(outputs, parts) * padded_inputs
