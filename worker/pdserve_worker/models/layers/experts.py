"""One rank's share of a layer's experts. A pipeline stage's ranks hold one copy of them between them."""

import math
from typing import NamedTuple

from torch import Tensor, nn

from pdserve_kernels.interface.sparse_ops import Experts, Routing, SparseOps
from pdserve_worker.models.layers.weights import Weights


class ExpertShape(NamedTuple):
    names: tuple[str, str, str]  # of the gate, up and down projections
    hidden: int
    width: int
    limit: float = math.inf
    soft_limits: tuple[float, float] | None = None


class RoutedExperts(nn.Module):
    def __init__(self, weights: Weights, sparse: SparseOps, shape: ExpertShape, count: int) -> None:
        super().__init__()
        (gate, up, down), hidden, width, limit, soft_limits = shape
        self._mesh = weights.mesh
        self._sparse = sparse
        self._own, part = weights.mesh.experts(count, width)
        self._experts = Experts(
            weights.experts(f"{{}}.{gate}", self._own, width, hidden, rows=part),
            weights.experts(f"{{}}.{up}", self._own, width, hidden, rows=part),
            weights.experts(f"{{}}.{down}", self._own, hidden, width, columns=part),
            limit,
            soft_limits,
        )

    def forward(self, x: Tensor, routing: Routing, partial: Tensor | None) -> Tensor:
        """`partial` is this rank's term of a sum over the TP ranks, which is added in."""
        others = self._mesh.rows
        if others.size == 1:
            return self._mesh.stage.sum(self._compute(x, routing.experts, routing.weights, partial))
        gathered = [others.gather(each).flatten(0, 1) for each in (x, routing.experts, routing.weights)]
        by_rank = self._compute(gathered[0], gathered[1], gathered[2], None).view(others.size, len(x), -1)
        if partial is not None:
            by_rank[others.rank] += partial
        return self._mesh.stage.sum(by_rank)[others.rank]

    def _compute(self, x: Tensor, chosen: Tensor, weights: Tensor, residual: Tensor | None) -> Tensor:
        within_stack = chosen - self._own.start if self._own.start else chosen
        return self._sparse.experts(x, self._experts, Routing(within_stack, weights), residual=residual)


class CommonExpert(nn.Module):
    """Every row takes it. TP ranks split it, unless that would cut its blocks: then the first has it all."""

    def __init__(self, weights: Weights, sparse: SparseOps, shape: ExpertShape) -> None:
        super().__init__()
        (gate, up, down), hidden, width, limit, soft_limits = shape
        group = weights.mesh.tensor
        self._sparse = sparse
        self._expert = None
        is_split = width % (group.size * weights.checkpoint.quantisation.largest_block) == 0
        if is_split or group.rank == 0:
            part = group.part(width, "columns in an expert") if is_split else None
            self._expert = Experts(
                weights.packed(gate, width, hidden, rows=part)[None],
                weights.packed(up, width, hidden, rows=part)[None],
                weights.packed(down, hidden, width, columns=part)[None],
                limit,
                soft_limits,
            )

    def forward(self, x: Tensor) -> Tensor | None:
        """This rank's term of the result, if it has one."""
        return None if self._expert is None else self._sparse.experts(x, self._expert)
