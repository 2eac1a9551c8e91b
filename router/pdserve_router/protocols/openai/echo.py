"""Turns a prompt's tokens back into text, for `echo` and `/detokenize`."""

import codecs

from pdserve_router.text.vocabulary import Vocabulary


def detokenize(tokens: list[int], vocabulary: Vocabulary) -> tuple[str, list[int]]:
    """The text, special tokens included, and where in it each token starts."""
    utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
    parts: list[str] = []
    offsets, length = [], 0
    for token in tokens:
        data, _, special = vocabulary[token]
        parts.append(utf8.decode(data if parts or special else vocabulary.opening_bytes(token)))
        offsets.append(length)
        length += len(parts[-1])
    return "".join(parts) + utf8.decode(b"", final=True), offsets


def echo(prompt: str | list[int], tokens: list[int], vocabulary: Vocabulary) -> tuple[str, list[int]]:
    """A string comes back as it was sent, so a start token that the tokenizer added takes no room in it."""
    if not isinstance(prompt, str):
        return detokenize(tokens, vocabulary)
    first = vocabulary[tokens[0]]
    added = int(first.special and not prompt.startswith(first.label))
    _, offsets = detokenize(tokens[added:], vocabulary)
    return prompt, [0] * added + [min(offset, len(prompt)) for offset in offsets]
