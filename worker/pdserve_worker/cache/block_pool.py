"""Pages or request slots: free, held, or idle, which means kept only for what they contain."""

import heapq
from collections import OrderedDict
from collections.abc import Callable, Iterable


class Units:
    """A unit that has a key is never written again, and any number of requests may hold it."""

    def __init__(self, total: int, most_idle: int, on_free: Callable[[list[int], list[bytes]], None]) -> None:
        """`on_free` gets units whose content is given up, and the keys that any of them had."""
        self._free = list(range(total))  # a heap: few units get touched, and neighbours merge in a transfer
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # the least recently used first
        self._units: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._most_idle = most_idle
        self._on_free = on_free

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    @property
    def cached(self) -> int:
        return len(self._units)

    def find(self, key: bytes) -> int | None:
        return self._units.get(key)

    def count_idle(self, units: Iterable[int]) -> int:
        return sum(unit in self._idle for unit in units)

    def take(self, count: int) -> list[int]:
        self._evict(count - len(self._free))
        units = [heapq.heappop(self._free) for _ in range(count)]
        self._holders.update(dict.fromkeys(units, 1))
        return units

    def share(self, units: list[int]) -> None:
        for unit in units:
            self._idle.pop(unit, None)
            self._holders[unit] = self._holders.get(unit, 0) + 1

    def give_back(self, units: list[int]) -> None:
        """Later units are evicted first, since a page is of no use without those before it."""
        unwanted = []
        for unit in reversed(units):
            if holders := self._holders.pop(unit) - 1:  # raises on a double free
                self._holders[unit] = holders
            elif unit in self._keys:
                self._idle[unit] = None
            else:
                unwanted.append(unit)
        self._recycle(unwanted, [])
        self._evict(len(self._idle) - self._most_idle)

    def publish(self, unit: int, key: bytes) -> None:
        """Of two units with the same content, one that is held keeps the key."""
        if self._units.get(key) in self._idle:
            self.forget(key)
        if key not in self._units:
            self._units[key], self._keys[unit] = unit, key

    def forget(self, key: bytes) -> None:
        if (unit := self._units.pop(key, None)) is not None:
            del self._keys[unit]
            if unit in self._idle:
                del self._idle[unit]
                self._recycle([unit], [])

    def _evict(self, count: int) -> None:
        if count > 0:
            units = [self._idle.popitem(last=False)[0] for _ in range(count)]
            keys = [self._keys.pop(unit) for unit in units]
            for key in keys:
                del self._units[key]
            self._recycle(units, keys)

    def _recycle(self, units: list[int], keys: list[bytes]) -> None:
        if units:
            self._on_free(units, keys)
        for unit in units:
            heapq.heappush(self._free, unit)
