"""Converts Kimi's tokenizer, which is published for tiktoken, to the form of a tokenizer.json."""

import base64
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

_CONTROL_TOKENS = 256  # they follow the ranks, named or not

# The published code splits a text like this before merging. Chinese runs stand apart from other letters.
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_CLITIC = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_WORDS = (
    rf"[\p{{Han}}]+|{_LEAD}{_UPPER}*{_LOWER}+{_CLITIC}|{_LEAD}{_UPPER}+{_LOWER}*{_CLITIC}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def tokenizer_from_ranks(ranks_text: str, settings: dict[str, Any]) -> Tokenizer:
    """`ranks_text` has a token in base64 and its rank on each line; `settings` is tokenizer_config.json."""
    ranks = _ranks(ranks_text)
    # tiktoken joins whichever neighbours make the token of the lowest rank, so every cut of one is a merge.
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    tokenizer = Tokenizer(models.BPE(ranks, merges, ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    named = settings.get("added_tokens_decoder", {})
    ids = range(len(ranks), len(ranks) + _CONTROL_TOKENS)
    entries = [named.get(str(token), {"content": f"<|reserved_token_{token}|>"}) for token in ids]
    tokenizer.add_tokens(
        [AddedToken(each["content"], special=each.get("special", True), normalized=False) for each in entries]
    )
    if [tokenizer.token_to_id(each["content"]) for each in entries] != list(ids):
        raise ValueError("the control tokens in tokenizer_config.json do not follow its ranks")
    return tokenizer


def _ranks(text: str) -> dict[str, int]:
    """Spelled as byte-level BPE does: visible Latin-1 as itself, the other bytes in order from U+0100."""
    hidden = [byte for byte in range(256) if not chr(byte).isprintable() or byte == ord(" ")]
    spelling = {byte: 256 + index for index, byte in enumerate(hidden)}
    ranks = {
        base64.b64decode(token, validate=True).decode("latin-1").translate(spelling): int(rank)
        for token, rank in map(str.split, filter(None, text.splitlines()))
    }
    if sorted(ranks.values()) != list(range(len(ranks))) or len(ranks) < 256:
        raise ValueError("its ranks must count from 0 without a gap, and cover every byte")
    return ranks
