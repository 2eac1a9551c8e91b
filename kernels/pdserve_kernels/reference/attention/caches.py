"""Rotates, pools and encodes rows, and stores them in rings and pages."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pdserve_kernels.formats import RowFormat
from pdserve_kernels.interface import Batch, Norm, Pooling
from pdserve_kernels.reference.common import look_back, rms


@dataclass(frozen=True)
class Caches:
    """Implements `Ops.caches`."""

    activation_dtype: torch.dtype

    def rotate(
        self,
        x: Tensor,
        rotary: Tensor,
        positions: Tensor,
        *,
        width: int,
        norm: Norm | None = None,
        ratio: int = 1,
        row_format: RowFormat | None = None,
    ) -> Tensor:
        heads = torch.unflatten(x.double(), 1, (-1, width))
        if norm is not None:
            heads = rms(heads, norm.eps) * norm.weight
        heads = _rotated(heads, rotary, positions // ratio * ratio)
        return (row_format.encode(heads) if row_format else heads.to(self.activation_dtype)).flatten(1)

    def rotate_tails(
        self, x: Tensor, rotary: Tensor, positions: Tensor, *, width: int, inverse: bool = False
    ) -> None:
        heads = torch.unflatten(x, 1, (-1, width))
        heads.copy_(_rotated(heads.double(), rotary, positions, -1 if inverse else 1))

    def write_ring(self, rows: Tensor, ring: Tensor, batch: Batch) -> None:
        size = ring.shape[1]
        (kept,) = torch.where(batch.positions >= batch.lengths[batch.row_sequences] - size)
        ring[batch.request_slots[batch.row_sequences[kept]], batch.positions[kept] % size] = rows[kept]

    def write_entries(self, rows: Tensor, cache: Tensor, batch: Batch, *, ratio: int) -> None:
        closing = _closing_rows(batch, ratio)
        entries = batch.cache_locations[closing] // ratio
        cache[entries // cache.shape[1], entries % cache.shape[1]] = rows[closing]

    def compress(self, projected: Tensor, ring: Tensor, batch: Batch, pooling: Pooling) -> Tensor:
        ratio, width, groups = pooling.ratio, len(pooling.norm.weight), 1 + pooling.overlap
        result = projected.new_zeros(len(projected), width, dtype=self.activation_dtype)
        if not len(closing := _closing_rows(batch, ratio)):
            return result
        positions, tokens = look_back(projected, ring, batch, closing, groups * ratio)
        values, gates = tokens.double().chunk(2, dim=-1)
        if pooling.gate_bias is not None:
            gates = gates + pooling.gate_bias.repeat(groups, 1)
        if pooling.overlap:
            absent = positions[..., None] < 0
            values, gates = (
                torch.cat([part[:, :ratio, :width], part[:, ratio:, width:]], dim=1).masked_fill(absent, fill)
                for part, fill in ((values, 0.0), (gates, -torch.inf))
            )
        pooled = (gates.softmax(1) * values).sum(1)
        result[closing] = (rms(pooled, pooling.norm.eps) * pooling.norm.weight).to(result.dtype)
        return result


def _rotated(heads: Tensor, rotary: Tensor, positions: Tensor, direction: int = 1) -> Tensor:
    cos, sin = rotary.index_select(0, positions).double()[:, None].chunk(2, dim=-1)
    plain, tail = heads.tensor_split([heads.shape[2] - rotary.shape[1]], dim=-1)
    even, odd, sin = tail[..., 0::2], tail[..., 1::2], sin * direction
    pairs = torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=-1)
    return torch.cat([plain, pairs.flatten(2)], dim=-1)


def _closing_rows(batch: Batch, ratio: int) -> Tensor:
    return torch.where(batch.positions % ratio == ratio - 1)[0]
