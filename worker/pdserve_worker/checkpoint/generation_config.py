"""Reads a checkpoint's sampling defaults and stop tokens, and refuses settings that are not computed."""

from pathlib import Path
from typing import Any

import msgspec

from pdserve_api.errors import UserError
from pdserve_api.hub import read_json
from pdserve_api.wire import GenerationDefaults
from pdserve_worker.checkpoint.small_files import optional_json
from pdserve_worker.checkpoint.tokenizer import LoadedTokenizer

# Settings that change transformers' tokens, each with the value at which it does nothing.
_NOT_COMPUTED: dict[str, object] = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "constraints": [],
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "force_words_ids": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beam_groups": 1,
    "num_beams": 1,
    "penalty_alpha": 0,
    "sequence_bias": [],
    "suppress_tokens": [],
    "token_healing": False,
    "top_h": None,
    "typical_p": 1,
    "watermarking_config": None,
}
# Old releases of transformers wrote their own defaults into config.json, so there these are no choice.
_OLD_DEFAULTS = {"do_sample": False, "top_k": 50}


class _Stops(msgspec.Struct):
    eos_token_id: int | list[int] = []
    stop_strings: str | list[str] = []


def read_generation_config(folder: Path, loaded: LoadedTokenizer) -> tuple[GenerationDefaults, list[int]]:
    """Returns the defaults, and the tokens that end a reply: the config's, and the tokenizer's own."""
    path, fallback = folder / "generation_config.json", _from_model_config(folder)
    if path.exists():
        settings = _given({"eos_token_id": fallback.get("eos_token_id")}) | _given(read_json(path))
    else:
        path, settings = folder / "config.json", fallback
    try:
        for key, neutral in _NOT_COMPUTED.items():
            if settings.get(key, neutral) != neutral:
                raise ValueError(f"pdserve does not compute {key}; remove that key")
        if settings.get("do_sample") is False:
            settings["temperature"] = 0
        return msgspec.convert(settings, GenerationDefaults), _end_ids(settings, loaded)
    except (msgspec.ValidationError, ValueError) as error:
        raise UserError(f"{path} is not supported: {error}") from None


def _from_model_config(folder: Path) -> dict[str, Any]:
    config = optional_json(folder / "config.json")
    nested = config.get("text_config")
    settings = _given(nested if isinstance(nested, dict) else {}) | _given(config)
    return {key: value for key, value in settings.items() if value != _OLD_DEFAULTS.get(key)}


def _given(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value is not None}


def _end_ids(settings: dict[str, Any], loaded: LoadedTokenizer) -> list[int]:
    stops = msgspec.convert(settings, _Stops)
    ids = {stops.eos_token_id} if isinstance(stops.eos_token_id, int) else set(stops.eos_token_id)
    added = {token.content: index for index, token in loaded.tokenizer.get_added_tokens_decoder().items()}
    for text in [stops.stop_strings] if isinstance(stops.stop_strings, str) else stops.stop_strings:
        if text not in added:
            raise ValueError(f"stop_strings may hold only added tokens, and {text[:64]!r} is none")
        ids.add(added[text])
    own = loaded.tokenizer.token_to_id(loaded.special_tokens.get("eos_token", ""))
    return sorted(token for token in ids | {own} if token is not None and token >= 0)
