"""Parses the text model's section of `config.json`, and says what each layer has."""

import math
from typing import Annotated, Literal

from msgspec import Meta, Struct
from torch import Tensor

from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.models.layers.decoder_config import Size
from pdserve_worker.models.layers.model_config import read_model_config
from pdserve_worker.models.layers.rotary import RotaryConfig, rotary_table

_Count = Annotated[int, Meta(ge=0, le=2**24)]
_Positive = Annotated[float, Meta(gt=0)]

_DEFAULTS = {family: {"n_group": 8, "topk_group": 4} for family in ("deepseek_v3", "kimi_k2", "kimi_k25")}
_DEFAULTS["deepseek_v32"] = _DEFAULTS["deepseek_v3"] | {"index_n_heads": 64}


class MlaConfig(Struct, frozen=True, kw_only=True):
    model_type: Literal["deepseek_v3", "deepseek_v32", "kimi_k2", "kimi_k25", "glm_moe_dsa"]
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    max_position_embeddings: Size
    rms_norm_eps: _Positive
    hidden_act: Literal["silu"] = "silu"
    attention_bias: bool = False
    tie_word_embeddings: bool = False

    num_attention_heads: Size
    q_lora_rank: Size | None
    kv_lora_rank: Annotated[int, Meta(gt=0, le=512, multiple_of=8)]
    qk_nope_head_dim: Size
    qk_rope_head_dim: Annotated[int, Meta(gt=0, le=64, multiple_of=8)]
    v_head_dim: Size
    rope_interleave: bool = True
    rope_theta: _Positive = 10_000.0
    rope_scaling: RotaryConfig | None = None
    rope_parameters: RotaryConfig | None = None

    index_n_heads: Size = 32
    index_head_dim: Annotated[int, Meta(gt=0, le=256, multiple_of=16)] = 128
    index_topk: Annotated[int, Meta(gt=0, le=4096)] = 2048
    indexer_rope_interleave: bool = True
    # Three ways to say which layers have an indexer, in order of precedence.
    indexer_types: tuple[Literal["full", "shared"], ...] | None = None
    index_topk_pattern: Annotated[str, Meta(pattern=r"\A[FS]+\Z")] | None = None
    index_topk_freq: Size = 1
    index_skip_topk_offset: _Count = 2

    first_k_dense_replace: _Count
    mlp_layer_types: tuple[Literal["dense", "sparse"], ...] | None = None
    moe_layer_freq: Literal[1] = 1
    moe_intermediate_size: Size
    n_routed_experts: Size
    num_experts: Size | None = None  # transformers lets these two override it
    num_local_experts: Size | None = None
    n_shared_experts: Size = 1
    num_experts_per_tok: Size
    n_group: Size = 1
    topk_group: Size = 1
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 2.5

    num_nextn_predict_layers: _Count = 0
    index_share_for_mtp_iteration: bool = False

    def __post_init__(self) -> None:
        by_layer = (self.indexer_types, self.index_topk_pattern, self.mlp_layer_types)
        group_size, left_over = divmod(self.n_routed_experts, self.n_group)
        if any(each is not None and len(each) < self.num_hidden_layers for each in by_layer):
            raise ValueError(
                "indexer_types, index_topk_pattern and mlp_layer_types must have an entry for each layer"
            )
        faults = {
            "attention_bias must be false": self.attention_bias,
            "tie_word_embeddings must be false": self.tie_word_embeddings,
            "num_experts and num_local_experts must equal n_routed_experts": (
                {self.num_experts, self.num_local_experts} - {None, self.n_routed_experts}
            ),
            "norm_topk_prob must be true": not self.norm_topk_prob,
            "rope_interleave must be true": not self.rope_interleave,
            "indexer_rope_interleave must be true": self.model_type == "glm_moe_dsa"
            and not self.indexer_rope_interleave,
            "index_head_dim must be at least qk_rope_head_dim": self.index_head_dim < self.qk_rope_head_dim,
            "qk_nope_head_dim must be even": self.qk_nope_head_dim % 2,
            "the first layer must have an indexer": self.shares_index(0),
            "n_group must divide n_routed_experts into groups of at least 2": left_over or group_size < 2,
            "topk_group must be at most n_group, and those groups must hold num_experts_per_tok": (
                self.topk_group > self.n_group or self.topk_group * group_size < self.num_experts_per_tok
            ),
        }
        if any(faults.values()):
            raise ValueError("; ".join(fault for fault, is_found in faults.items() if is_found))

    @property
    def is_sparse(self) -> bool:
        return self.model_type in ("deepseek_v32", "glm_moe_dsa")

    def has_indexer(self, layer: int) -> bool:
        return self.is_sparse and not self.shares_index(layer)

    def shares_index(self, layer: int) -> bool:
        """Whether it attends to what the nearest indexer before it chose. An MTP layer never does."""
        if self.model_type != "glm_moe_dsa" or layer >= self.num_hidden_layers:
            return False
        if listed := self.indexer_types or self.index_topk_pattern:
            return listed[layer] in ("shared", "S")
        return max(layer - self.index_skip_topk_offset + 1, 0) % self.index_topk_freq != 0

    def has_experts(self, layer: int) -> bool:
        if self.mlp_layer_types and layer < self.num_hidden_layers:
            return self.mlp_layer_types[layer] == "sparse"
        return layer >= min(self.first_k_dense_replace, self.num_hidden_layers)

    @property
    def attention_scale(self) -> float:
        """YaRN's correction is on the whole score, not on the rotated values alone."""
        rotary = self._rotary
        growth = 0.1 * math.log(max(rotary.factor, 1)) if rotary.scheme != "default" else 0.0
        correction = 1 + growth * (rotary.mscale_all_dim or 0.0)
        return correction**2 / math.sqrt(self.qk_nope_head_dim + self.qk_rope_head_dim)

    def rotary_table(self, positions: int) -> Tensor:
        return rotary_table(
            self._rotary,
            theta=self._rotary.rope_theta or self.rope_theta,
            width=self.qk_rope_head_dim,
            trained=self._rotary.original_max_position_embeddings or self.max_position_embeddings,
            positions=positions,
        )

    @property
    def _rotary(self) -> RotaryConfig:
        return self.rope_scaling or self.rope_parameters or RotaryConfig()


def read_config(checkpoint: Checkpoint) -> MlaConfig:
    return read_model_config(checkpoint, MlaConfig, _DEFAULTS)
