"""Ops in which a row needs only itself: norms, gates and copies."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


@dataclass(frozen=True, slots=True)
class Norm:
    """The parameters of a normalisation."""

    weight: Tensor  # float32 [width]
    eps: float


class RowwiseOps(Protocol):
    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    def take_rows(self, x: Tensor, index: Tensor) -> Tensor: ...

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        """Joins `[rows, width]` tensors along the width."""

    def layer_norm(self, x: Tensor, norm: Norm, bias: Tensor) -> Tensor:
        """Centres and normalises each row, and adds the float32 bias."""

    def sigmoid_gate(self, x: Tensor, gates: Tensor, *, residual: Tensor | None = None) -> Tensor:
        """`x * sigmoid(gates) + residual`. The gates have the width of `x`, or 1."""

    def add(self, x: Tensor, y: Tensor | None, scale: float = 1.0) -> Tensor:
        """`(x + y) * scale`."""
