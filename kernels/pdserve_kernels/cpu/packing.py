"""Packs weights into the panels of `Matrix` in csrc/commands.h."""

from collections.abc import Iterable

import torch
from torch import Tensor

from pdserve_kernels.cpu import commands
from pdserve_kernels.cpu.commands import Field, Opcode
from pdserve_kernels.cpu.int8 import GROUP_BYTES, GROUP_INPUTS, pack_int8
from pdserve_kernels.cpu.library import Library
from pdserve_kernels.cpu.memory import WeightMemory
from pdserve_kernels.cpu.runner import Runner
from pdserve_kernels.interface import Matrix

_WEIGHT_FORMATS = (torch.float32, torch.bfloat16, torch.int8)  # by `WeightFormat`


class Packer:
    def __init__(self, library: Library, runner: Runner, dtype: torch.dtype) -> None:
        self._library = library
        self._runner = runner
        self._weight_dtype = dtype
        self._weights = WeightMemory()

    def stack(
        self, weights: Iterable[Tensor], count: int, outputs: int, inputs: int
    ) -> tuple[tuple[Field, ...], int]:
        """Packs weights back to back. Returns the first one's fields, and the bytes of each."""
        length = self._packed_length(outputs, inputs, 1)
        data = self._weights.zeros(count * length, self._weight_dtype).view(count, length)
        packed = [self.pack([weight], place) for weight, place in zip(weights, data, strict=True)]
        return self.fields(packed[0], parts=1), data[0].nbytes

    def pack(self, parts: list[Tensor], data: Tensor | None = None) -> Matrix:
        outputs, inputs = parts[0].shape
        if data is None:
            data = self._weights.zeros(self._packed_length(outputs, inputs, len(parts)), self._weight_dtype)
        matrix = Matrix(data, outputs, inputs)
        if self._weight_dtype == torch.int8:
            pack_int8(data, parts, self._library.panel_width)
            return matrix
        for index, part in enumerate(parts):
            is_bf16 = part.dtype == torch.bfloat16
            source = part.detach().to("cpu", torch.bfloat16 if is_bf16 else torch.float32)
            source = source if source.stride(1) == 1 else source.contiguous()
            self._runner.run(
                Opcode.PACK,
                *self.fields(matrix, parts=len(parts)),
                *commands.rows(source, outputs, inputs, source.dtype),
                *(is_bf16, index, len(parts)),
            )
        return matrix

    def _packed_length(self, outputs: int, inputs: int, parts: int) -> int:
        padded_outputs = outputs + -outputs % (self._library.panel_width // parts)
        if self._weight_dtype == torch.int8:
            return parts * padded_outputs * -(-inputs // GROUP_INPUTS) * GROUP_BYTES
        padded_inputs = inputs + inputs % 2 if self._weight_dtype == torch.bfloat16 else inputs
        return parts * padded_outputs * padded_inputs

    def fields(self, matrix: Matrix, *, parts: int) -> tuple[Field, ...]:
        length = self._packed_length(matrix.outputs, matrix.inputs, parts)
        data = commands.vector(matrix.data, length, self._weight_dtype)
        return data, _WEIGHT_FORMATS.index(self._weight_dtype), matrix.outputs, matrix.inputs
