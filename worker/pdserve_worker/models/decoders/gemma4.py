"""Loads the text model of Gemma 4: wider heads in its full layers, and perhaps experts beside its MLP."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, structs
from torch import Tensor

from pdserve_kernels.interface import Norm
from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.models.decoders.gemma import GemmaConfig, LayerType, gemma, sandwich
from pdserve_worker.models.layers.attention import AttentionStyle
from pdserve_worker.models.layers.context import ForwardContext
from pdserve_worker.models.layers.decoder import Decoder, Site, find_body
from pdserve_worker.models.layers.decoder_config import DecoderConfig, Size, require
from pdserve_worker.models.layers.expert_weights import PROJECTIONS, ExpertShape, read_fused
from pdserve_worker.models.layers.mlp import GatedMlp
from pdserve_worker.models.layers.moe import RoutedExperts
from pdserve_worker.models.layers.rotary import PartialRotaryConfig
from pdserve_worker.models.layers.routing import SoftmaxRouter
from pdserve_worker.models.layers.stack import DecoderLayer, Sublayer
from pdserve_worker.models.layers.weights import Weights

_LayerNumber = Annotated[str, Meta(pattern=r"\A[0-9]{1,8}\Z")]
_ROTARY: dict[LayerType, PartialRotaryConfig] = {
    "sliding_attention": PartialRotaryConfig(rope_theta=10_000.0),
    "full_attention": PartialRotaryConfig(
        rope_type="proportional", partial_rotary_factor=0.25, rope_theta=1e6
    ),
}


class _Heads(Struct, frozen=True, forbid_unknown_fields=True):
    head_dim: Size | None = None
    num_key_value_heads: Size | None = None


class Gemma4Config(GemmaConfig, frozen=True, kw_only=True):
    vocab_size: Size = 262_144
    num_hidden_layers: Size = 30
    sliding_window: Size = 512
    use_bidirectional_attention: Literal["vision"] | None = None
    attention_k_eq_v: bool = False
    global_head_dim: Size = 512
    num_global_key_value_heads: Size | None = None
    per_layer_config: dict[_LayerNumber, _Heads] | None = None  # in place of those two
    hidden_size_per_layer_input: int | None = 256
    num_kv_shared_layers: int = 0
    enable_moe_block: bool = False
    num_experts: Size | None = None
    top_k_experts: Size | None = None
    moe_intermediate_size: Size | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        has_experts = self.moe_intermediate_size and 0 < (self.top_k_experts or 0) <= (self.num_experts or 0)
        require(
            {
                "hidden_size_per_layer_input and num_kv_shared_layers must be 0, unlike in E2B and E4B": (
                    not self.hidden_size_per_layer_input and not self.num_kv_shared_layers
                ),
                "attention_bias must be false": not self.attention_bias,
                "experts need moe_intermediate_size, and top_k_experts of at most num_experts": (
                    has_experts or not self.enable_moe_block
                ),
            }
        )

    @property
    def types(self) -> list[LayerType]:
        return [*super().types[:-1], "full_attention"]

    def of_layer(self, checkpoint: Checkpoint, layer: int) -> DecoderConfig:
        kind, heads = self.types[layer], _Heads()
        if self.per_layer_config is not None:
            heads = {int(key): own for key, own in self.per_layer_config.items()}.get(layer, heads)
        elif kind == "full_attention":
            heads = _Heads(
                self.global_head_dim, self.num_global_key_value_heads if self.attention_k_eq_v else None
            )
        rotary = (self.rope_parameters or {}).get(kind, _ROTARY[kind])
        if rotary.scheme == "default":  # as in transformers, it then turns the whole head
            rotary = structs.replace(rotary, partial_rotary_factor=None)
        changes = {key: value for key, value in structs.asdict(heads).items() if value}
        return self.as_decoder(checkpoint, rotary, **changes)


class _MlpWithExperts(Sublayer):
    """Takes the residual itself, as its two branches and the router each have a norm of their own."""

    def __init__(self, weights: Weights, config: Gemma4Config) -> None:
        hidden, eps, count = config.hidden_size, config.rms_norm_eps, config.num_experts or 0
        scales = weights.tensor("router.per_expert_scale", count, mean=1.0)
        shape = ExpertShape(PROJECTIONS, hidden, config.moe_intermediate_size or 0, activation="gelu")
        self._ops = weights.ops
        self._mlp = GatedMlp(weights.under("mlp"), hidden, config.intermediate_size, "gelu")
        self.adaptable = self._mlp.adaptable
        self._router_norm = Norm(weights.tensor("router.scale", hidden, mean=8.0) * hidden**-0.5, eps)
        self._router = SoftmaxRouter(
            weights, "router.proj", hidden, count, top=config.top_k_experts or 0, expert_scales=scales
        )
        # Some quantisers put the experts into a module of their own.
        holder = weights.under("moe") if weights.has("moe.experts.0.gate_proj") else weights
        self._experts = RoutedExperts(holder, shape, count, read_fused)
        self._before_mlp, self._after_mlp, self._before_experts, self._after_experts = (
            weights.norm(f"{side}_feedforward_layernorm{branch}", hidden, eps)
            for side, branch in (("pre", ""), ("post", "_1"), ("pre", "_2"), ("post", "_2"))
        )

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        norm = self._ops.rms_norm
        dense = self._mlp(norm(x, self._before_mlp), context)
        routing = self._router(norm(x, self._router_norm), context)
        routed = self._experts(norm(x, self._before_experts), routing, None)
        return self._ops.add(norm(dense, self._after_mlp), norm(routed, self._after_experts))


def load_gemma4(weights: Weights, max_context: int | None) -> Decoder:
    checkpoint = weights.checkpoint
    config = checkpoint.parse_config(Gemma4Config, checkpoint.text_config)

    def load_layer(site: Site) -> DecoderLayer[Tensor]:
        shares = config.attention_k_eq_v and config.types[site.index] == "full_attention"
        whole = bool(config.use_bidirectional_attention) and config.types[site.index] == "sliding_attention"
        style = AttentionStyle(
            head_norms=True, value_norm=True, keys_as_values=shares, scale=1.0, whole_images=whole
        )
        scalar = site.weights.tensor("layer_scalar", 1, mean=1.0)
        before = None if config.enable_moe_block else "pre_feedforward_layernorm"
        return DecoderLayer(
            mixer=site.attention(style, config.of_layer(checkpoint, site.index)),
            mixer_connection=sandwich(site, "input_layernorm", "post_attention_layernorm"),
            feed_forward=(
                _MlpWithExperts(site.weights, config)
                if config.enable_moe_block
                else GatedMlp(site.weights.under("mlp"), config.hidden_size, config.intermediate_size, "gelu")
            ),
            feed_forward_connection=sandwich(
                site, before, "post_feedforward_layernorm", 1.0 if scalar.is_meta else float(scalar)
            ),
        )

    body = find_body(checkpoint, "model.language_model", "model")
    return gemma(weights, config, max_context, load_layer, body)
