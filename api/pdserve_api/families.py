"""Lists the model families by `model_type`, with the features that the rules ask about."""

from typing import Any, Literal, NamedTuple

DEEPSEEK_V4_ENCODER = "encoding/encoding_dsv4.py"  # it is read as text, and never run
DEEPSEEK_V4_PREVIEW = "deepseek_v4_preview"  # names the chat format of the first V4 checkpoints

_USUAL_MTP_STEPS = 3


class Traits(NamedTuple):
    """The features that a model family supports."""

    experts: bool = False  # so EP and DP attention apply
    context_parallel: bool = False
    dspark: bool = False  # its checkpoints may hold a DSpark draft
    mtp: bool = False  # or one MTP layer
    int8: bool = False  # the native kernels run all of it
    quantised: bool = False  # its checkpoints may be


FAMILIES: dict[str, Traits] = {
    "llama": Traits(int8=True),
    "qwen2": Traits(int8=True),
    "qwen3": Traits(int8=True),
    "deepseek_v3": Traits(experts=True, mtp=True, quantised=True),
    "deepseek_v4": Traits(experts=True, context_parallel=True, dspark=True, mtp=True, quantised=True),
    "deepseek_v41": Traits(experts=True, context_parallel=True, dspark=True, quantised=True),
    "glm_moe_dsa": Traits(experts=True, mtp=True, quantised=True),
    "kimi_k25": Traits(experts=True, quantised=True),
    "kimi_k3": Traits(experts=True, quantised=True),
}


def traits_of(architecture: str) -> Traits:
    """Returns a family's features. An unknown family gets them all, so that only one rule refuses it."""
    return FAMILIES.get(architecture, Traits(*[True] * len(Traits._fields)))


def built_in_draft(config: dict[str, Any]) -> tuple[Literal["dspark", "mtp"], int] | None:
    """The method and block size of the draft that a `config.json` describes, if it can be served."""
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    if block_size := text.get("dspark_block_size"):
        return "dspark", block_size
    has_mtp = traits_of(config["model_type"]).mtp and text.get("num_nextn_predict_layers") == 1
    return ("mtp", _USUAL_MTP_STEPS) if has_mtp else None


def families_with(trait: str) -> str:
    return ", ".join(name for name, traits in FAMILIES.items() if getattr(traits, trait))
