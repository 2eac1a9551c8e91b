"""Parses an EAGLE-3 draft's `config.json`, in the speculators or the SpecForge format."""

from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta, Struct, structs

from pdserve_api.errors import UserError
from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.models.layers.decoder_config import DecoderConfig, Size
from pdserve_worker.speculation.standalone import (
    Expected,
    SpeculatorsSection,
    is_speculators_format,
    read_layers,
)

_LAYER_TYPES = ("llama", "qwen3")
_ANY_TARGET = "LlamaForCausalLM"  # speculators 0.3 records this, whatever model it trains a draft for


class Settings(Struct, frozen=True, kw_only=True):
    """The keys that both formats share."""

    draft_vocab_size: Size | None = None
    target_hidden_size: Size | None = None
    norm_before_residual: bool = False  # the first layer's residual is its normalised state
    norm_before_fc: bool = False  # one norm of all taps together
    fc_norm: bool = False  # or one of each
    norm_output: bool = False  # the next step gets the normalised state


class _Taps(Struct, kw_only=True):
    eagle_aux_hidden_state_layer_ids: Annotated[list[int], Meta(max_length=64)] | None = None


class _SpeculatorsKeys(_Taps, kw_only=True):
    transformer_layer_config: dict[str, Any]
    speculators_config: SpeculatorsSection | None = None


class _SpecForgeKeys(Struct):
    eagle_config: _Taps | None = None


@dataclass(frozen=True)
class Eagle3Config:
    settings: Settings
    layers: DecoderConfig
    first_layer: str  # its module
    target: Expected


def read_eagle3_config(checkpoint: Checkpoint, target_layers: int) -> Eagle3Config:
    if is_speculators_format(checkpoint, "eagle3"):
        keys, first_layer = checkpoint.parse_config(_SpeculatorsKeys), "layers.0"
        layers = read_layers(checkpoint, keys.transformer_layer_config)
        taps = keys.eagle_aux_hidden_state_layer_ids
        verifier = keys.speculators_config.verifier if keys.speculators_config else None
        if verifier and verifier.architectures == [_ANY_TARGET]:
            verifier = structs.replace(verifier, architectures=[])
    else:
        section, first_layer, verifier = (
            checkpoint.parse_config(_SpecForgeKeys).eagle_config,
            "midlayer",
            None,
        )
        layers = structs.replace(read_layers(checkpoint, checkpoint.config), sliding_window=None)
        outputs = section.eagle_aux_hidden_state_layer_ids if section else None
        taps = [layer + 1 for layer in outputs or ()]
    if layers.model_type not in _LAYER_TYPES:
        raise UserError(
            f"{checkpoint.folder / 'config.json'} is not supported: its layers are {layers.model_type!r}, "
            f"and not {' or '.join(_LAYER_TYPES)}"
        )
    settings = checkpoint.parse_config(Settings)
    expected = Expected(
        hidden_size=settings.target_hidden_size or layers.hidden_size,
        vocab_size=layers.vocab_size,
        taps=tuple(taps or (2, target_layers // 2, target_layers - 3)),
        verifier=verifier,
    )
    return Eagle3Config(settings, layers, first_layer, expected)
