"""Linear layers with LoRA, in torch."""

from collections.abc import Callable

import torch
from torch import Tensor

from pdserve_kernels.interface import Activation, Batch, Matrix
from pdserve_kernels.interface.adapters import LowRank
from pdserve_kernels.reference.common import activate


class Adapters:
    def __init__(self, affine: Callable[..., Tensor], dtype: torch.dtype) -> None:
        """`affine` multiplies by a matrix, and adds any number of terms, in float64."""
        self._affine = affine
        self._dtype = dtype

    def plan(self, batch: Batch) -> Tensor:
        assert batch.adapter_slots is not None
        return batch.adapter_slots[batch.request_slots[batch.row_sequences]]

    def linear(
        self,
        x: Tensor,
        weight: Matrix,
        adapters: LowRank,
        plan: Tensor,
        *,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        return self._affine(x, weight, bias, residual, _low_rank(x, adapters, plan)).to(self._dtype)

    def gated_linear(
        self, x: Tensor, weight: Matrix, adapters: LowRank, plan: Tensor, activation: Activation
    ) -> Tensor:
        gate, up = self._affine(x, weight, _low_rank(x, adapters, plan)).chunk(2, dim=1)
        return activate(gate, up, activation).to(self._dtype)


def _low_rank(x: Tensor, adapters: LowRank, slots: Tensor) -> Tensor:
    result = x.new_zeros(len(x), sum(adapters.widths), dtype=torch.float64)
    for slot in set(slots.tolist()):
        rows, entries = slots == slot, adapters.index[:, slot].tolist()
        for part, (rank, *offsets) in zip(result.split_with_sizes(adapters.widths, 1), entries, strict=True):
            down, up = (
                adapters.values[offset : offset + rank * width].view(rank, width).double()
                for offset, width in zip(offsets, (x.shape[1], part.shape[1]), strict=True)
            )
            part[rows] = x[rows].double() @ down.T @ up
    return result
