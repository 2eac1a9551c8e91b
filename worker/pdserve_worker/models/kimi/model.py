"""Loads the text model of Kimi K3. The vision tower beside it is never loaded."""

from torch import Tensor

from pdserve_worker.models.interface import context_within
from pdserve_worker.models.kimi.config import KimiConfig
from pdserve_worker.models.kimi.delta_attention import DeltaAttention
from pdserve_worker.models.kimi.residual import AttentionResidual, MixedConnection, Sums
from pdserve_worker.models.layers.expert_weights import PROJECTIONS, ExpertShape
from pdserve_worker.models.layers.latent_attention import LatentAttention, LatentShape, no_rotation
from pdserve_worker.models.layers.model_config import read_model_config
from pdserve_worker.models.layers.moe import ExpertMlp, LatentSpace, MixtureOfExperts
from pdserve_worker.models.layers.routing import TopKRouter
from pdserve_worker.models.layers.stack import DecoderLayer, Sublayer, Transformer
from pdserve_worker.models.layers.weights import Weights

_LATENT_SPACE = ("routed_expert_down_proj", "routed_expert_norm", "routed_expert_up_proj")


def load_kimi(weights: Weights, max_context: int | None) -> Transformer[Sums]:
    config = read_model_config(weights.checkpoint, KimiConfig)
    max_context = context_within(config.max_position_embeddings, max_context)
    mesh, text, sizes = weights.mesh, weights.under("language_model"), (config.vocab_size, config.hidden_size)
    own_layers, rotary = mesh.layers(config.num_hidden_layers), no_rotation(max_context, weights.ops.device)
    return Transformer(
        weights,
        embedding=text.vocabulary("model.embed_tokens", *sizes, needed=mesh.is_first_stage),
        head=text.vocabulary("lm_head", *sizes, needed=mesh.is_last_stage),
        residual=AttentionResidual(text.under("model"), config, own_layers.start),
        load_layer=lambda index: _layer(text.under(f"model.layers.{index}"), config, rotary, index),
        own_layers=own_layers,
        layer_count=config.num_hidden_layers,
        max_context=max_context,
    )


def _layer(weights: Weights, config: KimiConfig, rotary: Tensor, index: int) -> DecoderLayer[Sums]:
    attention, starts_block = weights.under("self_attn"), index % config.attn_res_block_size == 0
    return DecoderLayer(
        mixer=(
            DeltaAttention(attention, config, index)
            if config.is_recurrent(index)
            else LatentAttention(attention, _latent_shape(config), rotary, index)
        ),
        mixer_connection=MixedConnection(
            weights, config, "self_attention_res", "input_layernorm", starts_block=starts_block
        ),
        feed_forward=_feed_forward(weights, config, index),
        feed_forward_connection=MixedConnection(weights, config, "mlp_res", "post_attention_layernorm"),
    )


def _feed_forward(layer: Weights, config: KimiConfig, index: int) -> Sublayer:
    hidden, latent, width = config.hidden_size, config.routed_expert_hidden_size, config.moe_intermediate_size
    dense = ExpertShape(PROJECTIONS, hidden, config.intermediate_size, soft_limits=config.soft_limits)
    if index < config.first_k_dense_replace:
        return ExpertMlp(layer.under("mlp"), dense)
    weights = layer.under("block_sparse_moe")
    router = TopKRouter(
        weights,
        hidden,
        config.num_experts,
        top=config.num_experts_per_token,
        scale=config.routed_scaling_factor,
        scoring=config.moe_router_activation_func,
    )
    return MixtureOfExperts(
        weights,
        router,
        routed=ExpertShape(("w1", "w3", "w2"), latent, width, soft_limits=config.soft_limits),
        shared=dense._replace(width=width * config.num_shared_experts),
        latent=LatentSpace(weights, _LATENT_SPACE, hidden, latent, config.rms_norm_eps),
    )


def _latent_shape(config: KimiConfig) -> LatentShape:
    return LatentShape(
        hidden=config.hidden_size,
        heads=config.num_attention_heads,
        q_lora_rank=config.q_lora_rank,
        latent=config.kv_lora_rank,
        key=config.qk_nope_head_dim,
        tail=config.qk_rope_head_dim,
        value=config.v_head_dim,
        scale=(config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5,
        gated=config.mla_use_output_gate,
    )
