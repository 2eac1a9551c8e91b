"""The products and the attention of a vision tower. The rest of its arithmetic is torch's.

A tower's shapes follow from the image alone, so these ops need not be batch-invariant. They give the same
bits for the same shapes, whatever the number of threads.
"""

from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import Tensor


class Resizer(Protocol):
    """Resizes an image on the device, and gives the bytes that Pillow does."""

    filters: frozenset[int]  # those that it has, by Pillow's numbers

    def __call__(self, image: Tensor, size: tuple[int, int], resample: int) -> Iterator[Tensor]:
        """Takes contiguous uint8 `[height, width, 3]`, and the new size. Yields after each axis."""


class VisionOps(Protocol):
    device: torch.device
    dtype: torch.dtype  # of activations
    block_rows: int  # the most rows that should be computed at once
    block_scores: int  # the same for a block's rows times its keys
    head_multiple: int  # heads are padded with zeros to a multiple of it
    resizer: Resizer | None  # none on a CPU, where Pillow does it outside the steps

    def pack(self, weight: Tensor) -> Any:
        """Takes `[outputs, inputs]`, on any device."""

    def linear(self, x: Tensor, weight: Any, bias: Tensor | None, residual: Tensor | None) -> Tensor:
        """`x @ weight.T + bias + residual`, for `[rows, inputs]`."""

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """Each query sees all keys of its tile. All are `[tiles, heads, rows, width]`, as is the result."""
