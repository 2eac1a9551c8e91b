"""Finds the control tokens: added tokens that give a chat its structure, and that no text produces."""

import re

from tokenizers import Tokenizer

# Stands before a control token in a reply's text. It is a lone surrogate, which no bytes decode to.
CONTROL_PREFIX = "\ud800"


def without_prefixes(text: str) -> str:
    return text.replace(CONTROL_PREFIX, "")


class Controls:
    """Holds the tokens that llguidance keeps out of text, so that a grammar and a parser agree on them.

    A *marker* is a fixed string of a chat format, such as `<|close|>think<|sep|>`. Whether its parts are
    control tokens or plain text depends on the tokenizer.
    """

    def __init__(self, ids: dict[str, int]) -> None:
        self.ids = ids
        self._pieces: dict[str, list[str]] = {}

    @staticmethod
    def of(tokenizer: Tokenizer) -> "Controls":
        return Controls(
            {
                added.content: token
                for token, added in tokenizer.get_added_tokens_decoder().items()
                if added.special or (added.content.startswith("<") and added.content.endswith(">"))
            }
        )

    def pieces(self, marker: str) -> list[str]:
        """Text at even places, perhaps empty, and a control token at each odd one."""
        if (pieces := self._pieces.get(marker)) is None:
            labels = sorted((label for label in self.ids if label in marker), key=len, reverse=True)
            pattern = "|".join(map(re.escape, labels)) or "(?!)"
            pieces = self._pieces[marker] = re.split(f"({pattern})", marker)
        return pieces

    def with_prefixes(self, marker: str) -> str:
        """As it stands in a reply's text."""
        return "".join(
            CONTROL_PREFIX * (index % 2) + piece for index, piece in enumerate(self.pieces(marker))
        )
