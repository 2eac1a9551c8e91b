"""Loads Gemma 4's tower."""

from functools import partial
from typing import Literal

import torch
from msgspec import Struct

from pdserve_api.errors import UserError
from pdserve_api.image_processors import Gemma4, ImageProcessor
from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.models.decoders.gemma import embedding_scale
from pdserve_worker.models.decoders.gemma4 import Gemma4Config
from pdserve_worker.models.layers.decoder_config import Size, require
from pdserve_worker.models.vision.config import (
    Gelu,
    Positive,
    Preprocessing,
    Side,
    Small,
    TokenId,
    preprocessing,
    require_heads,
    vision_config,
)
from pdserve_worker.models.vision.parts import Mlp, Norm, TowerWeights
from pdserve_worker.models.vision.pooling import Pooler
from pdserve_worker.models.vision.positions import AxisTables, Rotary
from pdserve_worker.models.vision.tower import Layer, Tower


class _Config(Struct, frozen=True):
    image_token_id: TokenId = 258_880


class _Rotary(Struct, frozen=True):
    rope_theta: Positive = 100.0


class _Vision(Struct, frozen=True, kw_only=True):
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Small = 16
    num_attention_heads: Small = 12
    num_key_value_heads: Small = 12
    head_dim: Small = 64
    hidden_activation: Gelu = "gelu_pytorch_tanh"
    rms_norm_eps: Positive = 1e-6
    rope_parameters: _Rotary | None = None
    pooling_kernel_size: Small = 3
    patch_size: Small = 16
    position_embedding_size: Size = 10_240
    use_clipped_linears: Literal[False] = False
    standardize: bool = False

    def __post_init__(self) -> None:
        require_heads(self.head_dim, 1)
        require({"a tower has a KV head for each head": self.num_key_value_heads == self.num_attention_heads})


class _Preprocessing(Preprocessing, frozen=True, kw_only=True):
    do_normalize: Literal[False] = False
    max_soft_tokens: Side = 280


def read_processor(checkpoint: Checkpoint) -> ImageProcessor:
    config, settings = vision_config(checkpoint, _Vision), preprocessing(checkpoint, _Preprocessing)
    if settings.max_soft_tokens * config.pooling_kernel_size > config.position_embedding_size:
        raise UserError(
            f"{checkpoint.folder} is not supported: max_soft_tokens outgrows the tower's positions"
        )
    text = checkpoint.parse_config(Gemma4Config, checkpoint.text_config)
    return Gemma4(
        token_id=checkpoint.parse_config(_Config).image_token_id,
        patch=config.patch_size,
        merge=config.pooling_kernel_size,
        resample=settings.resample,
        whole_tokens=settings.max_soft_tokens if text.use_bidirectional_attention else 0,
        most_tokens=settings.max_soft_tokens,
    )


def load_tower(weights: TowerWeights, processor: ImageProcessor, width: int) -> Tower:
    config, tower = vision_config(weights.checkpoint, _Vision), weights.under("model.vision_tower")
    hidden, wide, eps = config.hidden_size, config.intermediate_size, config.rms_norm_eps
    inner, plain = config.num_attention_heads * config.head_dim, Norm(None, None, eps)

    def load_layer(own: TowerWeights) -> Layer:
        norm, linear = (
            partial(own.norm, width=hidden, eps=eps, centres=False),
            partial(own.linear, bias=False),
        )
        query_norm, key_norm = (norm(f"self_attn.{part}_norm", width=config.head_dim) for part in "qk")
        up = linear(["mlp.gate_proj.linear", "mlp.up_proj.linear"], wide, hidden)
        return Layer(
            attention_norm=norm("input_layernorm"),
            qkv=linear([f"self_attn.{part}_proj.linear" for part in "qkv"], inner, hidden),
            output=linear("self_attn.o_proj.linear", hidden, inner),
            mlp_norm=norm("pre_feedforward_layernorm"),
            mlp=Mlp(
                up, linear("mlp.down_proj.linear", hidden, wide), config.hidden_activation, is_gated=True
            ),
            head_norms=(query_norm, key_norm, plain),
            after=(norm("post_attention_layernorm"), norm("post_feedforward_layernorm")),
        )

    scale, bias = (
        torch.ones(hidden, device=weights.ops.device),
        torch.zeros(hidden, device=weights.ops.device),
    )
    if config.standardize:
        scale, bias = (
            tower.tensor("std_scale", hidden, mean=1.0).float(),
            tower.tensor("std_bias", hidden).float(),
        )
    projection = weights.linear("model.embed_vision.embedding_projection", width, hidden, bias=False)
    patches = tower.stored("patch_embedder.input_proj.weight", hidden, 3 * processor.patch**2)
    tables = tower.tensor(
        "patch_embedder.position_embedding_table", 2, config.position_embedding_size, hidden
    )
    return Tower(
        ops=weights.ops,
        processor=processor,
        heads=config.num_attention_heads,
        head_width=config.head_dim,
        patches=tower.pack(patches.view(hidden, -1, 3).transpose(1, 2).flatten(1)),
        positions=AxisTables(tables),
        rotary=Rotary("quarters", (config.rope_parameters or _Rotary()).rope_theta),
        scale=1.0,
        layers=[load_layer(tower.under(f"encoder.layers.{at}")) for at in range(config.num_hidden_layers)],
        norm=None,
        projector=Pooler(
            plain, projection, embedding_scale(width, weights.dtype), (scale * hidden**0.5, -bias * scale)
        ),
    )
