"""Parses a standalone draft's `config.json`, in the speculators, DeepSpec or SpecForge format."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.models.layers.decoder_config import DecoderConfig, Size
from pdserve_worker.speculation.standalone import (
    Expected,
    SpeculatorsSection,
    Verifier,
    is_speculators_format,
    read_layers,
)

_Count = Annotated[int, Meta(ge=0)]


class Settings(Struct, frozen=True, kw_only=True):
    """The keys that all formats share."""

    block_size: Annotated[int, Meta(ge=1, le=64)]  # rows in a block, the anchor's included
    mask_token_id: _Count
    markov_rank: _Count = 256
    markov_head_type: Literal["vanilla"] | None = "vanilla"
    enable_confidence_head: bool = True
    confidence_head_with_markov: bool = True
    sample_from_anchor: bool = True
    sliding_window_non_causal: bool = False
    draft_vocab_size: Size | None = None
    target_fingerprint: str | None = None  # written by `pdserve train-draft`


class _SpeculatorsKeys(Struct):
    transformer_layer_config: dict[str, Any]
    aux_hidden_state_layer_ids: Annotated[list[int], Meta(min_length=1)]
    speculators_config: SpeculatorsSection | None = None


class _DeepSpecKeys(Struct):
    target_layer_ids: Annotated[list[int], Meta(min_length=1)]
    num_target_layers: int | None = None


class _SpecForgeSection(Struct):
    target_layer_ids: Annotated[list[int], Meta(min_length=1)]
    confidence_head_alpha: float | None = None


class _SpecForgeKeys(Struct):
    dflash_config: _SpecForgeSection
    num_target_layers: int | None = None


@dataclass(frozen=True)
class DSparkConfig:
    settings: Settings
    layers: DecoderConfig
    taps: tuple[int, ...]
    verifier: Verifier | None = None
    target_layer_count: int | None = None
    anchored_window: bool = True  # as in `AttentionStyle`

    @property
    def first_predicting_row(self) -> int:
        return 0 if self.settings.sample_from_anchor else 1

    @property
    def vocab_size(self) -> int:
        return self.settings.draft_vocab_size or self.layers.vocab_size

    @property
    def target(self) -> Expected:
        return Expected(
            hidden_size=self.layers.hidden_size,
            vocab_size=self.layers.vocab_size,
            taps=self.taps,
            verifier=self.verifier,
            layer_count=self.target_layer_count,
            fingerprint=self.settings.target_fingerprint,
            mask_token_id=self.settings.mask_token_id,
        )


def read_dspark_config(checkpoint: Checkpoint) -> DSparkConfig:
    if is_speculators_format(checkpoint, "dspark"):
        return speculators_config(checkpoint, _speculators_settings(checkpoint))
    if checkpoint.config["architectures"][0] == "DSparkDraftModel":
        return _specforge_config(checkpoint)
    deepspec = checkpoint.parse_config(_DeepSpecKeys)
    return DSparkConfig(
        checkpoint.parse_config(Settings),
        checkpoint.parse_config(DecoderConfig),
        tuple(layer + 1 for layer in deepspec.target_layer_ids),  # these name a layer's output
        target_layer_count=deepspec.num_target_layers,
    )


def speculators_config(checkpoint: Checkpoint, settings: Settings) -> DSparkConfig:
    keys = checkpoint.parse_config(_SpeculatorsKeys)
    return DSparkConfig(
        settings,
        read_layers(checkpoint, keys.transformer_layer_config),
        tuple(keys.aux_hidden_state_layer_ids),
        keys.speculators_config.verifier if keys.speculators_config else None,
    )


def _specforge_config(checkpoint: Checkpoint) -> DSparkConfig:
    """SpecForge adds the two heads to its DFlash draft, and has neither unless the config asks."""
    config, keys = checkpoint.config, checkpoint.parse_config(_SpecForgeKeys)
    defaults = {
        "markov_rank": 0,
        "enable_confidence_head": bool(keys.dflash_config.confidence_head_alpha),
        "confidence_head_with_markov": False,
    }
    return DSparkConfig(
        checkpoint.parse_config(Settings, defaults | config | config["dflash_config"]),
        read_layers(checkpoint, config),
        tuple(layer + 1 for layer in keys.dflash_config.target_layer_ids),
        target_layer_count=keys.num_target_layers,
        anchored_window=False,
    )


def _speculators_settings(checkpoint: Checkpoint) -> Settings:
    """Drafts from before `sample_from_anchor` propose one token less than their block has rows."""
    speculation = checkpoint.parse_config(_SpeculatorsKeys).speculators_config
    settings = checkpoint.parse_config(Settings)
    if speculation is None or "sample_from_anchor" in checkpoint.config:
        return settings
    counts = [method.speculative_tokens for method in speculation.proposal_methods[:1]]
    return structs.replace(settings, sample_from_anchor=counts == [settings.block_size])
