"""Computes paged attention without a host read: each row scores all sequences, and keeps its own."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pdserve_kernels.interface import Batch, KVCache

_SCORES_AT_ONCE = 1 << 21


@dataclass(frozen=True)
class PagedAttention:
    """Implements `Ops.paged_attention`."""

    activation_dtype: torch.dtype

    def plan(self, batch: Batch) -> Batch:
        return batch

    def run(
        self,
        queries: Tensor,
        cache: KVCache,
        plan: Batch,
        *,
        scale: float,
        window: int | None = None,
        causal: bool = True,
        anchored: bool = False,
    ) -> Tensor:
        scaled = queries.double() * scale
        mixed = attend(scaled, cache, plan, window=window, causal=causal, anchored=anchored)
        return mixed.to(self.activation_dtype)


def attend(
    queries: Tensor, cache: KVCache, batch: Batch, *, window: int | None, causal: bool, anchored: bool
) -> Tensor:
    """Takes scaled float64 queries, `[rows, heads * head_dim]`, and returns the same shape."""
    _, kv_heads, page_tokens, head_dim = cache.keys.shape
    grouped = torch.unflatten(queries, 1, (kv_heads, -1, head_dim))
    result = torch.zeros_like(grouped)
    rows = torch.arange(len(queries), device=queries.device)
    columns = torch.arange(batch.page_table.shape[1] * page_tokens, device=queries.device)
    step = max(1, _SCORES_AT_ONCE // max(1, len(columns) * kv_heads * grouped.shape[2]))

    for sequence, length in enumerate(batch.lengths):
        start, end = batch.row_starts[sequence], batch.row_starts[sequence + 1]
        live = columns < length
        if window is not None:
            live &= columns > length - (end - start) - window
        keys = _gather(cache.keys, batch.page_table[sequence], live)
        values = _gather(cache.values, batch.page_table[sequence], live)
        is_own = ((rows >= start) & (rows < end))[:, None, None, None]
        for first in range(0, len(queries), step):
            block = slice(first, first + step)
            positions = batch.positions[block, None]
            visible = live & (columns <= (positions if causal else length))
            if window is not None and not anchored:  # `live` already holds the first row's bound
                visible = visible & (columns > positions - window)
            scores = torch.einsum("rhgd,hsd->hgrs", grouped[block], keys).masked_fill_(~visible, -torch.inf)
            mixed = torch.einsum("hgrs,hsd->rhgd", scores.softmax(-1), values)
            result[block] = torch.where(is_own[block], mixed, result[block])
    return result.flatten(1)


def _gather(pool: Tensor, pages: Tensor, live: Tensor) -> Tensor:
    """One sequence's `[kv_heads, positions, head_dim]`, with zeros wherever the pool may hold junk."""
    rows = pool.index_select(0, pages.clamp(0, len(pool) - 1)).transpose(0, 1).flatten(1, 2)
    return torch.where(live[:, None], rows.double(), 0.0)
