"""Gathers a tokenizer's added and special tokens from all of its files, as transformers does."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import AddedToken, Tokenizer

from pdserve_worker.checkpoint.small_files import optional_json

# Named tokens that are new get their ids in this order, before those with other names.
_USUAL_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class DeclaredTokens(NamedTuple):
    """The tokens that a checkpoint's files declare."""

    numbered: list[AddedToken]  # in the order of their ids
    named: dict[str, AddedToken]  # such as `eos_token`
    extra: list[AddedToken]  # special, but without a name

    def add_to(self, tokenizer: Tokenizer) -> None:
        present = tokenizer.get_added_tokens_decoder().values()
        same, known = set(map(repr, present)), {token.content for token in (*present, *self.numbered)}
        new = [token for token in self.numbered if repr(token) not in same]
        new += [token for token in (*self.named.values(), *self.extra) if token.content not in known]
        names = {token.content for token in self.named.values()}
        for token in new:
            if token.content in names:
                token.special = True
        tokenizer.add_tokens(new)


def declared_tokens(
    folder: Path, settings: dict[str, Any], stored: Tokenizer, defaults: Mapping[str, str | None]
) -> DeclaredTokens:
    """`settings` is tokenizer_config.json. If it lists the added tokens, the older files do not count."""
    if "added_tokens_decoder" in settings:
        numbered = {int(index): _token(entry) for index, entry in settings["added_tokens_decoder"].items()}
        named, extra = _special_tokens(settings, {}, defaults)
    else:
        named, extra = _special_tokens(settings, optional_json(folder / "special_tokens_map.json"), defaults)
        configured = _special_tokens(settings, {}, {})[1]
        special = {token.content for token in (*named.values(), *configured)}
        numbered = {
            index: AddedToken(text, special=text in special, normalized=text not in special)
            for text, index in optional_json(folder / "added_tokens.json").items()
        } | stored.get_added_tokens_decoder()
    return DeclaredTokens([numbered[index] for index in sorted(numbered)], named, extra)


def _special_tokens(
    settings: dict[str, Any], older: dict[str, Any], defaults: Mapping[str, str | None]
) -> tuple[dict[str, AddedToken], list[AddedToken]]:
    """Returns the named tokens, and the others. `older` is special_tokens_map.json."""
    entries = {**defaults, **settings, **older}
    extra: list[Any] = []
    for source in (settings, older):
        listed = source.get("extra_special_tokens")
        if isinstance(listed, dict):
            entries |= listed
        if not listed and not extra:
            listed = source.get("additional_special_tokens")
        extra += listed if isinstance(listed, list) else []
    others = [name for name in entries if name.endswith("_token") and name not in _USUAL_NAMES]
    others += entries["extra_special_tokens"] if isinstance(entries.get("extra_special_tokens"), dict) else []
    named = {
        name: _token(entries[name], special=True)
        for name in (*_USUAL_NAMES, *others)
        if isinstance(entries.get(name), str | dict)
    }
    return named, [_token(entry, special=True) for entry in extra]


def _token(entry: str | dict[str, Any], **fixed: bool) -> AddedToken:
    if isinstance(entry, str):
        return AddedToken(entry, **fixed)
    return AddedToken(entry["content"], **{flag: entry[flag] for flag in _FLAGS if flag in entry} | fixed)
