"""Tokenises a long text in pieces, with the ids that the whole would get.

The tokenizer needs up to 400 bytes of memory for each byte that it is given at once.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from tokenizers import Tokenizer

from pdserve_router.errors import ApiError
from pdserve_router.text.memo import Shelf

MAX_UNBROKEN_BYTES = 512 << 10
PIECE_CHARACTERS = 8192  # at least; a text that grows has its last piece tokenised again

_CONTEXT_CHARACTERS = 256  # longer than any token
_MAX_TRIES = 8  # in each stretch of `PIECE_CHARACTERS`
# Never inside a run of letters, digits or spaces, whose tokens may depend on where the run starts or ends.
_WORD_END = re.compile(r"(?<=[^\W_])(?=\W)|(?<=\S)(?= \S)")


class Piece(NamedTuple):
    """A stretch of a text, tokenised."""

    characters: int
    ids: tuple[int, ...]
    next_known: int  # the tokens of its end, when that is the next piece's context


def encode_pieces(
    tokenizer: Tokenizer,
    text: str,
    *,
    add_special_tokens: bool,
    known_ids: dict[int, int],
    shelf: Shelf | None = None,
) -> Iterator[tuple[int, ...]]:
    """`known_ids` holds one object for each id, so that a prompt takes 8 bytes a token."""
    if len(text) <= PIECE_CHARACTERS and (shelf is None or add_special_tokens):
        ids = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        yield tuple(map(known_ids.setdefault, ids, ids))
        return
    opening, closing = _special_tokens(tokenizer) if add_special_tokens else ([], [])
    yield tuple(opening)
    start, known = 0, 0
    while start < len(text):
        make = partial(_piece, tokenizer, text, start, known, known_ids)
        piece = make() if shelf is None else _kept(shelf, text, start, make)
        yield piece.ids
        start, known = start + piece.characters, piece.next_known
    yield tuple(closing)


def _kept(shelf: Shelf, text: str, start: int, make: Callable[[], Piece]) -> Piece:
    """A piece is found by its beginning, and used only if all the text around it is the same too."""
    first, middle = max(0, start - _CONTEXT_CHARACTERS), start + PIECE_CHARACTERS
    key = shelf.digest(f"{start - first} {text[first:middle]}".encode())

    def rest(piece: Piece) -> bytes:
        return shelf.digest(text[middle : start + piece.characters + _CONTEXT_CHARACTERS].encode())

    kept: tuple[Piece, bytes] | None = shelf.memo.get(key)
    if kept is not None and kept[1] == rest(kept[0]):
        return kept[0]
    piece = make()
    shelf.memo.put(key, (piece, rest(piece)), 8 * len(piece.ids))
    return piece


def _piece(tokenizer: Tokenizer, text: str, start: int, known: int, known_ids: dict[int, int]) -> Piece:
    stop, next_known = _next_cut(tokenizer, text, start)
    if len(text[start:stop].encode()) > MAX_UNBROKEN_BYTES:
        raise ApiError(
            f"the prompt is too long in one place: it runs for more than {MAX_UNBROKEN_BYTES} bytes "
            "without the end of a word",
            code="context_length_exceeded",
        )
    # A piece gets the text before it too, since a tokenizer may treat the start of a text differently.
    ids = _ids(tokenizer, text[max(0, start - _CONTEXT_CHARACTERS) : stop])[known:]
    return Piece(stop - start, tuple(map(known_ids.setdefault, ids, ids)), next_known)


def _next_cut(tokenizer: Tokenizer, text: str, start: int) -> tuple[int, int]:
    """Finds a place where what follows changes no token before it. Also counts the tokens of its context."""
    end = min(len(text), start + MAX_UNBROKEN_BYTES + 1)
    for stretch in range(start + PIECE_CHARACTERS, end, PIECE_CHARACTERS):
        word_ends = _WORD_END.finditer(text, stretch, stretch + PIECE_CHARACTERS)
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
