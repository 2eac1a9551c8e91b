"""Linear layers, for weights in every format. Inputs are not quantised."""

from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from torch import Tensor

from pdserve_kernels.formats import PackedMatrix

# How a gate `g` opens `u`: `silu(g) * u`, `gelu(g) * u` with tanh's approximation, or as in gpt-oss,
# `g * sigmoid(1.702 * g) * (u + 1)`, which only experts have.
Activation = Literal["silu", "gelu", "swigluoai"]


@dataclass(frozen=True, slots=True)
class Matrix:
    """A linear layer's weight, ready for the kernel that `pack` chose for it."""

    data: Any  # known only to the ops that packed it, but it has `nbytes`
    outputs: int
    inputs: int  # of each group
    groups: int = field(default=1, kw_only=True)
    soft_cap: float = field(default=0.0, kw_only=True)  # of `logits`, unless it is 0


class LinearOps(Protocol):
    def pack(self, weight: Tensor | PackedMatrix, *, groups: int = 1) -> Matrix:
        """Takes `[outputs, inputs]` of any size, on any device, and chooses its kernel.

        A tensor, in float32 or bfloat16, is converted to the ops' weight dtype. A `PackedMatrix` keeps its
        format, and may have `groups`: then an input is `[rows, groups * inputs]`, and its part `g` meets
        only part `g` of the outputs.
        """

    def pack_gated(self, gate: Tensor | PackedMatrix, up: Tensor | PackedMatrix) -> Matrix:
        """Packs the two weights of `gated_linear`, which have one format."""

    def embed(self, ids: Tensor, table: Matrix) -> Tensor:
        """Rows of a weight that was packed from a tensor, so that a tied embedding is stored once."""

    def linear(
        self, x: Tensor, weight: Matrix, *, bias: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """`x @ weight.T + bias + residual`. The bias is float32."""

    def gated_linear(self, x: Tensor, weight: Matrix, activation: Activation = "silu") -> Tensor:
        """`activation(x @ gate.T) * (x @ up.T)`."""

    def logits(self, x: Tensor, weight: Matrix, *, residual: Tensor | None = None) -> Tensor:
        """Like `linear`, but the result and the residual are float32.

        A weight's soft cap `c` turns the result `y` into `c * tanh(y / c)`.
        """
