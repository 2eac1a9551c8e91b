"""Reads parts of a safetensors file, since the library's `pread` backend reads only whole tensors."""

import io
import json
import mmap
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from pdserve_api.errors import UserError

_CHUNK_BYTES = 2**19  # fits a core's cache
_WINDOW_BYTES = 2**24


class StoredTensor(NamedTuple):
    path: Path
    dtype: str
    shape: list[int]
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start

    def equals(self, other: "StoredTensor") -> bool:
        is_alike = (self.dtype, self.shape) == (other.dtype, other.shape)
        return is_alike and all(a == b for a, b in zip(self.chunks(), other.chunks(), strict=True))

    def read_into(self, target: memoryview) -> Iterator[memoryview]:
        """Fills `target`, and yields each chunk of it as it arrives."""
        with self._open() as file:
            file.seek(self.start)
            for at in range(0, self.size, _CHUNK_BYTES):
                chunk = target[at : at + _CHUNK_BYTES]
                if file.readinto(chunk) != len(chunk):
                    raise changed_error(self.path)
                yield chunk

    def read_at(self, start: int, target: memoryview) -> None:
        """Fills `target` with the tensor's bytes from `start` on."""
        with self._open() as file:
            file.seek(self.start + start)
            if file.readinto(target) != len(target):
                raise changed_error(self.path)

    def rows(self, span: range) -> "StoredTensor":
        row = self.size // self.shape[0]
        first = self.start + span.start * row
        return self._replace(shape=[len(span), *self.shape[1:]], start=first, end=first + len(span) * row)

    def chunks(self) -> Iterator[bytes]:
        return self._bytes(range(self.start, self.end, _CHUNK_BYTES), _CHUNK_BYTES)

    def mapped_chunks(self) -> Iterator[memoryview]:
        """Yields pages of the file itself, which spares a copy."""
        with self._open() as file:
            for start in range(self.start, self.end, _WINDOW_BYTES):
                lead, size = start % mmap.ALLOCATIONGRANULARITY, min(_WINDOW_BYTES, self.end - start)
                pages = mmap.mmap(file.fileno(), lead + size, access=mmap.ACCESS_READ, offset=start - lead)
                yield memoryview(pages)[lead:]

    def end_rows(self, count: int) -> Iterator[bytes]:
        """The first rows, and the last."""
        size = self.size // self.shape[0] * count
        return self._bytes((self.start, self.end - size), size)

    def map(self, dtype: torch.dtype) -> Tensor:
        """Read-only pages of the file itself. They change with it, so copy what must last."""
        lead = self.start % mmap.ALLOCATIONGRANULARITY
        with self._open() as file:
            offset = self.start - lead
            pages = mmap.mmap(file.fileno(), self.end - offset, access=mmap.ACCESS_READ, offset=offset)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            return torch.frombuffer(pages, dtype=dtype, offset=lead).view(self.shape)

    def _bytes(self, starts: range | tuple[int, int], size: int) -> Iterator[bytes]:
        with self._open() as file:
            for start in starts:
                yield os.pread(file.fileno(), min(size, self.end - start), start)

    def _open(self) -> io.BufferedReader:
        try:
            if self.path.stat().st_size < self.end:
                raise changed_error(self.path)
            return self.path.open("rb")
        except OSError as error:
            raise UserError(f"cannot read {self.path}: {error.strerror}") from None


def file_version(path: Path) -> tuple[int, ...]:
    """Returns a value that changes whenever the file is written or replaced."""
    file = path.stat()
    return file.st_dev, file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns


def changed_error(path: Path) -> UserError:
    return UserError(f"{path} changed while it was being loaded")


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
