"""The feed-forward network of dense models."""

from torch import Tensor

from pdserve_kernels.interface import Activation
from pdserve_worker.models.layers.adaptable import AdaptableMatrix, Projection
from pdserve_worker.models.layers.context import ForwardContext
from pdserve_worker.models.layers.stack import Sublayer
from pdserve_worker.models.layers.weights import Weights


class GatedMlp(Sublayer):
    """Computes SwiGLU or GeGLU. TP ranks split its width."""

    def __init__(self, weights: Weights, hidden: int, width: int, activation: Activation = "silu") -> None:
        own = weights.mesh.tensor.part(width, "columns in an MLP")
        self._activation = activation
        gate_up = weights.gated("gate_proj", "up_proj", width, hidden, rows=own)
        down = weights.row_parallel("down_proj", hidden, width, columns=own)
        halves = [Projection(name, width, hidden, own, range(hidden)) for name in ("gate_proj", "up_proj")]
        self._gate_up, self._down = self.adaptable = (
            AdaptableMatrix(weights, gate_up, halves),
            AdaptableMatrix(weights, down, [Projection("down_proj", hidden, width, range(hidden), own)]),
        )

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        return self.add_to(None, x, context)

    def add_to(self, residual: Tensor | None, x: Tensor, context: ForwardContext) -> Tensor:
        activated = self._gate_up.gated_linear(x, context, self._activation)
        return self._down.linear(activated, context, residual=residual)
