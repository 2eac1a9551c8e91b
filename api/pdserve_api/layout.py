"""Describes a model's caches as data. Allocation, the handshake and the transfer plan derive from it."""

import itertools
import math
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct, structs

MAX_BLOCK_SIZE = 16
CPU_PAGE_SIZE = 16
GPU_PAGE_SIZE = 64  # with 16, a decode step takes up to 3% longer

RowFormat = str  # a torch dtype's name, or that of a packed format

FP8_ROWS: RowFormat = "float8_e4m3fn"

_BYTES_PER_VALUE = {"float32": 4, "bfloat16": 2, FP8_ROWS: 1, "int32": 4}
_ALIGNMENT = 16


class Component(Struct, frozen=True, kw_only=True):
    """One cache of one layer. Within a page or a request's slot it is an array `[heads, rows, width]`.

    A paged component has a row for every `ratio` tokens. The other kinds belong to one request. A ring
    keeps the row of position `t` at `t % ring_rows`, and `latest` only that of the last committed position.
    A recurrent component's one row sums up every position before some recent one, and cannot be cut back.
    """

    name: str
    layer: int  # counted over the whole model, not over one rank's part
    first_head: int = 0
    heads: int = 1
    width: int
    row_format: RowFormat
    packed_bytes: int | None = None  # of one row, where the format is not a plain dtype
    kind: Literal["paged", "ring", "latest", "recurrent"] = "paged"
    ratio: int = 1
    window: int = 0  # how many of the latest positions a ring must keep

    @property
    def label(self) -> str:
        return f"{self.name}[{self.layer}]"

    @property
    def request_scoped(self) -> bool:
        return self.kind != "paged"

    @property
    def ring_rows(self) -> int:
        """Rejected rows of the widest verify step overwrite no history, whatever each role's block size."""
        return self.window + MAX_BLOCK_SIZE + 1

    @property
    def row_bytes(self) -> int:
        return self.packed_bytes or self.width * _BYTES_PER_VALUE[self.row_format]

    def rows_for(self, tokens: int) -> int:
        if self.kind in ("latest", "recurrent"):
            return 1
        return self.ring_rows if self.request_scoped else tokens // self.ratio

    def bytes_for(self, tokens: int) -> int:
        return self.heads * self.rows_for(tokens) * self.row_bytes

    def head_bytes(self, tokens: int) -> int:
        """Padded head by head, so that a head takes the same room on any rank."""
        return -(-self.rows_for(tokens) * self.row_bytes // _ALIGNMENT) * _ALIGNMENT


class StateLayout(Struct, frozen=True, kw_only=True):
    """Places components within a page or a slot: back to back, as transfers of small pieces are slow."""

    page_size: int
    components: tuple[Component, ...]

    @property
    def present_ratios(self) -> tuple[int, ...]:
        return tuple(sorted({component.ratio for component in self.scoped(request=False)}))

    @property
    def page_tokens(self) -> int:
        """Tokens per page: a multiple of every ratio, so that no row straddles two pages."""
        return math.lcm(self.page_size, *self.present_ratios)

    @property
    def page_bytes(self) -> int:
        """Pages also count a request's length, so even a model without paged state has them."""
        return max(self.offsets(request=False)[-1], _ALIGNMENT)

    @property
    def slot_bytes(self) -> int:
        return self.offsets(request=True)[-1]

    def scoped(self, *, request: bool) -> tuple[Component, ...]:
        return tuple(component for component in self.components if component.request_scoped == request)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def offsets(self, *, request: bool) -> list[int]:
        """Where each component starts within a slot or a page, followed by where the last one ends."""
        tokens = self.page_tokens
        sizes = (component.heads * component.head_bytes(tokens) for component in self.scoped(request=request))
        return [0, *itertools.accumulate(sizes)]


def default_page_size(*, on_gpu: bool) -> int:
    return GPU_PAGE_SIZE if on_gpu else CPU_PAGE_SIZE


def whole_layout(page_size: int, parts: Iterable[Component]) -> StateLayout:
    """Joins the components of all ranks. The result does not depend on how the model was split."""
    joined: dict[tuple[int, str], Component] = {}
    for part in parts:
        heads = max(part.first_head + part.heads, joined.get((part.layer, part.name), part).heads)
        joined[part.layer, part.name] = structs.replace(part, first_head=0, heads=heads)
    return StateLayout(page_size=page_size, components=tuple(joined[key] for key in sorted(joined)))
