"""Parses the text model's section of `config.json`."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from pdserve_kernels.interface.recurrent import LEAST_DECAY_FLOOR
from pdserve_worker.models.layers.decoder_config import Size

_Positive = Annotated[float, Meta(gt=0)]


class DeltaConfig(Struct, frozen=True, kw_only=True):
    kda_layers: tuple[Size, ...]  # counted from 1, as are the others
    full_attn_layers: tuple[Size, ...]
    num_heads: Size
    head_dim: Annotated[int, Meta(gt=0, le=256, multiple_of=8)]
    short_conv_kernel_size: Annotated[int, Meta(gt=0, le=8)]
    gate_lower_bound: Annotated[float, Meta(ge=LEAST_DECAY_FLOOR, lt=0)]
    use_full_rank_gate: bool


class KimiConfig(Struct, frozen=True, kw_only=True):
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    max_position_embeddings: Size
    rms_norm_eps: _Positive
    attn_res_block_size: Size
    hidden_act: Literal["situ"]
    activation_situ_beta: _Positive
    activation_situ_linear_beta: _Positive
    tie_word_embeddings: bool = False

    linear_attn_config: DeltaConfig
    num_attention_heads: Size
    q_lora_rank: Size | None = None
    kv_lora_rank: Annotated[int, Meta(gt=0, le=512, multiple_of=8)]
    qk_nope_head_dim: Annotated[int, Meta(gt=0, le=2**24, multiple_of=2)]
    qk_rope_head_dim: Annotated[int, Meta(gt=0, le=64, multiple_of=8)]
    v_head_dim: Size
    mla_use_nope: bool
    mla_use_output_gate: bool = False

    first_k_dense_replace: Annotated[int, Meta(ge=0)]
    moe_layer_freq: Literal[1] = 1
    moe_intermediate_size: Size
    routed_expert_hidden_size: Size
    latent_moe_use_norm: bool
    num_experts: Size
    num_shared_experts: Size
    num_experts_per_token: Size
    num_expert_group: Literal[1] = 1
    moe_router_activation_func: Literal["sigmoid"] = "sigmoid"
    moe_renormalize: bool = True
    routed_scaling_factor: float = 1.0

    def __post_init__(self) -> None:
        delta = self.linear_attn_config
        listed = sorted(delta.kda_layers + delta.full_attn_layers)
        faults = {
            "kda_layers and full_attn_layers must together name each layer once, counting from 1": (
                len(listed) != self.num_hidden_layers or listed != list(range(1, len(listed) + 1))
            ),
            "use_full_rank_gate must be true": not delta.use_full_rank_gate,
            "tie_word_embeddings must be false": self.tie_word_embeddings,
            "mla_use_nope must be true": not self.mla_use_nope,
            "latent_moe_use_norm must be true": not self.latent_moe_use_norm,
            "moe_renormalize must be true": not self.moe_renormalize,
            "num_experts_per_token must be from 2 to num_experts": not (
                2 <= self.num_experts_per_token <= self.num_experts
            ),
        }
        if any(faults.values()):
            raise ValueError("; ".join(fault for fault, is_found in faults.items() if is_found))

    @property
    def soft_limits(self) -> tuple[float, float]:
        return self.activation_situ_beta, self.activation_situ_linear_beta

    def is_recurrent(self, layer: int) -> bool:
        return layer + 1 in self.linear_attn_config.kda_layers

    def saved_sums(self, layers: int) -> int:
        """How many sums the residual has saved after so many layers."""
        return -(-layers // self.attn_res_block_size)
