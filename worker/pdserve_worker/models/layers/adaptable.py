"""A layer's matrix to which LoRA adapters may add."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from pdserve_kernels.interface import Activation, Matrix
from pdserve_kernels.interface.adapters import LowRank
from pdserve_worker.models.layers.context import ForwardContext
from pdserve_worker.models.layers.weights import Weights

_UP_TO_LAYER = re.compile(r".*layers\.\d+\.")


class Projection(NamedTuple):
    """One of a checkpoint's weights, and the share of it that this rank has in a matrix."""

    name: str
    outputs: int
    inputs: int
    rows: Sequence[int]
    columns: range


class AdaptableMatrix:
    """Multiplies by some projections side by side, and adds what each row's adapter has for them."""

    def __init__(self, weights: Weights, matrix: Matrix, parts: Sequence[Projection]) -> None:
        module = _UP_TO_LAYER.sub("", weights.prefix)
        self.parts = [part._replace(name=module + part.name) for part in parts]  # named within the layer
        self.low_rank: LowRank | None = None  # from a worker's first adapter on, and never in a draft
        self._ops = weights.ops
        self._matrix = matrix

    def linear(
        self,
        x: Tensor,
        context: ForwardContext,
        *,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        if self.low_rank is None or context.batch.adapter_slots is None:
            return self._ops.linear(x, self._matrix, bias=bias, residual=residual)
        ops = self._ops.adapters
        return ops.linear(x, self._matrix, self.low_rank, context.plan(ops), bias=bias, residual=residual)

    def gated_linear(self, x: Tensor, context: ForwardContext, activation: Activation) -> Tensor:
        if self.low_rank is None or context.batch.adapter_slots is None:
            return self._ops.gated_linear(x, self._matrix, activation)
        ops = self._ops.adapters
        return ops.gated_linear(x, self._matrix, self.low_rank, context.plan(ops), activation)
