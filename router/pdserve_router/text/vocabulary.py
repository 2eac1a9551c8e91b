"""Maps each token to its bytes, so that detokenising needs no look at earlier tokens."""

import re
from typing import NamedTuple

from tokenizers import Tokenizer

from pdserve_router.text.controls import Controls

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_ANCHOR = "a"  # stands before a token, so that the decoder treats it as part of a running text


class TokenText(NamedTuple):
    data: bytes
    label: str  # for logprobs: the text, or `bytes:\xe2\x80` for a part of a character
    special: bool


class Vocabulary:
    """Looks up a token's text. Entries are made on first use, so start-up costs nothing."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.controls = Controls.of(tokenizer)
        self._entries = {
            token: _token_text(added.content.encode(), special=True)
            for token, added in tokenizer.get_added_tokens_decoder().items()
            if added.special
        }
        self.texts: dict[int, str] = {}  # of the tokens seen so far that are whole characters, and no marker
        self._control_ids = frozenset(self.controls.ids.values())
        self._has_fallback_bytes = self._decode(["<0x41>"]) == "A"
        self._byte_alphabet = _byte_alphabet() if self._decode(["Ã", "©"]) == "é" else {}

    def __getitem__(self, token: int) -> TokenText:
        if (entry := self._entries.get(token)) is None:
            entry = self._entries[token] = _token_text(self._bytes(token), special=False)
            if entry.data and entry.label.encode() == entry.data and token not in self._control_ids:
                self.texts[token] = entry.label
        return entry

    def opening_bytes(self, token: int) -> bytes:
        """As the first token of a text, where SentencePiece drops the space that starts a word."""
        alone = self._tokenizer.decode([token])
        return self[token].data if "\ufffd" in alone else alone.encode()

    def _bytes(self, token: int) -> bytes:
        piece = self._tokenizer.id_to_token(token)
        if piece is None:  # a model's vocabulary may be padded beyond its tokenizer's
            return b""
        if self._byte_alphabet and all(character in self._byte_alphabet for character in piece):
            return bytes(self._byte_alphabet[character] for character in piece)
        if self._has_fallback_bytes and (match := _FALLBACK_BYTE.fullmatch(piece)):
            return bytes.fromhex(match[1])
        return self._decode([_ANCHOR, piece]).removeprefix(_ANCHOR).encode()

    def _decode(self, pieces: list[str]) -> str:
        decoder = self._tokenizer.decoder
        return " ".join(pieces) if decoder is None else str(decoder.decode(pieces))


def _token_text(data: bytes, *, special: bool) -> TokenText:
    try:
        label = data.decode()
    except UnicodeDecodeError:
        label = "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
    return TokenText(data, label, special)


def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a visible Latin-1 byte as itself, and the others in order from U+0100."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    hidden = [byte for byte in range(256) if byte not in visible]
    return {chr(byte): byte for byte in visible} | {chr(256 + i): byte for i, byte in enumerate(hidden)}
