"""What follows attention: one wide expert, or routed ones beside a shared one."""

import torch
from torch import Tensor, nn

from pdserve_kernels.interface.sparse_ops import ExpertGroups, SparseOps
from pdserve_worker.models.layers.experts import CommonExpert, ExpertShape, RoutedExperts
from pdserve_worker.models.layers.weights import Weights
from pdserve_worker.models.mla.config import MlaConfig

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


class Dense(nn.Module):
    def __init__(self, weights: Weights, sparse: SparseOps, shape: ExpertShape) -> None:
        super().__init__()
        self._tensor_ranks = weights.mesh.tensor
        self._expert = CommonExpert(weights, sparse, shape)

    def forward(self, x: Tensor) -> Tensor:
        term = self._expert(x)
        return self._tensor_ranks.sum(torch.zeros_like(x) if term is None else term)


class MixtureOfExperts(nn.Module):
    def __init__(self, weights: Weights, sparse: SparseOps, config: MlaConfig) -> None:
        super().__init__()
        count, shape = (
            config.n_routed_experts,
            ExpertShape(PROJECTIONS, config.hidden_size, config.moe_intermediate_size),
        )
        self._ops = weights.ops
        self._sparse = sparse
        self._config = config
        self._router = weights.matrix("gate", count, config.hidden_size)
        self._bias = weights.tensor("gate.e_score_correction_bias", count)
        self._routed = RoutedExperts(weights.under("experts"), sparse, shape, count)
        common_shape = shape._replace(width=shape.width * config.n_shared_experts)
        self._common = CommonExpert(weights.under("shared_experts"), sparse, common_shape)

    def forward(self, x: Tensor) -> Tensor:
        config = self._config
        routing = self._sparse.route(
            self._ops.logits(x, self._router),
            self._bias,
            top=config.num_experts_per_tok,
            scale=config.routed_scaling_factor,
            scoring=config.scoring_func,
            groups=ExpertGroups(config.n_group, config.topk_group),
        )
        return self._routed.forward(x, routing, self._common(x))
