"""Keeps track of the keys that a worker has cached anywhere, for its routers."""

from collections.abc import Callable

from pdserve_api.page_keys import digest_of, reporting_stride
from pdserve_api.wire import CacheChanges, KeyChanges


class KeyCounts:
    """Counts the copies of each key, over both tiers and all data-parallel groups."""

    def __init__(self, stride: int, on_change: Callable[[], None]) -> None:
        self._stride = stride
        self._on_change = on_change
        self._copies: dict[int, int] = {}
        self._changed: set[int] = set()

    def count(self, key: bytes, change: int) -> None:
        if (digest := digest_of(key)) % self._stride:
            return
        before = self._copies.pop(digest, 0)
        if before + change:
            self._copies[digest] = before + change
        if not (before and before + change):
            self._changed.add(digest)
            self._on_change()

    def whole(self) -> KeyChanges:
        return KeyChanges(list(self._copies), [])

    def take_changes(self) -> KeyChanges:
        """A key that came and went is dropped, since a router may be expecting it."""
        changed, self._changed = self._changed, set()
        held = changed & self._copies.keys()
        return KeyChanges(list(held), list(changed - held))


class Inventory:
    """Holds the counts of a worker's pages and snapshots. It calls `on_change` when there is news."""

    def __init__(self, most_pages: int = 0) -> None:
        self.on_change: Callable[[], None] = lambda: None
        self.pages = KeyCounts(reporting_stride(most_pages), self._changed)
        self.snapshots = KeyCounts(1, self._changed)

    def whole(self) -> CacheChanges:
        return CacheChanges(self.pages.whole(), self.snapshots.whole())

    def take_changes(self) -> CacheChanges:
        return CacheChanges(self.pages.take_changes(), self.snapshots.take_changes())

    def _changed(self) -> None:
        self.on_change()
