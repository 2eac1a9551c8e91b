"""The ops that models are written against.

Batches are flat: the rows of all sequences, back to back. No op reads a tensor's values on the host.
The native and reference ops are *batch-invariant*: a row's result depends on that row's inputs alone,
bit for bit, and not on its neighbours, the page size, the order of pages or the number of threads. The
Triton ops choose their order of summation by the batch, so there it holds up to rounding.

Activations have the dtype `Ops.activation_dtype`, unit stride in their last dimension and any row
stride. Indices are int32. Results are new tensors unless an op says otherwise.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")


@dataclass(frozen=True, slots=True)
class Matrix:
    """A linear layer's weight, in a layout known only to the ops that packed it."""

    data: Tensor
    outputs: int
    inputs: int


@dataclass(frozen=True, slots=True)
class KVCache:
    """One layer's view of the pool. Only the page stride is not contiguous.

    Rows that were never written may hold anything, NaN included.
    """

    keys: Tensor  # [pages, kv_heads, page_tokens, head_dim], float32 or bfloat16
    values: Tensor  # the same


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


@dataclass(frozen=True, slots=True)
class Norm:
    weight: Tensor  # float32 [width]
    eps: float


@dataclass(frozen=True, slots=True)
class SamplingRows:
    """One entry for each row of logits. Each tensor is contiguous."""

    temperature: Tensor  # float32; 0 takes the argmax, and the lowest index on a tie
    top_k: Tensor  # int32; 0 keeps all
    top_p: Tensor  # float32; 1 keeps all
    min_p: Tensor  # float32; 0 keeps all
    seed: Tensor  # int64, used as 64 raw bits
    position: Tensor  # int32: where the sampled token will sit


class Ops(Protocol):
    name: str
    device: torch.device
    activation_dtype: torch.dtype

    def set_threads(self, count: int) -> None:
        """Cheap enough to call before every step. Threads sleep when there is no work."""

    def capture(self, function: Callable[[], Result]) -> Callable[[], Result]:
        """Returns a callable with the effect of `function`, which may replay it as a graph.

        `function` must compute only through these ops and views, on tensors whose addresses and
        shapes never change. It may run more than once for a call, so it must be idempotent. Its result is
        valid until the next call of any captured function begins, so it cannot be the input of another.
        """

    def pack(self, weight: Tensor) -> Matrix:
        """Takes `[outputs, inputs]` of any size, on any device, in float32 or bfloat16."""

    def pack_gated(self, gate: Tensor, up: Tensor) -> Matrix:
        """Packs the two weights of `gated_linear`."""

    def embed(self, ids: Tensor, table: Matrix) -> Tensor:
        """Rows of a packed weight, so that a tied embedding is stored once."""

    def linear(
        self, x: Tensor, weight: Matrix, *, bias: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """`x @ weight.T + bias + residual`. The bias is float32."""

    def gated_linear(self, x: Tensor, weight: Matrix) -> Tensor:
        """`silu(x @ gate.T) * (x @ up.T)`."""

    def logits(self, x: Tensor, weight: Matrix, *, residual: Tensor | None = None) -> Tensor:
        """Like `linear`, but the result and the residual are float32."""

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    def take_rows(self, x: Tensor, index: Tensor) -> Tensor: ...

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        """Joins `[rows, width]` tensors along the width."""

    def rope_and_cache(
        self,
        qkv: Tensor,
        rotary: Tensor,
        cache: KVCache,
        batch: Batch,
        *,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
    ) -> Tensor:
        """Normalises each query and key head, rotates its halves, and stores keys and values.

        `qkv` is `[rows, (heads + 2 * kv_heads) * head_dim]`, and `heads` may be 0. `rotary` is float32
        `[max_positions, head_dim]`: cosines, then sines. Returns the queries, `[rows, heads * head_dim]`.
        """

    def attention(
        self,
        queries: Tensor,
        cache: KVCache,
        batch: Batch,
        *,
        scale: float,
        window: int | None = None,
        causal: bool = True,
        anchored: bool = False,
    ) -> Tensor:
        """Grouped-query attention over the cache, which already holds these rows' keys and values.

        A row at position `t` sees the keys at `s <= t`, or all of its sequence's keys if not
        `causal`. A `window` also hides those at `s <= t - window`. If `anchored`, as in a draft's
        block, `t` in that bound is the position of the sequence's first row, for all of its rows.
        """

    def sample(self, logits: Tensor, rows: SamplingRows, *, token_ids: Tensor | None = None) -> Tensor:
        """Gumbel-max over float32 `[rows, columns]` logits. Returns int32 token ids.

        Applies temperature, top-k, top-p and min-p in that order, as transformers does; of equal
        logits the lower column is kept. The noise depends on (seed, position, token id) alone.
        `token_ids` gives each column's id, ascending, where a draft has a reduced vocabulary.
        NaN counts as minus infinity, and a row without a finite maximum takes the argmax.
        """

    def logprobs(self, logits: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, Tensor, Tensor]:
        """Each token's log-softmax `[rows]`, then the ids and values of the best `[rows, top]`."""

    def accept(self, proposed: Tensor, sampled: Tensor) -> Tensor:
        """Compares drafted `[sequences, block]` tokens with the target's `[sequences, block + 1]`.

        Returns `[sequences, block + 2]`: the sampled tokens, then how many leading proposals equal them.
        The native ops cannot capture it.
        """
