"""What all drafts with a checkpoint of their own have in common: their target, layers and vocabulary."""

from dataclasses import dataclass
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from pdserve_api.errors import UserError
from pdserve_kernels.interface import Matrix
from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.models.layers.decoder_config import DecoderConfig
from pdserve_worker.models.layers.weights import Weights
from pdserve_worker.speculation.interface import Target

_METHODS = {
    "Qwen3DSparkModel": "dspark",
    "DSparkDraftModel": "dspark",
    "DFlashDraftModel": "dflash",
    "LlamaForCausalLMEagle3": "eagle3",
}


class Verifier(Struct, frozen=True):
    name_or_path: str | None = None
    architectures: list[str] = []


class _Method(Struct):
    speculative_tokens: int | None = None


class SpeculatorsSection(Struct):
    """The `speculators_config` of a draft in the speculators format."""

    verifier: Verifier
    proposal_methods: list[_Method] = []


@dataclass(frozen=True, kw_only=True)
class Expected:
    """What a draft's config says of its target."""

    hidden_size: int
    vocab_size: int
    taps: tuple[int, ...]
    verifier: Verifier | None = None
    layer_count: int | None = None
    fingerprint: str | None = None
    mask_token_id: int = 0


def is_speculators_format(checkpoint: Checkpoint, method: str) -> bool:
    """Refuses a draft of another method. Otherwise it is in that format, or in its architecture's own."""
    config, names = checkpoint.config, checkpoint.config.get("architectures")
    name = str(names[0]) if isinstance(names, list) and names else ""
    found = config.get("speculators_model_type") or _METHODS.get(name)
    if found == method:
        return "speculators_model_type" in config
    if found in _METHODS.values():
        raise UserError(f"speculative.method is {method}, but the draft in {checkpoint.folder} needs {found}")
    wanted = " or ".join(name for name, its_method in _METHODS.items() if its_method == method)
    raise UserError(
        f"{checkpoint.folder} is no {method} draft: its config.json has neither "
        f'speculators_model_type "{method}" nor the architecture {wanted}'
    )


def read_layers(checkpoint: Checkpoint, section: dict[str, Any]) -> DecoderConfig:
    """Of a rotary table for each type of layer, speculators trains all layers with the sliding one."""
    rotary = section.get("rope_parameters")
    if isinstance(rotary, dict) and "sliding_attention" in rotary:
        section = section | {"rope_parameters": rotary["sliding_attention"]}
    return checkpoint.parse_config(DecoderConfig, section)


def check_target(checkpoint: Checkpoint, expected: Expected, target: Target) -> None:
    model, verifier = target.model, expected.verifier or Verifier()
    architectures = target.checkpoint.config.get("architectures") or ()
    pairs: list[tuple[str, Any, Any]] = [
        ("hidden size", expected.hidden_size, model.hidden_size),
        ("vocabulary size", expected.vocab_size, model.vocab_size),
        ("layer count", expected.layer_count, model.layer_count),
        ("architecture", ", ".join(verifier.architectures), ", ".join(architectures)),
    ]
    mismatches = [
        f"it expects {what} {wanted}, but the model has {found}"
        for what, wanted, found in pairs
        if wanted and found and wanted != found
    ]
    recorded, own = expected.fingerprint, target.checkpoint.tensor_fingerprint
    if recorded and own and not target.checkpoint.has_fingerprint(recorded):
        mismatches.append(f"it expects weights fingerprint {recorded}, but the model has {own}")
    if not all(0 <= tap <= model.layer_count for tap in expected.taps):
        mismatches.append(f"it taps layers {list(expected.taps)}, but the model has {model.layer_count}")
    if expected.mask_token_id >= model.vocab_size:
        mismatches.append(f"its mask token {expected.mask_token_id} is not in the vocabulary")
    if mismatches:
        named = f" ({verifier.name_or_path})" if verifier.name_or_path else ""
        raise UserError(
            f"the draft in {checkpoint.folder} was made for another model{named}: {'; '.join(mismatches)}"
        )


def load_embedding(weights: Weights, target: Matrix, hidden: int) -> Matrix:
    """Returns the draft's own embedding, or else the target's."""
    if weights.has("embed_tokens") or hidden != target.inputs:
        return weights.vocabulary("embed_tokens", target.outputs, hidden)
    return target


def load_head(weights: Weights, target: Matrix, tokens: int, hidden: int) -> tuple[Matrix, Tensor | None]:
    """Returns the draft's own head, or else the target's, and the target's id for each column if reduced."""
    ids = _token_ids(weights, tokens, target.outputs) if tokens != target.outputs else None
    is_own = ids is not None or hidden != target.inputs or weights.has("lm_head")
    return weights.vocabulary("lm_head", tokens, hidden) if is_own else target, ids


def _token_ids(weights: Weights, tokens: int, whole: int) -> Tensor:
    checkpoint = weights.checkpoint
    ids = torch.arange(tokens) + checkpoint.tensor("d2t", tokens).long()
    if not ids.is_meta and not torch.equal(ids, checkpoint.tensor("t2d", whole).nonzero().flatten()):
        raise UserError(f"the draft in {checkpoint.folder} is damaged: d2t and t2d name different tokens")
    return ids.to(weights.ops.device, torch.int32)
