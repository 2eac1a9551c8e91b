"""Tokenises a long text in pieces, with the ids that the whole would get.

The tokenizer needs up to 400 bytes of memory for each byte that it is given at once.
"""

import re
from collections.abc import Iterator

from tokenizers import Tokenizer

from pdserve_router.errors import ApiError

MAX_UNBROKEN_BYTES = 512 << 10

_PIECE_CHARACTERS = 16_384
_CONTEXT_CHARACTERS = 256  # longer than any token
_MAX_TRIES = 8  # in each stretch of `_PIECE_CHARACTERS`
# Never inside a run of letters, digits or spaces, whose tokens may depend on where the run starts or ends.
_WORD_END = re.compile(r"(?<=[^\W_])(?=\W)|(?<=\S)(?= \S)")


def encode_pieces(tokenizer: Tokenizer, text: str, *, add_special_tokens: bool) -> Iterator[list[int]]:
    if len(text) <= _PIECE_CHARACTERS:
        yield tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return
    opening, closing = _special_tokens(tokenizer) if add_special_tokens else ([], [])
    yield opening
    start, known = 0, 0
    while start < len(text):
        stop, next_known = _next_cut(tokenizer, text, start)
        if len(text[start:stop].encode()) > MAX_UNBROKEN_BYTES:
            raise ApiError(
                f"the prompt is too long in one place: it runs for more than {MAX_UNBROKEN_BYTES} bytes "
                "without the end of a word",
                code="context_length_exceeded",
            )
        # A piece gets the text before it too, since a tokenizer may treat the start of a text differently.
        yield _ids(tokenizer, text[max(0, start - _CONTEXT_CHARACTERS) : stop])[known:]
        start, known = stop, next_known
    yield closing


def _next_cut(tokenizer: Tokenizer, text: str, start: int) -> tuple[int, int]:
    """Finds a place where what follows changes no token before it. Also counts the tokens of its context."""
    end = min(len(text), start + MAX_UNBROKEN_BYTES + 1)
    for stretch in range(start + _PIECE_CHARACTERS, end, _PIECE_CHARACTERS):
        word_ends = _WORD_END.finditer(text, stretch, stretch + _PIECE_CHARACTERS)
        for _, word_end in zip(range(_MAX_TRIES), word_ends, strict=False):
            cut = word_end.start()
            before = _ids(tokenizer, text[cut - _CONTEXT_CHARACTERS : cut])
            around = _ids(tokenizer, text[cut - _CONTEXT_CHARACTERS : cut + _CONTEXT_CHARACTERS])
            if around[: len(before)] == before:
                return cut, len(before)
    return end, 0


def _special_tokens(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """Those that the tokenizer adds before a text, and after it."""
    encoding = tokenizer.encode("a")
    own = [index for index, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
    return encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]


def _ids(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
