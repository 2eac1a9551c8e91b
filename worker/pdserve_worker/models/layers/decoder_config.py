"""The fields of `config.json` that describe a stack of Llama-style layers."""

from typing import Annotated, Literal

from msgspec import Meta, Struct
from torch import Tensor

from pdserve_worker.models.layers.rotary import RotaryConfig, rotary_table

Size = Annotated[int, Meta(gt=0, le=2**24)]


class DecoderConfig(Struct, frozen=True, kw_only=True):
    model_type: str = "qwen3"
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Size = 2048
    hidden_act: Literal["silu"] = "silu"
    rms_norm_eps: Annotated[float, Meta(ge=0)] = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    rope_theta: Annotated[float, Meta(gt=1)] = 10_000.0
    rope_scaling: RotaryConfig | None = None
    rope_parameters: RotaryConfig | None = None
    sliding_window: Size | None = None
    use_sliding_window: bool = False
    max_window_layers: int = 28
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def __post_init__(self) -> None:
        if self.mlp_bias:
            raise ValueError("mlp_bias must be false")
        if self.num_attention_heads % self.kv_heads:
            raise ValueError("num_key_value_heads must divide num_attention_heads")
        if self.head_width % 16 or not 16 <= self.head_width <= 256:
            raise ValueError(f"the head size is {self.head_width}, but must be a multiple of 16 up to 256")
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have one entry for each layer")

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_width(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def context_limit(self) -> int:
        # Qwen's instructions for YaRN leave `max_position_embeddings` as it was.
        stretched = self._rotary.factor * self._trained_context if self._rotary.scheme == "yarn" else 0
        return max(self.max_position_embeddings, int(stretched))

    def window(self, layer: int) -> int | None:
        if self.layer_types is not None:
            return self.sliding_window if self.layer_types[layer] == "sliding_attention" else None
        return self.sliding_window if self.use_sliding_window and layer >= self.max_window_layers else None

    def rotary_table(self, positions: int) -> Tensor:
        return rotary_table(
            self._rotary,
            theta=self._rotary.rope_theta or self.rope_theta,
            width=self.head_width,
            trained=self._trained_context,
            positions=positions,
        )

    @property
    def _rotary(self) -> RotaryConfig:
        return self.rope_scaling or self.rope_parameters or RotaryConfig()

    @property
    def _trained_context(self) -> int:
        return self._rotary.original_max_position_embeddings or self.max_position_embeddings
