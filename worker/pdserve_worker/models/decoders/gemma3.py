"""Loads the text model of Gemma 3."""

from torch import Tensor

from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.models.decoders.gemma import GemmaConfig, Positive, gemma, sandwich
from pdserve_worker.models.layers.attention import AttentionStyle
from pdserve_worker.models.layers.centred_norms import CentredNorms
from pdserve_worker.models.layers.decoder import Decoder, Site, find_body
from pdserve_worker.models.layers.decoder_config import DecoderConfig, require
from pdserve_worker.models.layers.mlp import GatedMlp
from pdserve_worker.models.layers.rotary import RotaryConfig
from pdserve_worker.models.layers.stack import DecoderLayer
from pdserve_worker.models.layers.weights import Weights


class Gemma3Config(GemmaConfig, frozen=True, kw_only=True):
    query_pre_attn_scalar: Positive = 256.0
    attn_logit_softcapping: None = None
    use_bidirectional_attention: bool | None = None
    per_layer_config: None = None
    rope_theta: Positive = 1_000_000.0
    rope_local_base_freq: Positive = 10_000.0
    rope_scaling: RotaryConfig | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        shares = {each.partial_rotary_factor for each in (self.rope_parameters or {}).values()}
        require(
            {
                "use_bidirectional_attention must be false": not self.use_bidirectional_attention,
                "partial_rotary_factor must be 1": shares <= {None, 1},
                "rope_scaling and rope_parameters cannot both be given": not (
                    self.rope_scaling and self.rope_parameters
                ),
                "head_dim must be at most 256": self.head_dim <= DecoderConfig.widest_head,
            }
        )

    def of_layer(self, checkpoint: Checkpoint, layer: int) -> DecoderConfig:
        rotary = (self.rope_parameters or {}).get(self.types[layer])
        if self.types[layer] == "sliding_attention":
            return self.as_decoder(checkpoint, rotary, rope_theta=self.rope_local_base_freq)
        return self.as_decoder(checkpoint, rotary or self.rope_scaling, rope_theta=self.rope_theta)


def load_gemma3(plain: Weights, max_context: int | None) -> Decoder:
    weights, checkpoint = CentredNorms.of(plain), plain.checkpoint
    config = checkpoint.parse_config(Gemma3Config, checkpoint.text_config)
    has_bias, scale = config.attention_bias, config.query_pre_attn_scalar**-0.5
    style = AttentionStyle(
        head_norms=True, qkv_bias=has_bias, output_bias=has_bias, scale=scale, whole_images=True
    )

    def load_layer(site: Site) -> DecoderLayer[Tensor]:
        return DecoderLayer(
            mixer=site.attention(style, config.of_layer(checkpoint, site.index)),
            mixer_connection=sandwich(site, "input_layernorm", "post_attention_layernorm"),
            feed_forward=GatedMlp(
                site.weights.under("mlp"), config.hidden_size, config.intermediate_size, "gelu"
            ),
            feed_forward_connection=sandwich(site, "pre_feedforward_layernorm", "post_feedforward_layernorm"),
        )

    bodies = (
        ("language_model.model", "model.language_model") if "text_config" in checkpoint.config else ("model",)
    )
    return gemma(weights, config, max_context, load_layer, find_body(checkpoint, *bodies))
