"""A layer, and the attention residuals that feed its two halves."""

from typing import NamedTuple

from torch import Tensor, nn

from pdserve_kernels.interface.ops import Batch
from pdserve_kernels.interface.sparse_ops import SparseOps
from pdserve_worker.cache.pool import Pool
from pdserve_worker.models.kimi.config import KimiConfig
from pdserve_worker.models.kimi.delta import DeltaAttention
from pdserve_worker.models.kimi.moe import LatentExperts
from pdserve_worker.models.layers.experts import ExpertShape
from pdserve_worker.models.layers.weights import Weights
from pdserve_worker.models.mla.attention import LatentAttention, LatentShape
from pdserve_worker.models.mla.feed_forward import PROJECTIONS, Dense

_LATENT_EPS = 1e-6  # the published model's two norms inside MLA ignore `rms_norm_eps`


class Residual(NamedTuple):
    """Each block of layers starts a new sum of its outputs. The embedding counts as the first block."""

    saved: Tensor  # [rows, finished blocks * hidden]
    running: Tensor  # [rows, hidden]


class ResidualReader(nn.Module):
    """A learned mixture of the residual's sums, then a norm."""

    def __init__(self, weights: Weights, sparse: SparseOps, config: KimiConfig, name: str, norm: str) -> None:
        super().__init__()
        hidden, eps = config.hidden_size, config.rms_norm_eps
        self._sparse = sparse
        scales = weights.norm(f"{name}_norm", hidden, eps).weight
        self._query = weights.tensor(f"{name}_proj.weight", 1, hidden)[0] * scales
        self._norm = weights.norm(norm, hidden, eps)

    def forward(self, residual: Residual) -> Tensor:
        return self._sparse.mix_depths(residual.saved, residual.running, self._query, self._norm)


class Layer(nn.Module):
    def __init__(
        self, weights: Weights, sparse: SparseOps, config: KimiConfig, rotary: Tensor, index: int
    ) -> None:
        super().__init__()
        self._ops = weights.ops
        self._starts_block = index % config.attn_res_block_size == 0
        self._attention_input = ResidualReader(
            weights, sparse, config, "self_attention_res", "input_layernorm"
        )
        self._feed_forward_input = ResidualReader(
            weights, sparse, config, "mlp_res", "post_attention_layernorm"
        )
        attention = weights.under("self_attn")
        self._attention = (
            DeltaAttention(attention, sparse, config, index)
            if config.is_recurrent(index)
            else LatentAttention(attention, sparse, _latent_shape(config), rotary, index)
        )
        dense = ExpertShape(
            PROJECTIONS, config.hidden_size, config.intermediate_size, soft_limits=config.soft_limits
        )
        self._feed_forward = (
            Dense(weights.under("mlp"), sparse, dense)
            if index < config.first_k_dense_replace
            else LatentExperts(weights.under("block_sparse_moe"), sparse, config)
        )
        self.components = self._attention.components

    def forward(self, residual: Residual, batch: Batch, pool: Pool) -> Residual:
        x = self._attention_input(residual)
        if isinstance(self._attention, DeltaAttention):
            attended = self._attention(x, batch, pool)
        else:
            attended, _ = self._attention(x, batch, pool)
        if self._starts_block:
            saved, running = self._ops.concat(residual), attended
        else:
            saved, running = residual.saved, residual.running + attended
        return Residual(
            saved, running + self._feed_forward(self._feed_forward_input(Residual(saved, running)))
        )


def _latent_shape(config: KimiConfig) -> LatentShape:
    return LatentShape(
        hidden=config.hidden_size,
        heads=config.num_attention_heads,
        query_rank=config.q_lora_rank,
        latent=config.kv_lora_rank,
        key=config.qk_nope_head_dim,
        tail=config.qk_rope_head_dim,
        value=config.v_head_dim,
        eps=_LATENT_EPS,
        scale=(config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5,
        gated=config.mla_use_output_gate,
    )
