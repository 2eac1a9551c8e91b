"""Rebuilds a tokenizer as its class in transformers does.

Such a class keeps only the vocabulary, merges and post-processor of `tokenizer.json`, and brings the rest.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from pdserve_api.families import architecture_of

_END = "<|endoftext|>"
_SENTENCEPIECE_TOKENS = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
_INFILLING_TOKENS = {
    "prefix_token": "▁<PRE>",
    "middle_token": "▁<MID>",
    "suffix_token": "▁<SUF>",
    "eot_token": "▁<EOT>",
    "fill_token": "<FILL_ME>",
}
_GPT2_TOKENS = dict.fromkeys(("unk_token", "bos_token", "eos_token"), _END)
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN3_5_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN_TOKENS = dict.fromkeys(("unk_token", "eos_token", "pad_token"), _END)
_GEMMA_TOKENS = {f"{name}_token": f"<{name}>" for name in ("unk", "bos", "eos", "pad", "mask")}
_PLAIN_CLASSES = ("", "PreTrainedTokenizer", "TokenizersBackend", "PythonBackend", "BloomTokenizer")


class TokenizerClass(NamedTuple):
    """What one of transformers' classes decides for itself."""

    default_tokens: Mapping[str, str | None]  # for the names that the checkpoint leaves out
    is_byte_level: bool = True  # or else it splits like SentencePiece
    composes: bool = False  # it normalises to NFC
    words: str | None = None  # the pattern that splits a text, if not GPT-2's
    adds_bos: bool | None = None  # None keeps the file's post-processor
    infills: bool = False
    only_replaces_spaces: bool = False  # none is put before a text
    resets_special_tokens: bool = False  # they lose flags such as `lstrip`


_CLASSES = {
    "LlamaTokenizer": TokenizerClass(_SENTENCEPIECE_TOKENS, is_byte_level=False),
    "CodeLlamaTokenizer": TokenizerClass(
        _SENTENCEPIECE_TOKENS | _INFILLING_TOKENS, is_byte_level=False, adds_bos=True, infills=True
    ),
    "GPT2Tokenizer": TokenizerClass({**_GPT2_TOKENS, "pad_token": None}),
    "GPTNeoXTokenizer": TokenizerClass(
        _GPT2_TOKENS | {"pad_token": "<|padding|>"}, composes=True, adds_bos=False
    ),
    "Qwen2Tokenizer": TokenizerClass(
        _QWEN_TOKENS, composes=True, words=_QWEN_WORDS, resets_special_tokens=True
    ),
    "Qwen3_5Tokenizer": TokenizerClass(_QWEN_TOKENS, composes=True, words=_QWEN3_5_WORDS),
    "GemmaTokenizer": TokenizerClass(_GEMMA_TOKENS, is_byte_level=False, only_replaces_spaces=True),
}
# By `model_type`: the class that is taken whatever the checkpoint names, and the one if it names none.
_FORCED = {"qwen2": "Qwen2Tokenizer"} | dict.fromkeys(("qwen3_5", "qwen3_5_moe"), "Qwen3_5Tokenizer")
_FORCED |= dict.fromkeys(("glm4_moe", "granitemoe", "kimi_k25", "minimax_m2", "mistral"), "")
_USUAL = _FORCED | dict.fromkeys(("qwen3", "qwen3_moe"), "Qwen2Tokenizer")
_USUAL |= dict.fromkeys(("gemma3", "gemma3_text"), "GemmaTokenizer")


def choose_class(settings: dict[str, Any], config: dict[str, Any], file_text: str) -> TokenizerClass | None:
    """Returns the class that `AutoTokenizer` takes, or None for one that uses the file as it is."""
    name = str(settings.get("tokenizer_class") or config.get("tokenizer_class") or "").removesuffix("Fast")
    family, auto_map = str(architecture_of(config)), settings.get("auto_map")
    has_own_code = bool(auto_map.get("AutoTokenizer") if isinstance(auto_map, dict) else auto_map)
    is_byte_level = '"ByteLevel"' in file_text
    if family in _FORCED and not has_own_code:
        name = _FORCED[family]
    elif not name:
        name = _USUAL.get(family, "")
    elif name == "LlamaTokenizer" and is_byte_level:
        return None
    if (chosen := _CLASSES.get(name)) is None:
        if name in _PLAIN_CLASSES or has_own_code:
            return None
        supported = ", ".join(["PreTrainedTokenizerFast", *_CLASSES])
        raise ValueError(f"tokenizer_class {name[:64]!r} is not supported; these are: {supported}")
    if chosen.is_byte_level != is_byte_level:
        raise ValueError(f"its tokenizer_class is {name}, which would misread this kind of tokenizer.json")
    return chosen


def rebuild(stored: Tokenizer, kind: TokenizerClass, settings: dict[str, Any]) -> Tokenizer:
    """Returns a tokenizer without added tokens. It takes over the model of `stored`."""
    if not isinstance(model := stored.model, models.BPE):
        raise ValueError(f"its tokenizer_class needs a BPE model, not {type(model).__name__}")
    model.dropout, model.ignore_merges = None, False
    model.fuse_unk = model.byte_fallback = not kind.is_byte_level
    model.unk_token = model.unk_token if kind.infills or kind.only_replaces_spaces else None
    tokenizer = Tokenizer(model)
    tokenizer.post_processor = stored.post_processor
    if kind.composes:
        tokenizer.normalizer = normalizers.NFC()
    if kind.is_byte_level:
        adds_space = bool(settings.get("add_prefix_space"))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(adds_space, use_regex=kind.words is None)
        if kind.words:
            words = pre_tokenizers.Split(Regex(kind.words), "isolated")
            tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, tokenizer.pre_tokenizer])
        tokenizer.decoder = decoders.ByteLevel()
    elif kind.only_replaces_spaces:
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
        tokenizer.decoder = decoders.Sequence(_sentencepiece_decoders())
    else:
        adds_space = settings.get("add_prefix_space") is not False
        scheme = "always" if settings.get("legacy") and not kind.infills else "first"
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace("▁", scheme if adds_space else "never", False)
        strip = [decoders.Strip(" ", 1)] if adds_space or kind.infills else []
        tokenizer.decoder = decoders.Sequence([*_sentencepiece_decoders(), *strip])
    return tokenizer


def _sentencepiece_decoders() -> list[decoders.Decoder]:
    return [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
