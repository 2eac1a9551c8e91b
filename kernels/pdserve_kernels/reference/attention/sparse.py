"""Turns chosen entries into addresses, and attends to those."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pdserve_kernels.interface import Batch, Rotation, RowCache, Selection
from pdserve_kernels.reference.attention.caches import Caches
from pdserve_kernels.reference.common import tiles


@dataclass(frozen=True)
class SparseAttention:
    """Implements `Ops.sparse_attention`."""

    activation_dtype: torch.dtype

    def plan(
        self,
        batch: Batch,
        topk_indices: Tensor | None,
        query_pos: Tensor,
        query_sequences: Tensor,
        *,
        ring: RowCache,
        window: int,
        compressed: RowCache | None = None,
        ratio: int = 1,
        causal: bool = True,
    ) -> Selection:
        sequences, t = query_sequences[:, None], query_pos[:, None]
        first_row, length = batch.row_starts[sequences], batch.lengths[sequences]
        first_position = length - (batch.row_starts[sequences + 1] - first_row)
        start = (t + 1 - window if causal else first_position - window).clamp(min=0)
        span = torch.zeros_like(t) if compressed is None else (t + 1) // ratio
        if topk_indices is not None:
            span = span.clamp(max=topk_indices.shape[1])
        lengths = span + (t + 1 if causal else length) - start
        columns = torch.arange(int(lengths.max()), dtype=torch.int32, device=t.device)

        ring_base, (slots, size, _) = len(batch.positions), ring.rows.shape
        positions = start + columns - span
        addresses = torch.where(
            positions >= first_position,
            first_row + positions - first_position,
            ring_base + batch.request_slots[sequences] * size + positions % size,
        )
        if compressed is not None:
            widest, page_rows = int(span.max()), compressed.rows.shape[1]
            in_span = columns[:widest] < span
            entries = columns[:widest] if topk_indices is None else topk_indices[:, :widest]
            entries = torch.where(in_span, entries, -1)
            pages = batch.page_table[sequences, entries.clamp(min=0) // page_rows]
            stored = ring_base + slots * size + pages * page_rows + entries % page_rows
            stored = stored.masked_fill(entries < 0, -1)
            addresses[:, :widest] = torch.where(in_span, stored, addresses[:, :widest])
        return Selection(addresses.masked_fill(columns >= lengths, -1), span[:, 0], lengths[:, 0])

    def run(
        self,
        queries: Tensor,
        own: Tensor,
        ring: RowCache,
        compressed: RowCache | None,
        selection: Selection,
        *,
        sinks: Tensor,
        scale: float,
        rotation: Rotation | None = None,
    ) -> Tensor:
        if rotation:
            caches, angles = Caches(self.activation_dtype), (rotation.rotary, rotation.positions)
            queries = caches.rotate(queries, *angles, width=ring.width, norm=rotation.norm)
            attended = self.run(queries, own, ring, compressed, selection, sinks=sinks, scale=scale)
            caches.rotate_tails(attended, *angles, width=ring.width, inverse=True)
            return attended
        heads = torch.unflatten(queries, 1, (-1, ring.width))
        result = torch.empty_like(heads, dtype=self.activation_dtype)
        for tile in tiles(len(heads), selection.addresses.shape[1] * ring.width):
            addresses = selection.addresses[tile]
            rows = _gather(addresses, own, ring, compressed)
            logits = (heads[tile].double() @ rows.mT * scale).masked_fill_(addresses[:, None] < 0, -torch.inf)
            logits = torch.cat([logits, sinks.double().expand(len(logits), -1)[..., None]], dim=-1)
            result[tile] = logits.softmax(-1)[..., :-1] @ rows
        return result.flatten(1)


def _gather(addresses: Tensor, own: Tensor, ring: RowCache, compressed: RowCache | None) -> Tensor:
    """float64 `[*addresses.shape, width]`, with zeros for -1. Each distinct row is decoded once."""
    distinct, inverse = torch.unique(addresses, return_inverse=True)
    bases = [0, len(own), len(own) + ring.rows.shape[0] * ring.rows.shape[1]]
    cuts = torch.searchsorted(distinct, distinct.new_tensor(bases)).tolist()
    holes, in_own, in_ring, in_compressed = distinct.tensor_split(cuts)
    window = torch.cat([own[in_own], _take(ring, in_ring - bases[1])])
    parts = [own.new_zeros(len(holes), ring.width), ring.row_format.decode(window, ring.width)]
    if compressed is not None and len(in_compressed):
        parts.append(compressed.row_format.decode(_take(compressed, in_compressed - bases[2]), ring.width))
    return torch.nn.functional.embedding(inverse, torch.cat(parts).double())


def _take(cache: RowCache, rows: Tensor) -> Tensor:
    return cache.rows[rows // cache.rows.shape[1], rows % cache.rows.shape[1]]
