"""Reads the text model's section of `config.json` as transformers does, whatever the family."""

from collections.abc import Mapping
from typing import Any, TypeVar

from msgspec import Struct

from pdserve_worker.checkpoint.reader import Checkpoint

Config = TypeVar("Config")

_ALSO_AT_THE_TOP = ("partial_rotary_factor", "original_max_position_embeddings")


class _EveryFamily(Struct, frozen=True, kw_only=True):
    """The keys that transformers applies to any model."""

    is_causal: bool = True
    per_layer_config: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if not self.is_causal:
            raise ValueError("is_causal must be true")
        if self.per_layer_config:
            raise ValueError("per_layer_config must be empty")
        for key in ("rope_scaling", "rope_parameters"):
            if any(isinstance(value, dict) for value in (getattr(self, key) or {}).values()):
                raise ValueError(f"{key} must be the same for all types of layer")


def read_model_config(
    checkpoint: Checkpoint, kind: type[Config], defaults: Mapping[str, Mapping[str, object]] = {}
) -> Config:
    """`defaults` holds, by `model_type`, transformers' values for absent keys where `kind` has others.

    All rotary settings end up under the key that holds them: `rope_scaling`, or else `rope_parameters`.
    """
    section = checkpoint.text_config
    common = checkpoint.parse_config(_EveryFamily, section)
    assert isinstance(section, dict)
    key = "rope_scaling" if common.rope_scaling else "rope_parameters"
    rotary = dict(getattr(common, key) or {})
    rotary |= {name: section[name] for name in _ALSO_AT_THE_TOP if section.get(name) is not None}
    section = {**defaults.get(str(section["model_type"]), {}), **section}
    return checkpoint.parse_config(
        kind, section | {"rope_scaling": None, "rope_parameters": None, key: rotary}
    )
