"""Reads parts of a safetensors file, since the library's `pread` backend reads only whole tensors.

Nothing is mapped: if a mapped file is truncated, its reader dies by a signal and cannot say why.
"""

import io
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from pdserve_api.errors import UserError

_CHUNK_BYTES = 2**19  # fits a core's cache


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
                self._fill(chunk := target[at : at + _CHUNK_BYTES], file)
                yield chunk

    def read_at(self, start: int, target: memoryview) -> None:
        """Fills `target` with the tensor's bytes from `start` on."""
        with self._open() as file:
            file.seek(self.start + start)
            self._fill(target, file)

    def rows(self, span: range) -> "StoredTensor":
        row = self.size // self.shape[0]
        first = self.start + span.start * row
        return self._replace(shape=[len(span), *self.shape[1:]], start=first, end=first + len(span) * row)

    def chunks(self) -> Iterator[bytes]:
        return self._bytes(range(self.start, self.end, _CHUNK_BYTES), _CHUNK_BYTES)

    def end_rows(self, count: int) -> Iterator[bytes]:
        """The first rows, and the last."""
        size = self.size // self.shape[0] * count
        return self._bytes((self.start, self.end - size), size)

    def read_part(self, where: tuple[slice, ...], target: Tensor) -> None:
        """Fills `target`, which is contiguous and has the tensor's dtype, with a slice of the tensor."""
        rows = self.rows(range(self.shape[0])[where[0]])
        if list(target.shape) == rows.shape:
            rows.read_at(0, _bytes_of(target))
            return
        row_bytes = self.size // self.shape[0]
        buffer = target.new_empty(max(1, _CHUNK_BYTES // row_bytes), *self.shape[1:])
        columns, data = buffer[:, *where[1:]], _bytes_of(buffer)
        with self._open() as file:
            file.seek(rows.start)
            for block in target.split(len(buffer)):
                self._fill(data[: len(block) * row_bytes], file)
                block.copy_(columns[: len(block)])

    def _fill(self, target: memoryview, file: io.BufferedReader) -> None:
        if file.readinto(target) != len(target):
            raise changed_error(self.path)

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


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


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
