"""Loads MoonViT, the tower of Kimi K2.5 and K3."""

from functools import partial
from typing import Annotated, Literal

from msgspec import Meta, Struct

from pdserve_api.image_processors import Checkers, ImageProcessor, KimiK3, KimiK25
from pdserve_worker.checkpoint.reader import Checkpoint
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
from pdserve_worker.models.vision.parts import Mlp, TowerWeights
from pdserve_worker.models.vision.positions import Rotary, StretchedTable
from pdserve_worker.models.vision.tower import Layer, Merger, Tower

_EPS = {"layernorm": 1e-5, "rmsnorm": 2**-7}
_Grey = Annotated[int, Meta(ge=0, le=255)]


class _Config(Struct, frozen=True):
    model_type: str
    media_placeholder_token_id: TokenId = 163_605


class _Vision(Struct, frozen=True, kw_only=True):
    vt_hidden_size: Size = 1152
    vt_intermediate_size: Size = 4304
    vt_num_hidden_layers: Small = 27
    vt_num_attention_heads: Small = 16
    qkv_hidden_size: Size | None = None
    patch_size: Small = 14
    merge_kernel_size: tuple[Small, Small] = (2, 2)
    init_pos_emb_height: Side = 64
    init_pos_emb_width: Side = 64
    pos_emb_interpolation_mode: Literal["bilinear", "bicubic"] = "bicubic"
    norm_type: Literal["layernorm", "rmsnorm"] = "layernorm"
    activation_func: Gelu = "gelu_pytorch_tanh"
    attn_bias: bool = True
    linear_bias: bool = True
    patch_embed_proj_bias: bool = True
    mm_projector_type: Literal["patchmerger", "patchmergerv2"] = "patchmerger"
    projector_hidden_act: Gelu = "gelu"
    projector_ln_eps: Positive = 1e-5

    def __post_init__(self) -> None:
        require_heads(self.qkv_hidden_size or self.vt_hidden_size, self.vt_num_attention_heads)
        require({"merge_kernel_size must be square": len(set(self.merge_kernel_size)) == 1})


class _Background(Struct, frozen=True, kw_only=True):
    pattern: str = "white"
    chessboard_square_size: Side = 16
    chessboard_square_on_top_left: bool = True
    chessboard_white_value: _Grey = 255
    chessboard_gray_value: _Grey = 200

    @property
    def checkers(self) -> Checkers | None:
        white, grey = self.chessboard_white_value, self.chessboard_gray_value
        greys = (white, grey) if self.chessboard_square_on_top_left else (grey, white)
        return Checkers(self.chessboard_square_size, greys) if self.pattern == "chessboard" else None


class _Preprocessing(Preprocessing, frozen=True, kw_only=True):
    in_patch_limit: Annotated[int, Meta(gt=0, le=2**16)] | None = None
    patch_limit_on_one_side: Side = 512
    fixed_output_tokens: None = None
    transparent_bg_config: _Background = _Background()


def read_processor(checkpoint: Checkpoint) -> ImageProcessor:
    config, vision = checkpoint.parse_config(_Config), vision_config(checkpoint, _Vision)
    settings, is_k3 = preprocessing(checkpoint, _Preprocessing), config.model_type == "kimi_k3"
    return (KimiK3 if is_k3 else KimiK25)(
        token_id=config.media_placeholder_token_id,
        patch=vision.patch_size,
        merge=vision.merge_kernel_size[0],
        most_patches=settings.in_patch_limit or (2**16 if is_k3 else 2**14),
        most_patches_across=settings.patch_limit_on_one_side,
        checkers=settings.transparent_bg_config.checkers,
        **settings.shared,
    )


def load_tower(weights: TowerWeights, processor: ImageProcessor, width: int) -> Tower:
    config, tower = vision_config(weights.checkpoint, _Vision), weights.under("vision_tower")
    hidden, wide = config.vt_hidden_size, config.vt_intermediate_size
    inner = config.qkv_hidden_size or hidden
    norm = partial(
        tower.norm, width=hidden, eps=_EPS[config.norm_type], centres=config.norm_type == "layernorm"
    )

    def load_layer(name: str) -> Layer:
        linear = partial(tower.under(name).linear, bias=config.linear_bias)
        return Layer(
            attention_norm=norm(f"{name}.norm0"),
            qkv=linear("wqkv", 3 * inner, hidden, bias=config.attn_bias),
            output=linear("wo", hidden, inner, bias=config.attn_bias),
            mlp_norm=norm(f"{name}.norm1"),
            mlp=Mlp(linear("mlp.fc0", wide, hidden), linear("mlp.fc1", hidden, wide), config.activation_func),
        )

    sides = config.init_pos_emb_height, config.init_pos_emb_width
    table = tower.tensor("patch_embed.pos_emb.weight", *sides, hidden).float()
    return Tower(
        ops=weights.ops,
        processor=processor,
        heads=config.vt_num_attention_heads,
        head_width=inner // config.vt_num_attention_heads,
        patches=tower.convolution(
            "patch_embed.proj", hidden, processor.patch, bias=config.patch_embed_proj_bias
        ),
        positions=StretchedTable(table, config.pos_emb_interpolation_mode),
        rotary=Rotary("neighbours"),
        layers=[load_layer(f"encoder.blocks.{at}") for at in range(config.vt_num_hidden_layers)],
        norm=norm("encoder.final_layernorm"),
        projector=_projector(weights.under("mm_projector"), config, hidden * processor.merge**2, width),
    )


def _projector(weights: TowerWeights, config: _Vision, merged: int, width: int) -> Merger:
    is_first, eps = config.mm_projector_type == "patchmerger", config.projector_ln_eps
    linear = partial(weights.linear, inputs=merged, bias=is_first)
    mlp = Mlp(linear("proj.0", merged), linear("proj.2", width), config.projector_hidden_act)
    if is_first:
        return Merger(mlp, before=weights.norm("pre_norm", config.vt_hidden_size, eps))
    return Merger(mlp, after=weights.norm("post_norm", width, eps, centres=False))
