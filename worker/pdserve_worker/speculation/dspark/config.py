"""Parses a standalone draft's `config.json`, in the speculators or the DeepSpec format."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

from pdserve_api.errors import UserError
from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.models.layers.decoder_config import DecoderConfig, Size
from pdserve_worker.speculation.interface import Target

_Count = Annotated[int, Meta(ge=0)]


class Settings(Struct, frozen=True, kw_only=True):
    """The keys that both formats share."""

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


class _Verifier(Struct):
    name_or_path: str | None = None
    architectures: list[str] = []


class _Method(Struct):
    speculative_tokens: int | None = None


class _Speculation(Struct):
    verifier: _Verifier
    proposal_methods: list[_Method] = []


class _SpeculatorsKeys(Struct):
    transformer_layer_config: DecoderConfig
    aux_hidden_state_layer_ids: Annotated[list[int], Meta(min_length=1)]
    speculators_config: _Speculation | None = None


class _DeepSpecKeys(Struct):
    target_layer_ids: Annotated[list[int], Meta(min_length=1)]
    num_target_layers: int | None = None


@dataclass(frozen=True)
class DSparkConfig:
    settings: Settings
    layers: DecoderConfig
    taps: tuple[int, ...]
    target_name: str | None = None
    target_architectures: tuple[str, ...] = ()
    target_layer_count: int | None = None

    @property
    def first_predicting_row(self) -> int:
        return 0 if self.settings.sample_from_anchor else 1

    @property
    def vocab_size(self) -> int:
        return self.settings.draft_vocab_size or self.layers.vocab_size


def read_dspark_config(checkpoint: Checkpoint) -> DSparkConfig:
    if checkpoint.config.get("speculators_model_type") == "dspark":
        keys = checkpoint.parse_config(_SpeculatorsKeys)
        verifier = keys.speculators_config.verifier if keys.speculators_config else _Verifier()
        return DSparkConfig(
            _speculators_settings(checkpoint, keys.speculators_config),
            keys.transformer_layer_config,
            tuple(keys.aux_hidden_state_layer_ids),
            target_name=verifier.name_or_path,
            target_architectures=tuple(verifier.architectures),
        )
    if checkpoint.config.get("architectures") == ["Qwen3DSparkModel"]:
        deepspec = checkpoint.parse_config(_DeepSpecKeys)
        return DSparkConfig(
            checkpoint.parse_config(Settings),
            checkpoint.parse_config(DecoderConfig),
            tuple(layer + 1 for layer in deepspec.target_layer_ids),  # these name a layer's output
            target_layer_count=deepspec.num_target_layers,
        )
    raise UserError(
        f"{checkpoint.folder} is not a DSpark draft: its config.json has neither "
        'speculators_model_type "dspark" nor the architecture Qwen3DSparkModel'
    )


def _speculators_settings(checkpoint: Checkpoint, speculation: _Speculation | None) -> Settings:
    """Drafts from before `sample_from_anchor` propose one token less than their block has rows."""
    settings = checkpoint.parse_config(Settings)
    if speculation is None or "sample_from_anchor" in checkpoint.config:
        return settings
    counts = [method.speculative_tokens for method in speculation.proposal_methods[:1]]
    return structs.replace(settings, sample_from_anchor=counts == [settings.block_size])


def target_mismatches(config: DSparkConfig, target: Target) -> list[str]:
    model = target.model
    architectures = tuple(target.checkpoint.config.get("architectures") or ())
    expectations: list[tuple[str, Any, Any]] = [
        ("hidden size", config.layers.hidden_size, model.hidden_size),
        ("vocabulary size", config.layers.vocab_size, model.vocab_size),
        ("layer count", config.target_layer_count, model.layer_count),
        ("architecture", ", ".join(config.target_architectures), ", ".join(architectures)),
    ]
    mismatches = [
        f"it expects {what} {expected}, but the model has {found}"
        for what, expected, found in expectations
        if expected and found and expected != found
    ]
    recorded, own = config.settings.target_fingerprint, target.checkpoint.tensor_fingerprint
    if recorded and own and not target.checkpoint.has_fingerprint(recorded):
        mismatches.append(f"it expects weights fingerprint {recorded}, but the model has {own}")
    if not all(0 <= tap <= model.layer_count for tap in config.taps):
        mismatches.append(f"it taps layers {list(config.taps)}, but the model has {model.layer_count}")
    if config.settings.mask_token_id >= model.vocab_size:
        mismatches.append(f"its mask token {config.settings.mask_token_id} is not in the vocabulary")
    return mismatches
