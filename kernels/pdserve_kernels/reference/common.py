"""Helpers that several of the reference ops share."""

import torch
from torch import Tensor

from pdserve_kernels.interface import Activation, Batch, RowCache

VALUES_AT_ONCE = 1 << 20  # in any float64 temporary that would otherwise grow with the context


def tiles(count: int, values_each: int) -> list[slice]:
    step = max(1, VALUES_AT_ONCE // max(1, values_each))
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def rms(x: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def activate(gates: Tensor, ups: Tensor, activation: Activation) -> Tensor:
    match activation:
        case "silu":
            return torch.nn.functional.silu(gates) * ups
        case "gelu":
            return torch.nn.functional.gelu(gates, approximate="tanh") * ups
        case "swigluoai":
            return gates * (1.702 * gates).sigmoid() * (ups + 1)


def read_entries(cache: RowCache, pages: Tensor, entries: Tensor) -> Tensor:
    """Some entries of the sequence that has these pages, in float64."""
    size = cache.rows.shape[1]
    return cache.row_format.decode(cache.rows[pages[entries // size], entries % size], cache.width).double()


def best(scores: Tensor, count: int, allowed: Tensor | None = None) -> Tensor:
    """int32 `[rows, count]`: each row's best allowed columns, ascending, then -1."""
    columns = scores.shape[1]
    finite = scores.float().nan_to_num(-torch.inf, torch.inf, -torch.inf) + 0.0  # the sum makes -0 into 0
    bits = finite.view(torch.int32).long()
    # No two keys are equal, so `topk` has no tie to break.
    keys = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits) * 2**31 - torch.arange(columns, device=bits.device)
    if allowed is not None:
        keys = keys.masked_fill(~allowed, torch.iinfo(torch.int64).min)
    chosen = keys.topk(min(count, columns), sorted=False).indices
    if allowed is not None:
        chosen = chosen.masked_fill(~allowed.gather(1, chosen), columns)
    chosen = chosen.sort().values.int()
    padding = (0, count - chosen.shape[1])
    return torch.nn.functional.pad(chosen.masked_fill(chosen == columns, -1), padding, value=-1)


def look_back(own: Tensor, ring: Tensor, batch: Batch, rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The `count` positions that end at each of `rows`, oldest first, and what was recorded at them.

    A position before the start is negative, and its record is junk.
    """
    back = torch.arange(count - 1, -1, -1, device=own.device)
    sequences = batch.row_sequences[rows, None]
    positions, own_rows = batch.positions[rows, None] - back, rows[:, None] - back
    history = ring[batch.request_slots[sequences], positions % ring.shape[1]]
    is_own = own_rows >= batch.row_starts[sequences]
    return positions, torch.where(is_own[..., None], own[own_rows.clamp(min=0)], history)
