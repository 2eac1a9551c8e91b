"""Turns a checkpoint's tensors into what the ops take."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from pdserve_api.errors import UserError
from pdserve_api.launch import WorkerLaunch
from pdserve_api.layout import RowFormat
from pdserve_kernels.formats import PackedMatrix, quantise
from pdserve_kernels.interface import Matrix, Norm, Ops
from pdserve_worker.checkpoint.quantisation import Use
from pdserve_worker.checkpoint.reader import Checkpoint, Part, Typical
from pdserve_worker.distributed.mesh import ONE_RANK, Mesh
from pdserve_worker.distributed.ops import InputShare, VocabularyShare
from pdserve_worker.models.layers.projections import join_gated

_WHOLE: Mapping[str, range] = {}


class Fp8(NamedTuple):
    """What the manifest wants rounded to FP8."""

    weights: bool = False
    cache: bool = False

    @classmethod
    def of(cls, launch: WorkerLaunch) -> "Fp8":
        return cls(launch.quantization == "fp8", launch.cache_dtype == "fp8")


NO_FP8 = Fp8()


@dataclass(frozen=True)
class HostTable:
    """A table too large for a device. It stays in host memory, in one copy that the ranks share."""

    matrix: PackedMatrix


@dataclass(frozen=True)
class Weights:
    """Loads the modules under one prefix. Names leave out the final `.weight` or `.bias`.

    Sizes are always the whole model's. `rows` and `columns` choose the part that this rank reads.
    """

    checkpoint: Checkpoint
    ops: Ops
    dtype: str
    prefix: str = ""
    cache_rounding: bool = True  # off, a model that quantises its cache keeps it in `dtype`
    mesh: Mesh = ONE_RANK
    fp8: Fp8 = NO_FP8

    @property
    def row_format(self) -> RowFormat:
        return self.dtype

    def under(self, name: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def has(self, name: str) -> bool:
        return self.checkpoint.values_name(self.prefix + name) is not None

    def matrix(
        self,
        name: str,
        outputs: int,
        inputs: int,
        *,
        rows: range | None = None,
        columns: range | None = None,
        groups: int = 1,
        quantisable: bool = False,
    ) -> Matrix:
        """A linear layer. If publishers quantise it, it is `quantisable`, and keeps its stored format.

        Any other that a checkpoint has quantised is unpacked.
        """
        if groups > 1:
            return self.ops.pack(
                self._packed(name, outputs, inputs, "linear", (rows, columns)), groups=groups
            )
        if quantisable:
            matrix = self.projection(name, outputs, inputs, rows=rows, columns=columns)
            return self.ops.pack(matrix if matrix.element else matrix.values)
        return self.ops.pack(self._weight(name, outputs, inputs, part=(rows, columns)))

    def projection(
        self, name: str, outputs: int, inputs: int, *, rows: range | None = None, columns: range | None = None
    ) -> PackedMatrix:
        """A quantisable matrix, for `join`."""
        return self._read(name, outputs, inputs, "linear", (rows, columns))

    def row_parallel(self, name: str, outputs: int, inputs: int, *, columns: range) -> Matrix:
        """A quantisable linear layer whose products `Ops.linear` adds up over the tensor-parallel ranks."""
        own = self.matrix(name, outputs, inputs, columns=columns, quantisable=True)
        return InputShare(own.data, own.outputs, own.inputs) if self.mesh.tensor.size > 1 else own

    def vocabulary(self, name: str, tokens: int, width: int, *, needed: bool = True) -> Matrix:
        """An embedding or a head, shared by the tensor-parallel ranks. A stage may need only its sizes."""
        group = self.mesh.tensor
        if not needed:
            return Matrix(torch.empty(0), tokens, width)
        if group.size == 1:
            return self.matrix(name, tokens, width)
        share = -(-tokens // group.size)
        rows = range(tokens)[group.rank * share :][:share]
        weight = self._weight(name, tokens, width, part=(rows,))
        own = self.ops.pack(torch.nn.functional.pad(weight, (0, 0, 0, share - len(rows))))
        return VocabularyShare(own.data, tokens, width, own)

    def stacked(self, outputs: dict[str, int], inputs: int, rows: Mapping[str, range] = _WHOLE) -> Matrix:
        """Several projections of one input, as one matrix."""
        parts = [self._weight(name, size, inputs, part=(rows.get(name),)) for name, size in outputs.items()]
        return self.ops.pack(torch.cat(parts))

    def gated(self, gate: str, up: str, outputs: int, inputs: int, *, rows: range | None = None) -> Matrix:
        return join_gated(
            self.ops, *(self.projection(name, outputs, inputs, rows=rows) for name in (gate, up))
        )

    def stored(
        self, name: str, outputs: int, inputs: int, *, rows: range | None = None, columns: range | None = None
    ) -> PackedMatrix:
        """A quantisable matrix that is not for `Ops.linear`. It takes `dtype` if it is not quantised."""
        return self._packed(name, outputs, inputs, "linear", (rows, columns)).to(self.ops.device)

    def experts(
        self,
        pattern: str,
        experts: int | range,
        outputs: int,
        inputs: int,
        *,
        rows: range | None = None,
        columns: range | None = None,
    ) -> PackedMatrix:
        """One projection of these experts, or of so many, as a stack. `pattern` has `{}` for the number."""
        names = [pattern.format(each) for each in (range(experts) if isinstance(experts, int) else experts)]
        first = self._packed(names[0], outputs, inputs, "expert", (rows, columns))
        stack = first.empty_stack(len(names), self.ops.device)
        if first.values.is_meta:
            return stack
        stack[0] = first
        for index, name in enumerate(names[1:], start=1):
            matrix = self._packed(name, outputs, inputs, "expert", (rows, columns))
            if matrix.format != first.format:
                raise UserError(
                    f"tensor {self.prefix}{name}.weight in {self.checkpoint.folder} is "
                    f"{matrix.format}, but the first expert's is {first.format}"
                )
            stack[index] = matrix
        return stack

    def host_table(self, name: str, rows: int, width: int) -> HostTable:
        return HostTable(self.checkpoint.packed(self.prefix + name, rows, width, "table"))

    def tensor(self, name: str, *shape: int, mean: float = 0.0, spread: float | None = None) -> Tensor:
        """A float32 tensor by its whole name. `mean` and `spread` matter only in a random checkpoint."""
        module, _, end = name.rpartition(".")
        if end == "weight" and len(shape) == 2 and self.checkpoint.is_quantised(self.prefix + module):
            return self._weight(module, shape[0], shape[1], part=()).to(self.ops.device)
        typical = Typical(mean, spread, is_float32=True)
        tensor = self.checkpoint.weight(self.prefix + name, *shape, typical=typical)
        return tensor.to(self.ops.device, torch.float32)

    def integers(self, name: str, *shape: int, below: int) -> Tensor:
        """An int32 table by its whole name, with every value in `range(below)`."""
        table = self.checkpoint.integers(self.prefix + name, *shape, below=below)
        return table.to(self.ops.device, torch.int32)

    def bias(self, outputs: dict[str, int], rows: Mapping[str, range] = _WHOLE) -> Tensor:
        parts = [
            self.checkpoint.weight(f"{self.prefix}{name}.bias", size, part=(rows.get(name),))
            for name, size in outputs.items()
        ]
        return torch.cat(parts).to(self.ops.device, torch.float32)

    def norm(self, name: str, width: int, eps: float) -> Norm:
        weight = self.checkpoint.weight(f"{self.prefix}{name}.weight", width, typical=Typical(mean=1.0))
        return Norm(weight.to(self.ops.device, torch.float32), eps)

    def rounded(self, weight: Tensor) -> PackedMatrix:
        """`model.quantization: fp8` gives each output a scale."""
        if weight.is_meta:  # arithmetic is slow there
            matrix = PackedMatrix(weight.byte(), weight[:, :1].float(), "e4m3", (1, weight.shape[1]))
        else:
            matrix = quantise(weight, "e4m3", (1, weight.shape[1]), scale="float32")
        return replace(matrix, fp8_inputs=True)

    def _read(self, name: str, outputs: int, inputs: int, use: Use, part: Part) -> PackedMatrix:
        module, (rows, columns) = self.prefix + name, part
        if not self.fp8.weights or self.checkpoint.is_quantised(module):
            return self.checkpoint.packed(module, outputs, inputs, use, part)
        # Scales come from whole rows, so that the weights do not depend on the split into ranks.
        matrix = self.checkpoint.packed(module, outputs, inputs, use, (rows,))
        return (matrix if matrix.element else self.rounded(matrix.values)).part(columns=columns)

    def _packed(self, name: str, outputs: int, inputs: int, use: Use, part: Part) -> PackedMatrix:
        matrix = self._read(name, outputs, inputs, use, part)
        return matrix if matrix.element else PackedMatrix(matrix.values.to(getattr(torch, self.dtype)))

    def _weight(self, name: str, outputs: int, inputs: int, *, part: Part) -> Tensor:
        if self.checkpoint.is_quantised(module := self.prefix + name):
            return self.checkpoint.packed(module, outputs, inputs, "linear", part).dequantise()
        return self.checkpoint.weight(f"{module}.weight", outputs, inputs, part=part)
