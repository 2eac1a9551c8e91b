"""Counts references to the blocks of a cache, and evicts the least recently used.

A block is free, held by requests, or idle: held by none, and kept only for the prefix cache.
"""

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterable

_SORTED_FOR_ONE_POP = 4  # about as many blocks are sorted in the time that one is popped


class BlockPool:
    """Hands out the numbers of blocks, which are pages or state slots, and finds cached ones by key.

    A block that has a key is never written again, and any number of requests may hold it.
    """

    def __init__(
        self,
        total: int,
        max_idle: int,
        on_free: Callable[[list[int], list[bytes]], None],
        count_key: Callable[[bytes, int], None] = lambda key, change: None,
    ) -> None:
        """`on_free` gets blocks whose content is given up, and their keys if they were evicted."""
        # The lowest free blocks go first, so that few get touched, and neighbours merge in a transfer.
        self._free: list[int] = []  # a heap
        self._untouched = range(total)  # free too, and above all others
        self._ref_counts: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # the least recently used first
        self._blocks: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._max_idle = max_idle
        self._on_free = on_free
        self._count_key = count_key

    @property
    def available(self) -> int:
        return self.unused + len(self._idle)

    @property
    def cached(self) -> int:
        return len(self._blocks)

    @property
    def unused(self) -> int:
        return len(self._free) + len(self._untouched)

    def next_evicted(self, count: int) -> dict[int, bytes]:
        return {block: self._keys[block] for block in itertools.islice(self._idle, max(0, count))}

    def find(self, key: bytes) -> int | None:
        return self._blocks.get(key)

    def count_idle(self, blocks: Iterable[int]) -> int:
        return sum(block in self._idle for block in blocks)

    def allocate(self, count: int) -> list[int]:
        self._evict(count - self.unused)
        if count > self.unused:
            raise IndexError(f"{count} blocks are wanted, and {self.unused} are free")
        if count * _SORTED_FOR_ONE_POP > len(self._free):
            self._free.sort()  # a sorted list is a heap too
            blocks, self._free = self._free[:count], self._free[count:]
            new = count - len(blocks)
            blocks += self._untouched[:new]
            self._untouched = self._untouched[new:]
        else:
            blocks = [heapq.heappop(self._free) for _ in range(count)]
        self._ref_counts.update(dict.fromkeys(blocks, 1))
        return blocks

    def share(self, blocks: list[int]) -> None:
        for block in blocks:
            self._idle.pop(block, None)
            self._ref_counts[block] = self._ref_counts.get(block, 0) + 1

    def release(self, blocks: list[int]) -> None:
        """Later blocks are evicted first, since a page is of no use without those before it."""
        unwanted = []
        for block in reversed(blocks):
            if ref_count := self._ref_counts.pop(block) - 1:  # raises on a double free
                self._ref_counts[block] = ref_count
            elif block in self._keys:
                self._idle[block] = None
            else:
                unwanted.append(block)
        self._recycle(unwanted, [])
        self._evict(len(self._idle) - self._max_idle)

    def demote(self, blocks: list[int]) -> None:
        """Makes the idle ones among them the next to be evicted, the last one first."""
        for block in blocks:
            if block in self._idle:
                self._idle.move_to_end(block, last=False)

    def publish(self, block: int, key: bytes) -> None:
        """Of two blocks with the same content, one that is held keeps the key."""
        if (twin := self._blocks.get(key)) is not None and twin in self._idle:
            self._unlist([twin])
            self._recycle([twin], [])
        if key not in self._blocks:
            self._blocks[key], self._keys[block] = block, key
            self._count_key(key, 1)

    def evict_keys(self, keys: list[bytes]) -> None:
        """Evicts the idle blocks that have any of these keys."""
        blocks = [block for block in map(self._blocks.get, keys) if block is not None and block in self._idle]
        self._recycle(blocks, self._unlist(blocks))

    def _evict(self, count: int) -> None:
        if count > 0:
            blocks = list(itertools.islice(self._idle, count))
            self._recycle(blocks, self._unlist(blocks))

    def _unlist(self, blocks: list[int]) -> list[bytes]:
        """Takes idle blocks out of the cache, and returns their keys."""
        keys = [self._keys.pop(block) for block in blocks]
        for block, key in zip(blocks, keys, strict=True):
            del self._idle[block], self._blocks[key]
            self._count_key(key, -1)
        return keys

    def _recycle(self, blocks: list[int], keys: list[bytes]) -> None:
        if blocks:
            self._on_free(blocks, keys)
        if len(blocks) * _SORTED_FOR_ONE_POP > len(self._free):
            self._free = sorted(self._free + blocks)
        else:
            for block in blocks:
                heapq.heappush(self._free, block)
