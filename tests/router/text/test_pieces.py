"""A long text gets transformers' ids, although the tokenizer never sees all of it at once."""

import random

import pytest
from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers

from pdserve_router.errors import ApiError
from pdserve_router.text import codec, pieces
from tests.router import models

PARTS = [
    *(
        "the",
        " quick",
        " fox",
        "'s",
        "'ll",
        "DOG",
        "e\u0301",
        "世界",
        "。",
        "🙂",
        ",",
        ".\n",
        "_",
        "<s>",
        "</s>",
    ),
    *("<|im_end|>", " ", "   ", "\n", "\r\n", "\t", "1234567", "8" * 300, " " * 300, "-" * 300),
]


def grouping_digits():
    """As Llama 3's does, so that a number's tokens depend on where it starts."""
    tokenizer = Tokenizer.from_str(models.smollm2().files.tokenizer_json)
    pattern = (
        r"(?i:'s|'ll)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    bytewise = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(pattern), "isolated"), bytewise]
    )
    tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def prepending():
    """As Llama 2's does, and with no split into words."""
    tokenizer = Tokenizer.from_str(models.pieces().files.tokenizer_json)
    tokenizer.pre_tokenizer = None
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return tokenizer


@pytest.mark.parametrize(
    "load",
    [
        lambda: models.smollm2().oracle.backend_tokenizer,
        lambda: models.pieces().oracle.backend_tokenizer,
        grouping_digits,
        prepending,
    ],
)
def test_pieces_add_up_to_the_whole(load, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_CHARACTERS", 256)
    tokenizer, text = load(), "".join(random.Random(0).choices(PARTS, [10] * 22 + [1] * 3, k=8000))
    for special in (True, False):
        parts = list(pieces.encode_pieces(tokenizer, text, add_special_tokens=special, known_ids={}))
        assert [token for part in parts for token in part] == tokenizer.encode(
            text, add_special_tokens=special
        ).ids
        assert len(parts) > 100


def test_a_prompt_is_refused_without_tokenising_all_of_it(monkeypatch):
    monkeypatch.setattr(codec, "MAX_COUNTED_TOKENS", 0)
    seen, ids = [], pieces._ids
    monkeypatch.setattr(
        pieces, "_ids", lambda tokenizer, text: seen.append(len(text)) or ids(tokenizer, text)
    )
    for text, cause in [("🙂" * 200_000, "524288 bytes"), ("a b " * 200_000, "more than 20000 tokens")]:
        with pytest.raises(ApiError, match=cause) as refused:
            codec.Codec(models.smollm2().files).encode_text(text, 20_000)
        assert refused.value.code == "context_length_exceeded"
    assert sum(seen) < 60_000
