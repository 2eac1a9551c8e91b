"""The fields of `config.json` that describe a stack of Llama-style layers."""

from typing import Annotated, ClassVar, Literal

from msgspec import Meta, Struct
from torch import Tensor

from pdserve_worker.models.layers.rotary import PartialRotaryConfig, RotaryConfig, rotary_table

Size = Annotated[int, Meta(gt=0, le=2**24)]


class DecoderConfig(Struct, frozen=True, kw_only=True):
    widest_head: ClassVar[int] = 256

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
        if self.head_width % 16 or not 16 <= self.head_width <= self.widest_head:
            raise ValueError(
                f"the head size is {self.head_width}, but must be a multiple of 16 up to {self.widest_head}"
            )
        if self.rotated_width % 2 or not 0 < self.rotated_width <= self.head_width:
            raise ValueError(
                f"{self.rotated_width} values of a head cannot turn: they must be whole pairs within it"
            )
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have one entry for each layer")

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_width(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rotated_width(self) -> int:
        return self.head_width

    @property
    def context_limit(self) -> int:
        # Qwen's instructions for YaRN leave `max_position_embeddings` as it was.
        stretched = self._rotary.factor * self._trained_context if self._rotary.scheme == "yarn" else 0
        return max(self.max_position_embeddings, int(stretched))

    def window(self, layer: int) -> int | None:
        if self.layer_types is not None:
            return self.sliding_window if self.layer_types[layer] == "sliding_attention" else None
        return self.sliding_window if self.use_sliding_window and layer >= self.max_window_layers else None

    @property
    def rotary_key(self) -> object:
        """Equal for configs whose tables are equal."""
        return self._rotary, self.rope_theta, self.rotated_width, self._trained_context

    def rotary_table(self, positions: int) -> Tensor:
        return rotary_table(
            self._rotary,
            theta=self._rotary.rope_theta or self.rope_theta,
            width=self.rotated_width,
            trained=self._trained_context,
            positions=positions,
        )

    @property
    def _rotary(self) -> RotaryConfig:
        return self.rope_scaling or self.rope_parameters or RotaryConfig()

    @property
    def _trained_context(self) -> int:
        return self._rotary.original_max_position_embeddings or self.max_position_embeddings


class PartlyRotatedConfig(DecoderConfig, frozen=True, kw_only=True):
    """A stack whose heads turn only in their first values."""

    partial_rotary_factor: float = 1.0
    rope_scaling: PartialRotaryConfig | None = None
    rope_parameters: PartialRotaryConfig | None = None

    @property
    def rotated_width(self) -> int:
        if self._rotary.scheme == "proportional":  # its table spans the head
            return self.head_width
        return int(self.head_width * (self._rotary.partial_rotary_factor or self.partial_rotary_factor))


def require(conditions: dict[str, object]) -> None:
    """Refuses a config with every condition that it fails."""
    if failed := [condition for condition, holds in conditions.items() if not holds]:
        raise ValueError("; ".join(failed))
