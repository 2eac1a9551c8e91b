"""Attention as an object with `plan` and `run`, and its commonest kind: over paged keys and values."""

from dataclasses import dataclass
from typing import Protocol, TypeVar

from torch import Tensor

from pdserve_kernels.interface.batch import Batch
from pdserve_kernels.interface.rowwise import Norm

Plan = TypeVar("Plan")
Plan_co = TypeVar("Plan_co", covariant=True)


@dataclass(frozen=True, slots=True)
class KVCache:
    """One layer's view of the pool. Only the page stride is not contiguous.

    Rows that were never written may hold anything, NaN included. FP8 has no scales, saturates at 448, and
    is not for rings.
    """

    keys: Tensor  # [pages, kv_heads, page_tokens, head_dim], float32, bfloat16 or float8_e4m3fn
    values: Tensor  # the same
    table_tokens: int = 0  # of a ring: the tokens in one of the pool's pages, which bound a context


class Planned(Protocol[Plan_co]):
    """Attention whose plan follows from the batch alone."""

    def plan(self, batch: Batch) -> Plan_co:
        """Prepares what all layers of a step share. Like any op, it may be captured."""


class PagedAttention(Planned[Plan], Protocol[Plan]):
    def run(
        self,
        queries: Tensor,
        cache: KVCache,
        plan: Plan,
        *,
        scale: float,
        window: int | None = None,
        causal: bool = True,
        anchored: bool = False,
        sinks: Tensor | None = None,
        staged: KVCache | None = None,
    ) -> Tensor:
        """Grouped-query attention over the cache, which already holds these rows' keys and values.

        A row at position `t` sees the keys at `s <= t`, or all of its sequence's keys if not
        `causal`. A `window` also hides those at `s <= t - window`. If `anchored`, as in a draft's
        block, `t` in that bound is the position of the sequence's first row, for all of its rows.

        `sinks`, float32 `[heads]`, are scores that count in each head's softmax, but have no value.

        With `staged` rows from `rope_and_stage`, the cache is a ring that holds only the positions before
        them. It has a page for each request slot, with position `t` in row `t % page_tokens`.
        """


class KVCacheOps(Protocol):
    def rope_and_cache(
        self,
        qkv: Tensor,
        rotary: Tensor,
        cache: KVCache,
        batch: Batch,
        *,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
        value_norm: Norm | None = None,
    ) -> Tensor:
        """Normalises each query and key head, rotates its halves, and stores keys and values.

        `qkv` is `[rows, (heads + 2 * kv_heads) * head_dim]`, and `heads` may be 0. `rotary` is float32
        `[max_positions, rotated]`: cosines, then sines. Only a head's first `rotated` values turn.
        Returns the queries, `[rows, heads * head_dim]`.
        """

    def rope_and_stage(
        self, qkv: Tensor, rotary: Tensor, ring: KVCache, batch: Batch, **norms: Norm | None
    ) -> tuple[Tensor, KVCache]:
        """Like `rope_and_cache`, but returns the keys and values too, in a page for each row.

        A chunk may be longer than a ring, which is therefore written only after the step has read it.
        """

    def write_kv_ring(self, staged: KVCache, ring: KVCache, batch: Batch) -> None:
        """Copies as many of each sequence's last rows as the ring holds."""
