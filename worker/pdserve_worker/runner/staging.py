"""Tensors that the host fills and the device reads, at addresses that never change."""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


class Staged:
    """Uploads values to a fixed tensor. On a CPU both sides are the same memory.

    A copy to a GPU is queued, not awaited. So write at most once between two waits for the device.
    """

    def __init__(self, device: torch.device, size: int, dtype: torch.dtype = torch.int32) -> None:
        self._source = torch.zeros(size, dtype=dtype, pin_memory=device.type == "cuda")
        self.host: NDArray[Any] = self._source.numpy()
        self.tensor = self._source if device.type == "cpu" else torch.zeros(size, dtype=dtype, device=device)

    def write(self, values: Sequence[float]) -> None:
        self.host[: len(values)] = values
        self.upload(len(values))

    def upload(self, count: int) -> None:
        if count and self.tensor is not self._source:
            self.tensor[:count].copy_(self._source[:count], non_blocking=True)


class StagedTable:
    """Rows of uneven length. Only the columns in use travel, since a long context makes it very wide."""

    def __init__(self, device: torch.device, rows: int, columns: int) -> None:
        self._compact = Staged(device, rows * columns) if device.type != "cpu" else None
        self.tensor: Tensor = torch.empty(rows, columns, dtype=torch.int32, device=device)
        self._host = self.tensor.numpy() if self._compact is None else self._compact.host

    def write(self, rows: list[list[int]]) -> None:
        count, width = len(rows), max(map(len, rows))
        host = self._host if self._compact is None else self._host[: count * width].reshape(count, width)
        for index, row in enumerate(rows):
            host[index, : len(row)] = row
        if self._compact is not None:
            self._compact.upload(count * width)
            self.tensor[:count, :width] = self._compact.tensor[: count * width].view(count, width)
