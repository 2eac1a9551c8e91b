"""Parses the text model's section of `config.json`, and plans each layer."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta, Struct, structs
from torch import Tensor

from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.models.layers.decoder_config import Size
from pdserve_worker.models.layers.model_config import read_model_config
from pdserve_worker.models.layers.rotary import RotaryConfig, rotary_table

_Count = Annotated[int, Meta(ge=0, le=2**24)]
_Few = Annotated[int, Meta(gt=0, le=64)]
_Positive = Annotated[float, Meta(gt=0)]

_V4_INDEXED_RATIO = 4  # V4's configs leave it unsaid that these layers overlap their groups, and index them
_DEFAULTS = {"deepseek_v4": {"num_hash_layers": 3}}
_LAYER_TYPES = {0: "sliding_attention", 4: "compressed_sparse_attention", 128: "heavily_compressed_attention"}


@dataclass(frozen=True, kw_only=True)
class LayerPlan:
    index: int
    experts: int
    active_experts: int
    ratio: int = 0  # 0 attends to the window alone
    compresses: bool = False  # or else it reads the entries of the nearest layer that does
    overlaps: bool = False
    indexes: bool = False  # or else it reuses the nearest choice, or reads every entry if there is none
    nominates: bool = False
    uses_candidates: bool = False
    routes_by_token: bool = False
    is_draft: bool = False
    is_block: bool = False  # its rows see each other, and are not kept


class _Rotary(RotaryConfig, frozen=True, kw_only=True):
    """Here the rotated share of a head follows from `qk_rope_head_dim`."""

    def __post_init__(self) -> None:
        if self.attention_factor not in (None, 1):
            raise ValueError("attention_factor must be 1")
        if self.scheme != "default" and not self.factor:
            raise ValueError(f"{self.scheme} scaling needs a factor")


class DeepSeekConfig(Struct, frozen=True, kw_only=True):
    model_type: Literal["deepseek_v4", "deepseek_v41"]
    vocab_size: Size
    hidden_size: Size
    num_hidden_layers: Size
    max_position_embeddings: Size
    rms_norm_eps: _Positive
    hidden_act: Literal["silu"] = "silu"
    attention_bias: bool = False
    tie_word_embeddings: bool = False

    num_attention_heads: Size
    num_key_value_heads: Literal[1] = 1
    head_dim: Size
    qk_rope_head_dim: Size
    q_lora_rank: Size
    o_lora_rank: Size
    o_groups: Size
    sliding_window: Size
    rope_theta: _Positive
    compress_rope_theta: _Positive
    rope_scaling: _Rotary | None = None
    rope_parameters: _Rotary | None = None

    compress_ratios: tuple[Annotated[int, Meta(ge=0, le=4096)], ...]  # the draft's layers may follow
    kv_source_layer_ids: tuple[_Count, ...] = ()
    index_source_layer_ids: tuple[_Count, ...] = ()
    index_n_heads: Size
    index_head_dim: Size
    index_topk: Annotated[int, Meta(gt=0, le=4096)]
    candidate_source_layer_id: int | None = None
    candidate_topk_blocks: Annotated[int, Meta(ge=0, le=4096)] = 0
    candidate_block_size: Annotated[int, Meta(ge=0, le=128)] = 0

    hc_mult: _Few
    hc_sinkhorn_iters: Annotated[int, Meta(gt=0, le=1000)]
    hc_eps: _Positive

    moe_intermediate_size: Size
    n_routed_experts: Size
    n_shared_experts: Literal[1] = 1
    num_experts_per_tok: Size
    num_hash_layers: _Count = 0
    scoring_func: Literal["sqrtsoftplus"] = "sqrtsoftplus"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1.5
    swiglu_limit: Annotated[float, Meta(ge=0)] = 10.0  # 0 is no limit

    engram_layer_ids: tuple[_Count, ...] = ()
    engram_num_embeddings: tuple[Annotated[int, Meta(gt=0, le=2**40)], ...] = ()
    engram_max_ngram_size: Annotated[int, Meta(ge=2, le=16)] = 4
    engram_vocab_size: Annotated[int, Meta(ge=2, le=2**31)] = 2
    engram_n_heads: _Few = 8
    engram_head_dim: Size = 256
    engram_pad_token_id: _Count = 2
    engram_compressed_vocab_size: Size = 1

    num_nextn_predict_layers: _Count = 0
    dspark_block_size: Annotated[int, Meta(ge=0, le=64)] = 0
    dspark_noise_token_id: _Count = 0
    dspark_target_layer_ids: tuple[_Count, ...] = ()
    dspark_markov_rank: Size = 256
    dspark_n_routed_experts: _Count = 0
    dspark_num_experts_per_tok: _Count = 0

    # transformers' own names for some of the above. There they take precedence, so they must agree.
    partial_rotary_factor: float | None = None
    layer_types: tuple[str, ...] | None = None
    mlp_layer_types: tuple[str, ...] | None = None
    compress_rates: dict[str, int] = {}
    compress_rate_csa: Literal[4] = 4
    compress_rate_hca: Literal[128] = 128
    mlp_bias: bool = False

    def __post_init__(self) -> None:
        layers, rotated = self.num_hidden_layers, self.qk_rope_head_dim
        tokens = (self.engram_pad_token_id, self.dspark_noise_token_id)
        requirements = {
            "attention_bias and tie_word_embeddings must be false": not (
                self.attention_bias or self.tie_word_embeddings
            ),
            "mlp_bias must be false": not self.mlp_bias,
            "norm_topk_prob must be true": self.norm_topk_prob,
            "compress_ratios must have an entry for each layer": len(self.compress_ratios) >= layers,
            "o_groups must divide num_attention_heads": self.num_attention_heads % self.o_groups == 0,
            "head_dim and index_head_dim must be multiples of 32": not (
                self.head_dim % 32 or self.index_head_dim % 32
            ),
            "qk_rope_head_dim must be a multiple of 4, below head_dim and at most index_head_dim": (
                rotated % 4 == 0 and rotated < self.head_dim and rotated <= self.index_head_dim
            ),
            "engram_num_embeddings must have an entry for each of engram_layer_ids": (
                len(self.engram_num_embeddings) >= len(self.engram_layer_ids)
            ),
            "engram_layer_ids and dspark_target_layer_ids must name layers": all(
                layer < layers for layer in self.engram_layer_ids + self.dspark_target_layer_ids
            ),
            "engram_pad_token_id and dspark_noise_token_id must be in the vocabulary": (
                max(tokens) < self.vocab_size
            ),
        }
        if broken := [requirement for requirement, is_met in requirements.items() if not is_met]:
            raise ValueError("; ".join(broken))
        plans = self.layer_plans()
        self._check_other_names(plans)
        if not all(2 <= plan.active_experts <= plan.experts for plan in plans + self.draft_plans()):
            raise ValueError("num_experts_per_tok must be from 2 to the number of experts")
        if self.is_v41:
            self._check_sharing(plans)

    @property
    def is_v41(self) -> bool:
        return self.model_type == "deepseek_v41"

    def layer_plans(self) -> list[LayerPlan]:
        return [self._plan(index) for index in range(self.num_hidden_layers)]

    def stage_starts(self) -> list[int]:
        """The layers from which on none reads a cache, selection or candidates of an earlier one."""
        source, earliest = 0, []
        for plan in self.layer_plans():
            source = plan.index if plan.compresses else source
            nominator = self.candidate_source_layer_id if plan.uses_candidates else None
            earliest.append(
                min(source if plan.ratio else plan.index, plan.index if nominator is None else nominator)
            )
        return [index for index in range(len(earliest)) if min(earliest[index:]) == index]

    def draft_plans(self) -> list[LayerPlan]:
        # V4's `num_nextn_predict_layers` stays 1, from its MTP layer.
        count = self.num_nextn_predict_layers if self.is_v41 else len(self.dspark_target_layer_ids)
        return [
            LayerPlan(
                index=index,
                experts=self.dspark_n_routed_experts or self.n_routed_experts,
                active_experts=self.dspark_num_experts_per_tok or self.num_experts_per_tok,
                is_draft=True,
                is_block=True,
            )
            for index in range(count if self.dspark_block_size and self.dspark_target_layer_ids else 0)
        ]

    def mtp_plan(self) -> LayerPlan:
        return LayerPlan(
            index=self.num_hidden_layers,
            experts=self.n_routed_experts,
            active_experts=self.num_experts_per_tok,
            is_draft=True,
        )

    def rotary_table(self, positions: int, *, compressed: bool) -> Tensor:
        """Only layers with a ratio stretch their frequencies, and none scales its magnitudes."""
        scaling = (compressed and (self.rope_scaling or self.rope_parameters)) or RotaryConfig()
        return rotary_table(
            structs.replace(scaling, attention_factor=1.0),
            theta=self.compress_rope_theta if compressed else self.rope_theta,
            width=self.qk_rope_head_dim,
            trained=scaling.original_max_position_embeddings or self.max_position_embeddings,
            positions=positions,
        )

    def _plan(self, index: int) -> LayerPlan:
        ratio, nominator = self.compress_ratios[index], self.candidate_source_layer_id
        overlaps = not self.is_v41 and ratio == _V4_INDEXED_RATIO
        indexes = index in self.index_source_layer_ids if self.is_v41 else overlaps
        return LayerPlan(
            index=index,
            experts=self.n_routed_experts,
            active_experts=self.num_experts_per_tok,
            ratio=ratio,
            compresses=index in self.kv_source_layer_ids if self.is_v41 else ratio > 0,
            overlaps=overlaps,
            indexes=indexes,
            nominates=self.is_v41 and index == nominator,
            uses_candidates=self.is_v41 and indexes and nominator is not None and 0 <= nominator < index,
            routes_by_token=index < self.num_hash_layers,
        )

    def _check_other_names(self, plans: list[LayerPlan]) -> None:
        share, count = self.partial_rotary_factor, len(plans)
        if share is not None and int(self.head_dim * share) != self.qk_rope_head_dim:
            raise ValueError("partial_rotary_factor must agree with qk_rope_head_dim")
        if self.is_v41:
            return
        if self.layer_types and self.layer_types[:count] != tuple(_LAYER_TYPES.get(p.ratio) for p in plans):
            raise ValueError("layer_types must agree with compress_ratios")
        if any(_LAYER_TYPES.get(ratio) != kind for kind, ratio in self.compress_rates.items()):
            raise ValueError("compress_rates must be 4 and 128; give other ratios in compress_ratios")
        kinds = tuple("hash_moe" if plan.routes_by_token else "moe" for plan in plans)
        if self.mlp_layer_types and self.mlp_layer_types[:count] != kinds:
            raise ValueError("mlp_layer_types must agree with num_hash_layers")

    def _check_sharing(self, plans: list[LayerPlan]) -> None:
        compressed = indexed = nominated = 0  # the ratio of the latest source of each kind
        for plan in plans:
            compressed = plan.ratio if plan.compresses else compressed
            indexed = plan.ratio if plan.indexes else indexed
            nominated = plan.ratio if plan.nominates else nominated
            if (plan.compresses or plan.indexes or plan.nominates) and not (plan.ratio and plan.indexes):
                raise ValueError(f"layer {plan.index} is a source, so it needs a ratio and an indexer")
            sources = {compressed, indexed, nominated if plan.uses_candidates else plan.ratio}
            if plan.ratio and sources != {plan.ratio}:
                raise ValueError(f"layer {plan.index} has ratio {plan.ratio}, but its nearest sources do not")
        if nominated and not (self.candidate_topk_blocks and self.candidate_block_size):
            raise ValueError("candidate_topk_blocks and candidate_block_size must be positive")


def read_config(checkpoint: Checkpoint) -> DeepSeekConfig:
    """V4.1 nests its text model beside a vision tower, which is never loaded."""
    return read_model_config(checkpoint, DeepSeekConfig, _DEFAULTS)
