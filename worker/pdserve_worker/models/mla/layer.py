"""Loads one layer: latent attention, perhaps with an indexer, and experts or a dense network."""

from dataclasses import dataclass

from torch import Tensor

from pdserve_kernels.formats import RowFormat
from pdserve_worker.models.layers.expert_weights import PROJECTIONS, ExpertShape
from pdserve_worker.models.layers.indexer import Indexer, IndexerShape
from pdserve_worker.models.layers.latent_attention import LatentAttention, LatentShape
from pdserve_worker.models.layers.moe import ExpertMlp, grouped_experts
from pdserve_worker.models.layers.residual import pre_norm_layer
from pdserve_worker.models.layers.stack import DecoderLayer
from pdserve_worker.models.layers.weights import Weights
from pdserve_worker.models.mla.config import MlaConfig


@dataclass(frozen=True, kw_only=True)
class Shared:
    """What all layers of a model, its MTP layer included, are built from."""

    config: MlaConfig
    rotary: Tensor
    index_format: RowFormat  # of the indexers' keys and queries


def load_layer(weights: Weights, shared: Shared, index: int, prefix: str = "") -> DecoderLayer[Tensor]:
    """`index` may lie past the model's layers, as an MTP layer's does. `prefix` begins its caches' names."""
    config, indexer = shared.config, None
    if config.has_indexer(index):
        indexer = Indexer(
            weights.under("self_attn.indexer"),
            _indexer_shape(shared),
            shared.rotary,
            index,
            f"{prefix}index_keys",
        )
    attention = LatentAttention(
        weights.under("self_attn"),
        _latent_shape(config),
        shared.rotary,
        index,
        name=f"{prefix}latents",
        indexer=indexer,
        # An MTP layer's later steps may be given its first step's choice.
        reuses_topk=config.shares_index(index) or index >= config.num_hidden_layers,
    )
    mlp, dense = weights.under("mlp"), ExpertShape(PROJECTIONS, config.hidden_size, config.intermediate_size)
    feed_forward = grouped_experts(mlp, config) if config.has_experts(index) else ExpertMlp(mlp, dense)
    return pre_norm_layer(weights, attention, feed_forward, config.hidden_size, config.rms_norm_eps)


def _indexer_shape(shared: Shared) -> IndexerShape:
    config = shared.config
    return IndexerShape(
        hidden=config.hidden_size,
        q_lora_rank=config.q_lora_rank,
        heads=config.index_n_heads,
        width=config.index_head_dim,
        rotated=config.qk_rope_head_dim,
        in_halves=config.model_type == "deepseek_v32",
        topk=config.index_topk,
        row_format=shared.index_format,
    )


def _latent_shape(config: MlaConfig) -> LatentShape:
    return LatentShape(
        hidden=config.hidden_size,
        heads=config.num_attention_heads,
        q_lora_rank=config.q_lora_rank,
        latent=config.kv_lora_rank,
        key=config.qk_nope_head_dim,
        tail=config.qk_rope_head_dim,
        value=config.v_head_dim,
        scale=config.attention_scale,
    )
