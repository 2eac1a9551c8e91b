"""The feed-forward network of dense models."""

from torch import Tensor

from pdserve_kernels.interface import Activation
from pdserve_worker.models.layers.context import ForwardContext
from pdserve_worker.models.layers.stack import Sublayer
from pdserve_worker.models.layers.weights import Weights


class GatedMlp(Sublayer):
    """Computes SwiGLU or GeGLU with unquantised weights. TP ranks split its width."""

    def __init__(self, weights: Weights, hidden: int, width: int, activation: Activation = "silu") -> None:
        own = weights.mesh.tensor.part(width, "columns in an MLP")
        self._ops = weights.ops
        self._activation = activation
        self._gate_up = weights.gated("gate_proj", "up_proj", width, hidden, rows=own)
        self._down = weights.row_parallel("down_proj", hidden, width, columns=own)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        return self.add_to(None, x, context)

    def add_to(self, residual: Tensor | None, x: Tensor, context: ForwardContext) -> Tensor:
        activated = self._ops.gated_linear(x, self._gate_up, self._activation)
        return self._ops.linear(activated, self._down, residual=residual)
