"""Loads SigLIP, which is the tower of SmolVLM and of Gemma 3."""

from typing import Literal

from msgspec import Struct

from pdserve_api.image_processors import ImageProcessor
from pdserve_worker.models.layers.decoder_config import Size, require
from pdserve_worker.models.vision.config import Gelu, Positive, Side, Small, require_heads
from pdserve_worker.models.vision.parts import Mlp, TowerWeights
from pdserve_worker.models.vision.positions import FixedTable
from pdserve_worker.models.vision.tower import Layer, Projector, Tower


class SiglipConfig(Struct, frozen=True, kw_only=True):
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Small = 12
    num_attention_heads: Small = 12
    num_channels: Literal[3] = 3
    image_size: Side = 224
    patch_size: Small = 16
    hidden_act: Gelu = "gelu_pytorch_tanh"
    layer_norm_eps: Positive = 1e-6

    def __post_init__(self) -> None:
        require_heads(self.hidden_size, self.num_attention_heads)
        require({"patch_size must divide image_size": not self.image_size % self.patch_size})

    @property
    def patches_across(self) -> int:
        return self.image_size // self.patch_size


def load_siglip(
    weights: TowerWeights, config: SiglipConfig, processor: ImageProcessor, projector: Projector
) -> Tower:
    hidden, wide, eps = config.hidden_size, config.intermediate_size, config.layer_norm_eps

    def load_layer(own: TowerWeights) -> Layer:
        return Layer(
            attention_norm=own.norm("layer_norm1", hidden, eps),
            qkv=own.linear([f"self_attn.{part}_proj" for part in "qkv"], hidden, hidden),
            output=own.linear("self_attn.out_proj", hidden, hidden),
            mlp_norm=own.norm("layer_norm2", hidden, eps),
            mlp=Mlp(
                own.linear("mlp.fc1", wide, hidden), own.linear("mlp.fc2", hidden, wide), config.hidden_act
            ),
        )

    table = weights.tensor("embeddings.position_embedding.weight", config.patches_across**2, hidden)
    return Tower(
        ops=weights.ops,
        processor=processor,
        heads=config.num_attention_heads,
        head_width=hidden // config.num_attention_heads,
        patches=weights.convolution("embeddings.patch_embedding", hidden, config.patch_size),
        positions=FixedTable(table),
        layers=[load_layer(weights.under(f"encoder.layers.{at}")) for at in range(config.num_hidden_layers)],
        norm=weights.norm("post_layernorm", hidden, eps),
        projector=projector,
    )
