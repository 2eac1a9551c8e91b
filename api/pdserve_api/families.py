"""Lists the model families by `model_type`, with the features that the rules ask about."""

from typing import Any, Literal, NamedTuple

DEEPSEEK_V4_ENCODER = "encoding/encoding_dsv4.py"  # it is read as text, and never run
DEEPSEEK_V4_PREVIEW = "deepseek_v4_preview"  # names the chat format of the first V4 checkpoints

MTP_COUNTS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")  # keys of config.json

_USUAL_MTP_STEPS = 3
# What transformers saves of a text model alone. It keeps the MTP layer's key, but no weights.
_TEXT_ONLY = {f"{family}_text": family for family in ("qwen3_5", "qwen3_5_moe", "gemma4")}


class Traits(NamedTuple):
    """The features that a model family supports."""

    experts: bool = False  # so EP and DP attention apply
    context_parallel: bool = False
    dspark: bool = False  # its checkpoints may hold a DSpark draft
    mtp: bool = False  # or one MTP layer
    int8: bool = False  # the native kernels run all of it
    adapters: bool = True  # its attention is grouped-query, whose projections take LoRA
    fp8_cache: bool = True  # it caches keys and values, rather than latents


FAMILIES: dict[str, Traits] = {
    "llama": Traits(int8=True),
    "qwen2": Traits(int8=True),
    "qwen3": Traits(int8=True),
    "qwen3_moe": Traits(experts=True, int8=True),
    "qwen3_5": Traits(mtp=True),
    "qwen3_5_moe": Traits(experts=True, mtp=True),
    "idefics3": Traits(int8=True),
    "mistral": Traits(int8=True),
    "granitemoe": Traits(experts=True, int8=True),
    "glm4_moe": Traits(experts=True, mtp=True, int8=True),
    "minimax_m2": Traits(experts=True, int8=True),
    "gpt_oss": Traits(experts=True, int8=True),
    "gemma3": Traits(int8=True),
    "gemma3_text": Traits(int8=True),
    "gemma4": Traits(experts=True),
    "deepseek_v3": Traits(experts=True, mtp=True, adapters=False, fp8_cache=False),
    "deepseek_v32": Traits(experts=True, mtp=True, adapters=False, fp8_cache=False),
    "deepseek_v4": Traits(
        experts=True, context_parallel=True, dspark=True, mtp=True, adapters=False, fp8_cache=False
    ),
    "deepseek_v41": Traits(experts=True, context_parallel=True, dspark=True, adapters=False, fp8_cache=False),
    "glm_moe_dsa": Traits(experts=True, mtp=True, adapters=False, fp8_cache=False),
    "kimi_k2": Traits(experts=True, adapters=False, fp8_cache=False),
    "kimi_k25": Traits(experts=True, adapters=False, fp8_cache=False),
    "kimi_k3": Traits(experts=True, adapters=False, fp8_cache=False),
}


def architecture_of(config: dict[str, Any]) -> Any:
    """Returns a config's `model_type`, which for a text model that was saved alone is its family's."""
    found = config.get("model_type")
    return _TEXT_ONLY.get(found, found) if isinstance(found, str) else found


def traits_of(architecture: str) -> Traits:
    """Returns a family's features. An unknown family gets them all, so that only one rule refuses it."""
    return FAMILIES.get(architecture, Traits(*[True] * len(Traits._fields)))


def built_in_draft(config: dict[str, Any]) -> tuple[Literal["dspark", "mtp"], int] | None:
    """The method and block size of the draft that a `config.json` describes, if it can be served."""
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    if block_size := text.get("dspark_block_size"):
        return "dspark", block_size
    may_have_mtp = config["model_type"] not in _TEXT_ONLY and traits_of(config["model_type"]).mtp
    has_mtp = may_have_mtp and any(text.get(key) == 1 for key in MTP_COUNTS)
    return ("mtp", _USUAL_MTP_STEPS) if has_mtp else None


def families_with(trait: str) -> str:
    return ", ".join(name for name, traits in FAMILIES.items() if getattr(traits, trait))
