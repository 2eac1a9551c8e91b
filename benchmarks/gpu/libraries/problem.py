"""Defines a problem that several kernels solve, and its inputs, which are the same in every process."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pdserve_api.layout import GPU_PAGE_SIZE
from pdserve_kernels.interface import Batch, Ops
from pdserve_kernels.select import load_ops

OWN = "pdserve"
PAGE = GPU_PAGE_SIZE


class Size(NamedTuple):
    """A batch. The first sequence's last row, the *probe*, has the same inputs at every size."""

    sequences: int
    rows: int = 1  # of each

    @property
    def total(self) -> int:
        return self.sequences * self.rows

    def __str__(self) -> str:
        return str(self.sequences) if self.rows == 1 else f"{self.sequences} x {self.rows}"


class Call(NamedTuple):
    run: Callable[[], Tensor]  # what is timed
    finish: Callable[[Tensor], Tensor] = lambda result: result  # to what every kernel gives, row by row


@dataclass(frozen=True)
class Inputs:
    """Draws tensors by name."""

    device: torch.device

    def ops(self) -> Ops:
        return load_ops("reference" if self.device.type == "cpu" else "triton", self.device, torch.bfloat16)

    def generator(self, name: str) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))

    def normal(self, name: str, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape, generator=self.generator(name), device=self.device, dtype=dtype)

    def rows(self, name: str, size: Size, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        before = self.normal(f"{name} before", size.rows - 1, *shape, dtype=dtype)
        after = self.normal(f"{name} after", size.total - size.rows, *shape, dtype=dtype)
        return torch.cat([before, self.normal(name, 1, *shape, dtype=dtype), after])

    def numbers(self, count: int) -> Tensor:
        return torch.arange(count, dtype=torch.int32, device=self.device)

    def batch(self, size: Size, context: int) -> Batch:
        """Each sequence has `context` tokens with its rows. Pages and slots are in order."""
        sequences = self.numbers(size.total) // size.rows
        positions = self.numbers(size.total) % size.rows + context - size.rows
        return Batch(
            positions=positions,
            cache_locations=sequences * context + positions,
            row_sequences=sequences,
            row_starts=self.numbers(size.sequences + 1) * size.rows,
            lengths=self.numbers(size.sequences).fill_(context),
            request_slots=self.numbers(size.sequences),
            page_table=self.numbers(size.sequences * context // PAGE).view(size.sequences, -1),
            most_rows=size.rows,
        )


Sized = Callable[[Size], Call]
Kernel = Callable[[Inputs], Sized]  # it imports its library, and prepares what all sizes share


@dataclass(frozen=True)
class Problem:
    sizes: tuple[Size, ...]
    kernels: Mapping[str, Kernel]  # by library
