"""Reads parts of a safetensors file, since the library's `pread` backend reads only whole tensors."""

import json
import mmap
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

_CHUNK_BYTES = 2**20


class StoredTensor(NamedTuple):
    path: Path
    dtype: str
    shape: list[int]
    start: int
    end: int

    def chunks(self) -> Iterator[bytes]:
        return self._bytes(range(self.start, self.end, _CHUNK_BYTES), _CHUNK_BYTES)

    def end_rows(self, count: int) -> Iterator[bytes]:
        """The first rows, and the last."""
        size = (self.end - self.start) // self.shape[0] * count
        return self._bytes((self.start, self.end - size), size)

    def map(self, dtype: torch.dtype) -> Tensor:
        """Read-only pages of the file itself. They change with it, so copy what must last."""
        lead = self.start % mmap.ALLOCATIONGRANULARITY
        with self.path.open("rb") as file:
            offset = self.start - lead
            pages = mmap.mmap(file.fileno(), self.end - offset, access=mmap.ACCESS_READ, offset=offset)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            return torch.frombuffer(pages, dtype=dtype, offset=lead).view(self.shape)

    def _bytes(self, starts: range | tuple[int, int], size: int) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            for start in starts:
                yield os.pread(file.fileno(), min(size, self.end - start), start)


def stored_tensors(path: Path) -> dict[str, StoredTensor]:
    """The library must have opened the file first, since it is what checks the header."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data = file.tell()
    header.pop("__metadata__", None)
    return {
        name: StoredTensor(path, entry["dtype"], entry["shape"], *(data + at for at in entry["data_offsets"]))
        for name, entry in header.items()
    }
