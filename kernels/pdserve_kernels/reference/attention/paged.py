"""Computes paged attention without a host read: each sequence scores as many rows as any may have."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pdserve_kernels.interface import Batch, KVCache
from pdserve_kernels.reference.common import tiles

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
        sinks: Tensor | None = None,
        staged: KVCache | None = None,
    ) -> Tensor:
        scaled = queries.double() * scale
        if staged is not None:
            assert window is not None
            return _attend_in_ring(scaled, cache, staged, plan, window, sinks, causal).to(
                self.activation_dtype
            )
        mixed = attend(scaled, cache, plan, window=window, causal=causal, anchored=anchored, sinks=sinks)
        return mixed.to(self.activation_dtype)


def attend(
    queries: Tensor,
    cache: KVCache,
    batch: Batch,
    *,
    window: int | None,
    causal: bool,
    anchored: bool,
    sinks: Tensor | None = None,
) -> Tensor:
    """Takes scaled float64 queries, `[rows, heads * head_dim]`, and returns the same shape."""
    _, kv_heads, page_tokens, head_dim = cache.keys.shape
    grouped = torch.unflatten(queries, 1, (kv_heads, -1, head_dim))
    result = torch.zeros_like(grouped)
    offsets = torch.arange(min(batch.most_rows, len(queries)), device=queries.device)
    columns = torch.arange(batch.page_table.shape[1] * page_tokens, device=queries.device)
    step = max(1, _SCORES_AT_ONCE // max(1, len(columns) * kv_heads * grouped.shape[2]))

    for sequence, length in enumerate(batch.lengths):
        start, end = batch.row_starts[sequence], batch.row_starts[sequence + 1]
        live = columns < length
        if window is not None:
            live &= columns > length - (end - start) - window
        keys = _gather(cache.keys, batch.page_table[sequence], live)
        values = _gather(cache.values, batch.page_table[sequence], live)
        for block in (start.clamp(max=len(queries) - len(offsets)) + offsets).split(step):
            is_own = ((block >= start) & (block < end))[:, None, None, None]
            positions = batch.positions[block, None]
            visible = live & (columns <= (positions if causal else length))
            if window is not None and not anchored:  # `live` already holds the first row's bound
                visible = visible & (columns > positions - window)
            scores = torch.einsum("rhgd,hsd->hgrs", grouped[block], keys).masked_fill_(~visible, -torch.inf)
            mixed = torch.einsum("hgrs,hsd->rhgd", _weights(scores, sinks), values)
            result[block] = torch.where(is_own, mixed, result[block])
    return result.flatten(1)


def _attend_in_ring(
    queries: Tensor,
    ring: KVCache,
    staged: KVCache,
    batch: Batch,
    window: int,
    sinks: Tensor | None,
    causal: bool,
) -> Tensor:
    """Each row gathers its own window."""
    _, kv_heads, size, head_dim = ring.keys.shape
    grouped = torch.unflatten(queries, 1, (kv_heads, -1, head_dim))
    result = torch.zeros_like(grouped)
    rows = torch.arange(len(queries), device=queries.device)
    back = torch.arange(0 if causal else 1 - batch.most_rows, window, device=queries.device)
    for tile in tiles(len(queries), len(back) * kv_heads * head_dim):
        sequences = batch.row_sequences[tile, None]
        positions, own_rows = batch.positions[tile, None] - back, rows[tile, None] - back
        is_own = own_rows >= batch.row_starts[sequences]
        is_absent = (positions < 0) | (positions >= batch.lengths[sequences])
        keys, values = (
            torch.where(
                is_own[..., None, None],
                own[own_rows.clamp(0, len(queries) - 1), :, 0],
                earlier[batch.request_slots[sequences], :, positions % size],
            )
            .double()
            .masked_fill(is_absent[..., None, None], 0.0)
            for own, earlier in ((staged.keys, ring.keys), (staged.values, ring.values))
        )
        scores = torch.einsum("rhgd,rshd->hgrs", grouped[tile], keys).masked_fill(is_absent, -torch.inf)
        result[tile] = torch.einsum("hgrs,rshd->rhgd", _weights(scores, sinks), values)
    return result.flatten(1)


def _weights(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """Takes `[kv_heads, group, rows, keys]`."""
    if sinks is None:
        return scores.softmax(-1)
    column = sinks.view(*scores.shape[:2], 1, 1).expand(*scores.shape[:3], 1)
    return torch.cat([scores, column], dim=-1).softmax(-1)[..., :-1]


def _gather(pool: Tensor, pages: Tensor, live: Tensor) -> Tensor:
    """One sequence's `[kv_heads, positions, head_dim]`, with zeros wherever the pool may hold junk."""
    rows = pool.index_select(0, pages.clamp(0, len(pool) - 1)).transpose(0, 1).flatten(1, 2)
    return torch.where(live[:, None], rows.double(), 0.0)
