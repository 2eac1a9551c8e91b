"""Attention and a feed-forward block, each behind a norm and added to the residual stream."""

from torch import Tensor, nn

from pdserve_kernels.interface.ops import Batch
from pdserve_worker.cache.pool import Pool
from pdserve_worker.models.layers.experts import ExpertShape
from pdserve_worker.models.layers.weights import Weights
from pdserve_worker.models.mla.attention import LatentAttention, LatentShape
from pdserve_worker.models.mla.config import MlaConfig
from pdserve_worker.models.mla.feed_forward import PROJECTIONS, Dense, MixtureOfExperts
from pdserve_worker.models.mla.indexer import Indexer
from pdserve_worker.models.mla.shared import Shared


class Layer(nn.Module):
    """`index` may lie past the model's layers, as an MTP layer's does. `prefix` begins its caches' names."""

    def __init__(self, weights: Weights, shared: Shared, index: int, prefix: str = "") -> None:
        super().__init__()
        config, sparse, rotary = shared.config, shared.sparse, shared.rotary
        hidden, eps = config.hidden_size, config.rms_norm_eps
        self._ops = weights.ops
        self._attention_norm = weights.norm("input_layernorm", hidden, eps)
        self._feed_forward_norm = weights.norm("post_attention_layernorm", hidden, eps)
        indexer = None
        if config.has_indexer(index):
            indexer = Indexer(weights.under("self_attn.indexer"), shared, index, f"{prefix}index_keys")
        self._attention = LatentAttention(
            *(weights.under("self_attn"), sparse, _shape(config), rotary, index),
            name=f"{prefix}latents",
            indexer=indexer,
        )
        self._feed_forward = (
            MixtureOfExperts(weights.under("mlp"), sparse, config)
            if config.has_experts(index)
            else Dense(
                weights.under("mlp"), sparse, ExpertShape(PROJECTIONS, hidden, config.intermediate_size)
            )
        )
        self.components = self._attention.components

    def forward(
        self, x: Tensor, batch: Batch, pool: Pool, chosen: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """`chosen` goes to the attention, and comes back from it."""
        attended, chosen = self._attention(self._ops.rms_norm(x, self._attention_norm), batch, pool, chosen)
        x = x + attended
        return x + self._feed_forward(self._ops.rms_norm(x, self._feed_forward_norm)), chosen


def _shape(config: MlaConfig) -> LatentShape:
    return LatentShape(
        hidden=config.hidden_size,
        heads=config.num_attention_heads,
        query_rank=config.q_lora_rank,
        latent=config.kv_lora_rank,
        key=config.qk_nope_head_dim,
        tail=config.qk_rope_head_dim,
        value=config.v_head_dim,
        eps=config.rms_norm_eps,
        scale=config.attention_scale,
    )
