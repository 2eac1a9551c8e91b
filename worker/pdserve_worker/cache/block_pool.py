"""Counts references to the blocks of a cache, and evicts the least recently used.

A block is free, held by requests, or idle: held by none, and kept only for the prefix cache.
"""

import heapq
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
        self._free = list(range(total))  # a heap: few blocks get touched, and neighbours merge in a transfer
        self._ref_counts: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # the least recently used first
        self._blocks: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._max_idle = max_idle
        self._on_free = on_free
        self._count_key = count_key

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    @property
    def cached(self) -> int:
        return len(self._blocks)

    def find(self, key: bytes) -> int | None:
        return self._blocks.get(key)

    def count_idle(self, blocks: Iterable[int]) -> int:
        return sum(block in self._idle for block in blocks)

    def allocate(self, count: int) -> list[int]:
        self._evict(count - len(self._free))
        if count * _SORTED_FOR_ONE_POP > len(self._free) >= count:
            self._free.sort()  # a sorted list is a heap too
            blocks, self._free = self._free[:count], self._free[count:]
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

    def publish(self, block: int, key: bytes) -> None:
        """Of two blocks with the same content, one that is held keeps the key."""
        if self._blocks.get(key) in self._idle:
            self.forget(key)
        if key not in self._blocks:
            self._blocks[key], self._keys[block] = block, key
            self._count_key(key, 1)

    def forget(self, key: bytes) -> None:
        if (block := self._blocks.pop(key, None)) is not None:
            del self._keys[block]
            self._count_key(key, -1)
            if block in self._idle:
                del self._idle[block]
                self._recycle([block], [])

    def _evict(self, count: int) -> None:
        if count > 0:
            blocks = [self._idle.popitem(last=False)[0] for _ in range(count)]
            keys = [self._keys.pop(block) for block in blocks]
            for key in keys:
                del self._blocks[key]
                self._count_key(key, -1)
            self._recycle(blocks, keys)

    def _recycle(self, blocks: list[int], keys: list[bytes]) -> None:
        if blocks:
            self._on_free(blocks, keys)
        for block in blocks:
            heapq.heappush(self._free, block)
