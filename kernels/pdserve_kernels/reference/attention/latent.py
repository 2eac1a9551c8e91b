"""Latent attention, one sequence and one tile of rows at a time."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pdserve_kernels.interface import Batch, RowCache
from pdserve_kernels.reference.common import read_entries, tiles


@dataclass(frozen=True)
class LatentAttention:
    """Implements `Ops.latent_attention`."""

    activation_dtype: torch.dtype

    def plan(self, batch: Batch) -> Batch:
        return batch

    def run(
        self,
        folded: Tensor,
        tails: Tensor,
        cache: RowCache,
        plan: Batch,
        *,
        scale: float,
        chosen: Tensor | None = None,
    ) -> Tensor:
        _, heads, latent = folded.shape
        result = torch.empty(folded.shape, dtype=self.activation_dtype, device=folded.device)
        for sequence in torch.unique(plan.row_sequences):
            (own_rows,) = torch.where(plan.row_sequences == sequence)
            length = int(plan.positions[own_rows].max()) + 1
            for tile in tiles(len(own_rows), heads * length):
                rows = own_rows[tile]
                visible = _visible(plan.positions[rows], None if chosen is None else chosen[rows], length)
                (read,) = torch.where(visible.any(0))
                keys, hidden = read_entries(cache, plan.page_table[sequence], read), ~visible[:, None, read]
                logits = torch.cat([folded[rows], tails[rows]], dim=-1).double() @ keys.T * scale
                shares = logits.masked_fill_(hidden, -torch.inf).softmax(-1).masked_fill_(hidden, 0.0)
                result[rows] = (shares @ keys[:, :latent]).to(result.dtype)
        return result.flatten(1)


def _visible(positions: Tensor, chosen: Tensor | None, length: int) -> Tensor:
    """`[rows, length]`."""
    causal = torch.arange(length, device=positions.device) <= positions[:, None]
    if chosen is None:
        return causal
    marked = causal.new_zeros(len(positions), length + 2)
    return causal & marked.scatter_(1, chosen.long().clamp(-1, length) + 1, True)[:, 1:-1]
