"""The protocol through which the rest of the worker runs a model."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from pdserve_api.errors import UserError
from pdserve_api.layout import Component
from pdserve_kernels.interface import Batch, Matrix
from pdserve_worker.cache.pool import Pool


class Cut(NamedTuple):
    """What goes on from one layer."""

    tail: int  # the rows of each sequence that must, if it has so many
    rows: int  # of all together: enough for the tails of all sequences but padding


class Model(Protocol):
    """What the engine needs of a loaded model: its sizes, its caches and a forward pass."""

    vocab_size: int
    hidden_size: int
    layer_count: int
    max_context: int
    components: tuple[Component, ...]
    embedding: Matrix
    head: Matrix

    def tails(self, read_rows: int, taps: Sequence[int], tap_rows: int | None) -> tuple[int, ...]:
        """How many of a sequence's last rows each of the last layers must finish. Only the last stage knows.

        The head reads the last `read_rows`, and a draft the last `tap_rows` of its taps, or all if None.
        """

    def forward(
        self, token_ids: Tensor, batch: Batch, pool: Pool, taps: Sequence[int] = (), cuts: Sequence[Cut] = ()
    ) -> tuple[Tensor, list[Tensor]]:
        """Writes the rows' state to `pool`. Returns the head's input, and the tapped residual streams.

        Tap `i` is the unnormalised stream after `i` layers, so 0 is the embedding. The tap one past
        `layer_count` is the head's input, and -1 is the whole residual that leaves the last layer.

        `cuts` has one for each of `tails`, or none. They change neither the pool nor a row that is read.
        """


def context_within(limit: int, max_context: int | None) -> int:
    if max_context is not None and max_context > limit:
        raise UserError(f"model.maxContext is {max_context}, but this model's limit is {limit}")
    return max_context or limit
