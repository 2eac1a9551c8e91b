"""Routed experts, and one that every token takes."""

import math

from torch import Tensor, nn

from pdserve_worker.models.deepseek.config import LayerPlan
from pdserve_worker.models.deepseek.state import Shared
from pdserve_worker.models.layers.experts import CommonExpert, ExpertShape, RoutedExperts
from pdserve_worker.models.layers.weights import Weights


class MixtureOfExperts(nn.Module):
    def __init__(self, weights: Weights, shared: Shared, plan: LayerPlan) -> None:
        super().__init__()
        config = shared.config
        hidden, width = config.hidden_size, config.moe_intermediate_size
        shape = ExpertShape(("w1", "w3", "w2"), hidden, width, config.swiglu_limit or math.inf)
        self._ops = weights.ops
        self._sparse = shared.sparse
        self._plan = plan
        self._scale = config.routed_scaling_factor
        self._router = weights.matrix("gate", plan.experts, hidden)
        if plan.routes_by_token:
            table = weights.integers(
                "gate.tid2eid", config.vocab_size, plan.active_experts, below=plan.experts
            )
            self._experts_of_token = table.sort().values
        else:
            self._bias = weights.tensor("gate.bias", plan.experts)
        self._routed = RoutedExperts(weights.under("experts"), shared.sparse, shape, plan.experts)
        self._common = CommonExpert(weights.under("shared_experts"), shared.sparse, shape)

    def forward(self, x: Tensor, token_ids: Tensor) -> Tensor:
        sparse, logits = self._sparse, self._ops.logits(x, self._router)
        if self._plan.routes_by_token:
            routing = sparse.route_by_token(logits, self._experts_of_token, token_ids, scale=self._scale)
        else:
            routing = sparse.route(logits, self._bias, top=self._plan.active_experts, scale=self._scale)
        return self._routed.forward(x, routing, self._common(x))
