"""Gathers what a router needs to speak for this worker's model. The worker itself sees only ids."""

import logging
from pathlib import Path
from typing import Any

import msgspec
import xxhash
from tokenizers import Tokenizer

from pdserve_api.errors import UserError
from pdserve_api.hub import read_json
from pdserve_api.wire import GenerationDefaults, TokenizerFiles
from pdserve_worker.checkpoint.tiktoken import tokenizer_from_ranks

logger = logging.getLogger(__name__)


def read_tokenizer(folder: Path) -> tuple[Tokenizer, str]:
    """The tokenizer, and the text that it was made from."""
    if (ranks := folder / "tiktoken.model").exists() and not (folder / "tokenizer.json").exists():
        try:
            tokenizer = tokenizer_from_ranks(_text(ranks), read_json(folder / "tokenizer_config.json"))
        except (ValueError, KeyError) as error:
            raise UserError(f"{ranks} is damaged: {error}") from None
        return tokenizer, tokenizer.to_str()
    tokenizer_json = _text(folder / "tokenizer.json")
    try:
        return Tokenizer.from_str(tokenizer_json), tokenizer_json
    except Exception as error:  # the library raises nothing more specific
        raise UserError(f"{folder / 'tokenizer.json'} is damaged: {error}") from None


def read_tokenizer_files(folder: Path) -> TokenizerFiles:
    tokenizer, tokenizer_json = read_tokenizer(folder)
    settings = _optional_json(folder / "special_tokens_map.json")
    settings |= _optional_json(folder / "tokenizer_config.json")
    special_tokens = _special_tokens(settings)
    eos_token_ids = _configured_eos_ids(folder) | {tokenizer.token_to_id(special_tokens.get("eos_token", ""))}
    files = TokenizerFiles(
        fingerprint="",
        tokenizer_json=tokenizer_json,
        chat_template=_chat_template(folder, settings),
        special_tokens=special_tokens,
        eos_token_ids=sorted(token for token in eos_token_ids if isinstance(token, int)),
        architecture=str(_optional_json(folder / "config.json").get("model_type", "")),
        generation_defaults=_generation_defaults(_optional_json(folder / "generation_config.json")),
    )
    fingerprint = xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode(files, order="sorted"))
    return msgspec.structs.replace(files, fingerprint=fingerprint)


def _generation_defaults(config: dict[str, Any]) -> GenerationDefaults:
    """`do_sample` is not read, as in vLLM: most checkpoints leave it false and still expect sampling."""
    usable = {}
    for name in GenerationDefaults.__struct_fields__:
        if (value := config.get(name)) is not None:
            try:
                msgspec.convert({name: value}, GenerationDefaults)
                usable[name] = value
            except msgspec.ValidationError as error:
                logger.warning("not using a default of generation_config.json: %s", error)
    return msgspec.convert(usable, GenerationDefaults)


def _special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    tokens = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in settings.items()
        if name.endswith("_token")
    }
    return {name: text for name, text in tokens.items() if isinstance(text, str)}


def _configured_eos_ids(folder: Path) -> set[int | None]:
    ids: set[int | None] = set()
    for name in ("config.json", "generation_config.json"):
        value = _optional_json(folder / name).get("eos_token_id")
        ids.update(value if isinstance(value, list) else [value])
    return ids


def _chat_template(folder: Path, settings: dict[str, Any]) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return _text(path)
    template = settings.get("chat_template")
    if isinstance(template, list):
        template = next((entry.get("template") for entry in template if entry.get("name") == "default"), None)
    return template if isinstance(template, str) else None


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text") from None
