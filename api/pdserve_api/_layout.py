"""A model's caches as data. Allocation, the handshake and the transfer plan all derive from it."""

import math
from typing import Literal

from msgspec import Struct

RowFormat = Literal["float32", "bfloat16"]

_BYTES_PER_VALUE: dict[RowFormat, int] = {"float32": 4, "bfloat16": 2}
_ALIGNMENT = 64


class Component(Struct, frozen=True, kw_only=True):
    """One paged cache of one layer. Within a page it is an array `[heads, rows, width]`."""

    name: str
    layer: int  # counted over the whole model, not over one rank's part
    first_head: int
    heads: int
    width: int
    row_format: RowFormat
    ratio: int = 1  # tokens per row

    @property
    def label(self) -> str:
        return f"{self.name}[{self.layer}]"

    def bytes_for(self, tokens: int) -> int:
        return self.heads * (tokens // self.ratio) * self.width * _BYTES_PER_VALUE[self.row_format]


class StateLayout(Struct, frozen=True, kw_only=True):
    """A page holds all components back to back, because transfers of small pieces are slow."""

    page_size: int
    components: tuple[Component, ...]

    @property
    def page_tokens(self) -> int:
        """Tokens per page: a multiple of every ratio, so that no row straddles two pages."""
        return math.lcm(self.page_size, *(component.ratio for component in self.components))

    @property
    def page_bytes(self) -> int:
        return self.offsets()[-1]

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def offsets(self) -> list[int]:
        """Where each component starts within a page, followed by where the page ends."""
        tokens, offsets = self.page_tokens, [0]
        for component in self.components:
            offsets.append(offsets[-1] + -(-component.bytes_for(tokens) // _ALIGNMENT) * _ALIGNMENT)
        return offsets
