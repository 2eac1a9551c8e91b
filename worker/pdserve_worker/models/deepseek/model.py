"""Loads the text model of DeepSeek V4 and V4.1."""

import math

from pdserve_worker.models.deepseek.attention import Attention
from pdserve_worker.models.deepseek.config import DeepSeekConfig, LayerPlan, read_config
from pdserve_worker.models.deepseek.engram import Engram, ngram_hashes
from pdserve_worker.models.deepseek.residual import HyperConnection, StreamResidual, Streams
from pdserve_worker.models.deepseek.state import Shared, cache_formats
from pdserve_worker.models.interface import context_within
from pdserve_worker.models.layers.expert_weights import ExpertShape
from pdserve_worker.models.layers.moe import MixtureOfExperts
from pdserve_worker.models.layers.routing import Router, TokenRouter, TopKRouter
from pdserve_worker.models.layers.stack import DecoderLayer, Transformer
from pdserve_worker.models.layers.towers import has_tower
from pdserve_worker.models.layers.weights import Weights


class DeepSeek(Transformer[Streams]):
    def __init__(self, weights: Weights, max_context: int | None) -> None:
        config, device, mesh = read_config(weights.checkpoint), weights.ops.device, weights.mesh
        max_context = context_within(config.max_position_embeddings, max_context)
        self.shared = shared = Shared(
            config=config,
            attention=weights.ops.sparse_attention,
            formats=cache_formats(config, weights),
            window_rotary=config.rotary_table(max_context, compressed=False).to(device),
            compressed_rotary=config.rotary_table(max_context, compressed=True).to(device),
        )
        own_layers = mesh.layers(config.num_hidden_layers, config.stage_starts())
        plans, sizes = config.layer_plans(), (config.vocab_size, config.hidden_size)
        super().__init__(
            weights,
            embedding=weights.vocabulary("embed", *sizes, needed=mesh.is_first_stage),
            head=weights.vocabulary("head", *sizes, needed=mesh.is_last_stage),
            residual=StreamResidual(
                weights, config, weights.norm("norm", config.hidden_size, config.rms_norm_eps)
            ),
            preludes={
                index: Engram(weights.under(f"layers.{index}.engram"), shared, index, hashing)
                for index, hashing in ngram_hashes(weights, config).items()
                if index in own_layers
            },
            load_layer=lambda index: load_layer(weights.under(f"layers.{index}"), shared, plans[index]),
            own_layers=own_layers,
            layer_count=config.num_hidden_layers,
            max_context=max_context,
            context_parallel=True,
        )


def load_layer(weights: Weights, shared: Shared, plan: LayerPlan) -> DecoderLayer[Streams]:
    return DecoderLayer(
        mixer=Attention(weights.under("attn"), shared, plan),
        mixer_connection=HyperConnection(weights, shared.config, "attn"),
        feed_forward=_experts(weights.under("ffn"), shared.config, plan),
        feed_forward_connection=HyperConnection(weights, shared.config, "ffn"),
    )


def _routes_images(weights: Weights) -> bool:
    """A draft's layers see no images."""
    return weights.prefix.startswith("layers.") and has_tower(weights.checkpoint)


def _experts(weights: Weights, config: DeepSeekConfig, plan: LayerPlan) -> MixtureOfExperts:
    hidden, top, scale = config.hidden_size, plan.active_experts, config.routed_scaling_factor
    router: Router
    if plan.routes_by_token:
        router = TokenRouter(
            weights, hidden, plan.experts, top=top, scale=scale, vocab_size=config.vocab_size
        )
    else:
        router = TopKRouter(
            weights,
            hidden,
            plan.experts,
            top=top,
            scale=scale,
            scoring=config.scoring_func,
            bias_name="gate.bias",
            image_bias_name="gate.bias_vl" if _routes_images(weights) else None,
        )
    shape = ExpertShape(
        ("w1", "w3", "w2"), hidden, config.moe_intermediate_size, config.swiglu_limit or math.inf
    )
    return MixtureOfExperts(weights, router, routed=shape, shared=shape)
