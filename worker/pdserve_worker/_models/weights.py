"""Turns a checkpoint's tensors into what the ops take."""

from dataclasses import dataclass, replace
from typing import Self, cast

import torch
from torch import Tensor

from pdserve_api._layout import RowFormat
from pdserve_kernels._ops import Matrix, Norm, Ops
from pdserve_worker._checkpoint import Checkpoint


@dataclass(frozen=True)
class Weights:
    """The modules under one prefix. Names leave out the final `.weight` or `.bias`."""

    checkpoint: Checkpoint
    ops: Ops
    dtype: str
    prefix: str = ""

    @property
    def row_format(self) -> RowFormat:
        return cast(RowFormat, self.dtype)

    def under(self, name: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def has(self, name: str) -> bool:
        return f"{self.prefix}{name}.weight" in self.checkpoint

    def matrix(self, name: str, outputs: int, inputs: int) -> Matrix:
        return self.ops.pack(self._weight(name, outputs, inputs))

    def stacked(self, outputs: dict[str, int], inputs: int) -> Matrix:
        """Several projections of one input, as one matrix."""
        return self.ops.pack(torch.cat([self._weight(name, rows, inputs) for name, rows in outputs.items()]))

    def gated(self, gate: str, up: str, outputs: int, inputs: int) -> Matrix:
        return self.ops.pack_gated(self._weight(gate, outputs, inputs), self._weight(up, outputs, inputs))

    def bias(self, outputs: dict[str, int]) -> Tensor:
        parts = [self.checkpoint.weight(f"{self.prefix}{name}.bias", rows) for name, rows in outputs.items()]
        return torch.cat(parts).to(self.ops.device, torch.float32)

    def norm(self, name: str, width: int, eps: float) -> Norm:
        return Norm(self._weight(name, width).to(self.ops.device, torch.float32), eps)

    def _weight(self, name: str, *shape: int) -> Tensor:
        return self.checkpoint.weight(f"{self.prefix}{name}.weight", *shape)
