"""Describes the rows of one step to the ops."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, slots=True)
class ImageRows:
    """What images add to a batch. Models read it, and ops do not."""

    is_image: Tensor | None = None  # bool [rows, 1]; None if no row is
    embeddings: Tensor | None = None  # [rows, hidden], on the first stage; only images' rows are valid
    offsets: Tensor | None = None  # [rows, 3]: from a row's position to its rotary time, row and column


@dataclass(frozen=True, slots=True)
class Batch:
    """Where each row sits. A sequence's rows are its last, consecutive positions."""

    positions: Tensor  # [rows]
    cache_locations: Tensor  # [rows]: page * page_tokens + position % page_tokens
    row_sequences: Tensor  # [rows]: the index of each row's sequence
    row_starts: Tensor  # [sequences + 1]
    lengths: Tensor  # [sequences]: cached tokens, these rows included
    request_slots: Tensor  # [sequences]: where each one's request-scoped state lies
    page_table: Tensor  # [sequences, any width]; entries past a sequence's length may hold anything
    most_rows: int  # no sequence has more rows
    adapter_slots: Tensor | None = None  # by request slot, at any stride; None if no row has an adapter
    images: ImageRows = ImageRows()
