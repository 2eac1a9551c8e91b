"""Renders logprobs in OpenAI's two shapes."""

import math
from collections.abc import Sequence

from pdserve_api.wire import Logprobs
from pdserve_router.text.detokenizer import Delta
from pdserve_router.text.vocabulary import TokenText, Vocabulary

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def chat_logprobs(delta: Delta, vocabulary: Vocabulary) -> dict[str, object]:
    content = []
    for token, entry in zip(delta.tokens, delta.logprobs, strict=True):
        alternatives = zip(entry.top_ids, entry.top_values, strict=True)
        top = [_chat_entry(vocabulary[other], value) for other, value in alternatives]
        content.append(_chat_entry(vocabulary[token], entry.chosen) | {"top_logprobs": top})
    return {"content": content, "refusal": None}


def text_logprobs(
    tokens: list[int], entries: Sequence[Logprobs | None], offsets: list[int], vocabulary: Vocabulary
) -> dict[str, object]:
    """Nothing predicts an echoed prompt's first token, so its entry is None."""
    return {
        "tokens": [vocabulary[token].label for token in tokens],
        "token_logprobs": [entry and _finite(entry.chosen) for entry in entries],
        "top_logprobs": [
            entry and _text_alternatives(token, entry, vocabulary)
            for token, entry in zip(tokens, entries, strict=True)
        ],
        "text_offset": offsets,
    }


def _chat_entry(entry: TokenText, value: float) -> dict[str, object]:
    return {"token": entry.label, "logprob": _finite(value), "bytes": list(entry.data)}


def _text_alternatives(chosen: int, entry: Logprobs, vocabulary: Vocabulary) -> dict[str, float]:
    """The chosen token is always among them. Of two tokens with one label, the likelier is kept."""
    alternatives: dict[str, float] = {}
    for token, value in zip([*entry.top_ids, chosen], [*entry.top_values, entry.chosen], strict=True):
        alternatives.setdefault(vocabulary[token].label, _finite(value))
    return alternatives


def _finite(value: float) -> float:
    return _IMPOSSIBLE if value == -math.inf else value
