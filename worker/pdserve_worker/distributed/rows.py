"""Splits a batch's rows for context parallelism. Every rank still keeps whole caches."""

from dataclasses import replace

import torch
from torch import Tensor

from pdserve_kernels.interface import Batch
from pdserve_worker.distributed.group import Group


class OwnRows:
    """Selects this rank's rows, and gathers all ranks' results.

    Ranks take rows in turn, since later rows cost more. Copies of the last row even the shares out.
    """

    def __init__(self, batch: Batch, group: Group) -> None:
        self._group = group
        self._rows = rows = len(batch.positions)
        self.batch = batch  # its per-row fields are this rank's; those of sequences stay whole
        if group.size > 1:
            turns = torch.arange(-(-rows // group.size), device=batch.positions.device)
            self._index = (turns * group.size + group.rank).clamp(max=rows - 1)
            own = {
                name: self.take(getattr(batch, name))
                for name in ("positions", "cache_locations", "row_sequences")
            }
            self.batch = replace(batch, **own)  # type: ignore[arg-type]

    def take(self, whole: Tensor) -> Tensor:
        return whole if self._group.size == 1 else whole.index_select(0, self._index)

    def gather(self, own: Tensor) -> Tensor:
        if self._group.size == 1:
            return own
        return self._group.gather(own).transpose(0, 1).flatten(0, 1)[: self._rows]
