"""Loads a checkpoint's tokenizer, so that it gives the ids of transformers' `AutoTokenizer`."""

from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import AddedToken, Tokenizer, processors

from pdserve_api.errors import UserError
from pdserve_worker.checkpoint.added_tokens import declared_tokens
from pdserve_worker.checkpoint.small_files import optional_json, read_text
from pdserve_worker.checkpoint.tiktoken import tokenizer_from_ranks
from pdserve_worker.checkpoint.tokenizer_classes import choose_class, rebuild

_UNSUPPORTED_SETTINGS = ("split_special_tokens", "fast_tokenizer_files")


class LoadedTokenizer(NamedTuple):
    """A tokenizer with every setting of the checkpoint applied."""

    tokenizer: Tokenizer
    text: str  # in the form of a tokenizer.json
    special_tokens: dict[str, str]  # by name, such as `eos_token`


def load_tokenizer(folder: Path) -> LoadedTokenizer:
    settings = optional_json(folder / "tokenizer_config.json")
    try:
        if unsupported := next((key for key in _UNSUPPORTED_SETTINGS if settings.get(key)), None):
            raise ValueError(f"tokenizer_config.json sets {unsupported}")
        if (folder / "tiktoken.model").exists() and not (folder / "tokenizer.json").exists():
            return _from_ranks(folder, settings)
        return _from_json(folder, settings)
    except ValueError as error:
        raise UserError(f"the tokenizer in {folder} is not supported: {error}") from None
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"the added or special tokens in {folder} are damaged: {error!r}") from None


def _from_ranks(folder: Path, settings: dict[str, Any]) -> LoadedTokenizer:
    path = folder / "tiktoken.model"
    try:
        tokenizer = tokenizer_from_ranks(read_text(path), settings)
    except (ValueError, KeyError) as error:
        raise UserError(f"{path} is damaged: {error}") from None
    named = declared_tokens(folder, settings, tokenizer, {}).named
    return LoadedTokenizer(tokenizer, tokenizer.to_str(), _texts(named))


def _from_json(folder: Path, settings: dict[str, Any]) -> LoadedTokenizer:
    path = folder / "tokenizer.json"
    if not path.exists():
        raise UserError(f"{path} is missing; transformers' save_pretrained writes it from the older formats")
    text = read_text(path)
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing more specific
        raise UserError(f"{path} is damaged: {error}") from None
    as_stored = tokenizer.to_str()
    kind = choose_class(settings, optional_json(folder / "config.json"), text)
    defaults = dict(kind.default_tokens if kind else {})
    if tokenizer.padding:
        defaults.setdefault("pad_token", tokenizer.padding["pad_token"])
    tokens = declared_tokens(folder, settings, tokenizer, defaults)
    if kind:
        tokenizer = rebuild(tokenizer, kind, settings)
    tokens.add_to(tokenizer)
    if kind and kind.resets_special_tokens:
        special = (*tokens.named.values(), *tokens.extra)
        tokenizer.add_tokens([AddedToken(token.content, special=True) for token in special])
    if kind and kind.adds_bos is not None:
        _start_texts_with(tokens.named.get("bos_token") if kind.adds_bos else None, tokenizer)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    # An unchanged tokenizer keeps its text, so that its fingerprint does not depend on the library.
    changed = tokenizer.to_str()
    return LoadedTokenizer(tokenizer, text if changed == as_stored else changed, _texts(tokens.named))


def _start_texts_with(token: AddedToken | None, tokenizer: Tokenizer) -> None:
    first = [(token.content, tokenizer.token_to_id(token.content))] if token else []
    single = [*(text for text, _ in first), "$A"]
    tokenizer.post_processor = processors.TemplateProcessing(single=single, special_tokens=first)


def _texts(named: dict[str, AddedToken]) -> dict[str, str]:
    return {name: token.content for name, token in named.items()}
