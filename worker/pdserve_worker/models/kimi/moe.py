"""Routed experts that work in a narrower, latent space, beside a shared one that does not."""

from torch import Tensor, nn

from pdserve_kernels.interface.sparse_ops import SparseOps
from pdserve_worker.models.kimi.config import KimiConfig
from pdserve_worker.models.layers.experts import CommonExpert, ExpertShape, RoutedExperts
from pdserve_worker.models.layers.weights import Weights
from pdserve_worker.models.mla.feed_forward import PROJECTIONS


class LatentExperts(nn.Module):
    def __init__(self, weights: Weights, sparse: SparseOps, config: KimiConfig) -> None:
        super().__init__()
        hidden, latent, count = config.hidden_size, config.routed_expert_hidden_size, config.num_experts
        width, limits = config.moe_intermediate_size, config.soft_limits
        self._ops = weights.ops
        self._sparse = sparse
        self._config = config
        self._tensor_ranks = weights.mesh.tensor
        self._own = weights.mesh.tensor.part(latent, "latent columns")
        self._router = weights.matrix("gate", count, hidden)
        self._bias = weights.tensor("gate.e_score_correction_bias", count)
        self._narrow = weights.matrix("routed_expert_down_proj", latent, hidden)
        routed = ExpertShape(("w1", "w3", "w2"), latent, width, soft_limits=limits)
        self._routed = RoutedExperts(weights.under("experts"), sparse, routed, count)
        self._norm = weights.norm("routed_expert_norm", latent, config.rms_norm_eps)
        self._widen = weights.packed("routed_expert_up_proj", hidden, latent, columns=self._own)
        common = ExpertShape(PROJECTIONS, hidden, width * config.num_shared_experts, soft_limits=limits)
        self._common = CommonExpert(weights.under("shared_experts"), sparse, common)

    def forward(self, x: Tensor) -> Tensor:
        """The norm needs the routed experts' whole sum, so TP ranks add up twice."""
        ops, config = self._ops, self._config
        routing = self._sparse.route(
            ops.logits(x, self._router),
            self._bias,
            top=config.num_experts_per_token,
            scale=config.routed_scaling_factor,
            scoring=config.moe_router_activation_func,
        )
        latents = ops.rms_norm(self._routed.forward(ops.linear(x, self._narrow), routing, None), self._norm)
        term = self._sparse.project(latents[:, self._own.start : self._own.stop], self._widen)
        common = self._common(x)
        return self._tensor_ranks.sum(term if common is None else term + common)
