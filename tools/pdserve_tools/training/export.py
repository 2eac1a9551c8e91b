"""Writes a draft in the format of the speculators package."""

import json
from typing import Any

import msgspec

from pdserve_tools.training.evaluation import Calibration
from pdserve_tools.training.files import tensor_bytes
from pdserve_tools.training.model import DraftModel
from pdserve_tools.training.output import Output
from pdserve_tools.training.target import TargetWeights

_FORMAT_VERSION = "0.9.0"


def export_draft(output: Output, model: DraftModel, target: TargetWeights, calibration: Calibration) -> None:
    tensors = model.tensors(calibration.slope, calibration.offset)
    rounded = {name: each.bfloat16() if each.is_floating_point() else each for name, each in tensors.items()}
    output.write(f"{json.dumps(_config(model, target), indent=2)}\n".encode(), tensor_bytes(rounded))


def _config(model: DraftModel, target: TargetWeights) -> dict[str, Any]:
    layers = {name: value for name, value in msgspec.to_builtins(model.config).items() if value is not None}
    del layers["mlp_bias"]  # Qwen3 has no such key
    layers["rope_parameters"] = {"rope_type": "default", "rope_theta": layers.pop("rope_theta")}
    return {
        "architectures": ["DSparkDraftModel"],
        "speculators_model_type": "dspark",
        "speculators_version": _FORMAT_VERSION,
        "speculators_config": {
            "algorithm": "dspark",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": model.shape.block_size}],
            "verifier": {
                "name_or_path": target.name,
                "architectures": target.checkpoint.config.get("architectures") or [],
            },
        },
        "target_fingerprint": target.checkpoint.tensor_fingerprint,
        "dtype": "bfloat16",
        "aux_hidden_state_layer_ids": target.taps,
        "block_size": model.shape.block_size,
        "sample_from_anchor": True,
        "sliding_window_non_causal": False,
        "mask_token_id": model.spaces.mask_token_id,
        "draft_vocab_size": model.shape.vocabulary,
        "markov_rank": model.shape.markov_rank,
        "markov_head_type": "vanilla",
        "enable_confidence_head": True,
        "confidence_head_with_markov": True,
        "transformer_layer_config": layers,
    }
