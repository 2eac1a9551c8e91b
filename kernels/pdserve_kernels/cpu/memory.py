"""Memory for weights and for captured temporaries. A mapping costs nothing until it is touched."""

import contextlib
import mmap
import sys
import weakref
from typing import NamedTuple

import torch
from torch import Tensor

_CACHE_LINE = 64
_HUGE_PAGE = 2 << 20
_WEIGHT_REGION = 256 << 20
_TEMPORARY_REGION = 64 << 20


class WeightMemory:
    """Lays weights end to end on huge pages. A region is unmapped when its last weight is dropped."""

    def __init__(self) -> None:
        self._free = memoryview(b"")

    def zeros(self, count: int, dtype: torch.dtype) -> Tensor:
        size = _whole_lines(count * dtype.itemsize)
        if size > len(self._free):
            self._free = map_huge_pages(max(size, _WEIGHT_REGION))
        taken, self._free = self._free[:size], self._free[size:]
        return torch.frombuffer(taken, dtype=dtype, count=count)


class Temporaries:
    """Allocates from one pool for all captured functions, which never run at the same time."""

    def __init__(self) -> None:
        self._regions: list[_Region] = []

    def release_all(self) -> None:
        """Starts a recording. The results of earlier ones are about to lose their values anyway."""
        for region in self._regions:
            region.blocks.clear()

    def empty(self, count: int, dtype: torch.dtype) -> Tensor:
        size = _whole_lines(count * dtype.itemsize)
        for region in self._regions:
            if (block := region.take(size)) is not None:
                return torch.frombuffer(block, dtype=dtype, count=count)
        self._regions.append(_Region(max(size, _TEMPORARY_REGION)))
        return self.empty(count, dtype)

    def owns(self, tensor: Tensor) -> bool:
        address = tensor.data_ptr()
        return any(0 <= address - region.address < len(region.memory) for region in self._regions)


class _Block(NamedTuple):
    start: int
    end: int
    user: weakref.ref[memoryview]  # a tensor and its views keep this alive


class _Region:
    def __init__(self, size: int) -> None:
        self.memory = memoryview(_map(size))
        self.address = _address(self.memory)
        self.blocks: list[_Block] = []  # ascending

    def take(self, size: int) -> memoryview | None:
        """The first gap that fits."""
        self.blocks = [block for block in self.blocks if block.user() is not None]
        start = place = 0
        while place < len(self.blocks) and self.blocks[place].start - start < size:
            start, place = self.blocks[place].end, place + 1
        if start + size > len(self.memory):
            return None
        taken = self.memory[start : start + size]
        self.blocks.insert(place, _Block(start, start + size, weakref.ref(taken)))
        return taken


def _whole_lines(size: int) -> int:
    return size + -size % _CACHE_LINE


def _address(memory: memoryview) -> int:
    return torch.frombuffer(memory, dtype=torch.uint8).data_ptr()


def _map(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)


def map_huge_pages(size: int) -> memoryview:
    """At least `size` bytes, from a huge page's start."""
    mapping = _map(size + _HUGE_PAGE)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # a kernel without transparent huge pages is only slower
            mapping.madvise(mmap.MADV_HUGEPAGE)
    memory = memoryview(mapping)
    return memory[-_address(memory) % _HUGE_PAGE :]
