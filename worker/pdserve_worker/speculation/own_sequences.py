"""Shares a draft's sequences among tensor-parallel ranks, so that none holds the logits of all."""

from dataclasses import dataclass, fields

import torch
from torch import Tensor

from pdserve_kernels.interface import SamplingRows
from pdserve_worker.distributed.group import Group


@dataclass(frozen=True)
class OwnSequences:
    """Selects this rank's run of `count` sequences. Tensors have the same number of rows for each."""

    group: Group
    count: int

    def padded(self, x: Tensor) -> Tensor:
        """Adds copies of the last sequence, which even the shares out."""
        if not (missing := -self.count % self.group.size):
            return x
        return torch.cat([x, *[x[-(len(x) // self.count) :]] * missing])

    def take(self, x: Tensor) -> Tensor:
        return x if self.group.size == 1 else self.padded(x).chunk(self.group.size)[self.group.rank]

    def sampling(self, rows: SamplingRows) -> SamplingRows:
        return SamplingRows(*(self.take(getattr(rows, field.name)) for field in fields(rows)))

    def gather(self, own: Tensor) -> Tensor:
        """From a row for each of this rank's sequences to one for each of all."""
        return own if self.group.size == 1 else self.group.gather(own).flatten(0, 1)[: self.count]
