"""Parses a DFlash draft's `config.json`. The draft runs as DSpark does, without its two extra heads."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from pdserve_api.errors import UserError
from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.speculation.dspark.config import DSparkConfig, Settings, speculators_config
from pdserve_worker.speculation.standalone import is_speculators_format, read_layers

_DEFAULTS = {"sample_from_anchor": False}
_NO_HEADS: dict[str, Any] = {"markov_rank": 0, "enable_confidence_head": False}


class _Section(Struct):
    target_layer_ids: Annotated[list[int], Meta(min_length=1)] | None = None
    projector_type: None = None  # it marks the draft of another method


class _SpecForgeKeys(Struct):
    dflash_config: _Section
    num_target_layers: int | None = None


def read_dflash_config(checkpoint: Checkpoint) -> DSparkConfig:
    config = checkpoint.config
    if is_speculators_format(checkpoint, "dflash"):
        return speculators_config(
            checkpoint, checkpoint.parse_config(Settings, _DEFAULTS | config | _NO_HEADS)
        )
    keys, layers = checkpoint.parse_config(_SpecForgeKeys), read_layers(checkpoint, config)
    settings = checkpoint.parse_config(Settings, config | config["dflash_config"] | _DEFAULTS | _NO_HEADS)
    outputs = keys.dflash_config.target_layer_ids or _spread(checkpoint, keys, layers.num_hidden_layers)
    return DSparkConfig(
        settings,
        layers,
        tuple(layer + 1 for layer in outputs),
        target_layer_count=keys.num_target_layers,
        anchored_window=False,
    )


def _spread(checkpoint: Checkpoint, keys: _SpecForgeKeys, count: int) -> list[int]:
    """SpecForge's default: one for each draft layer, from the target's second to its third from the end."""
    if (depth := keys.num_target_layers) is None:
        raise UserError(f"{checkpoint.folder / 'config.json'} has no target_layer_ids or num_target_layers")
    if count == 1:
        return [depth // 2]
    return [round(1 + index * (depth - 4) / (count - 1)) for index in range(count)]
