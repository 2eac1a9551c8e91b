"""Allocates pages and state slots to requests, and finds their prefixes in the cache."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from pdserve_api.page_keys import KeyScheme, extend_keys
from pdserve_worker.cache.block_pool import BlockPool
from pdserve_worker.cache.inventory import Inventory
from pdserve_worker.cache.prefixes import Caching
from pdserve_worker.sequence import MAX_PROMPTS, Sequence

_NO_CACHING = Caching()
_PAGES_HASHED_AT_ONCE = 32


class Match(NamedTuple):
    """The longest cached prefix of a sequence."""

    pages: list[int]  # that a sequence can start from
    snapshot: int | None  # the slot that has the request-scoped state at their end
    known: int  # leading pages that are cached, with a snapshot or without


@dataclass(slots=True)
class Lease:
    """Records how a sequence's pages relate to the prefix cache."""

    shared: int = 0  # leading pages that it was given full, and must not write
    offered: int = 0  # leading pages that the cache has seen
    known: int = 0  # as in `Match`
    snapshot: int | None = None  # held until it has been copied


class PageAllocator:
    """Reserves, shares and frees one data-parallel group's pages and slots.

    A sequence owns a slot exactly while it has pages. Snapshots lie in slots that no sequence needs.
    """

    def __init__(
        self,
        pages: int,
        page_tokens: int,
        slots: int = MAX_PROMPTS,
        caching: Caching = _NO_CACHING,
        inventory: Inventory | None = None,
    ) -> None:
        self.inventory = inventory = inventory or Inventory()  # one for all of a worker's groups
        self.total = pages
        self.page_tokens = page_tokens
        self.caching = caching
        self.slots = BlockPool(slots, caching.snapshots, self._slots_freed, inventory.snapshots.count)
        self.leases: dict[Sequence, Lease] = {}
        self.on_free: Callable[[list[int], list[int]], None] | None = None  # gets pages and slots
        self._pages = BlockPool(pages, caching.pages, self._pages_freed, inventory.pages.count)
        self._scheme = KeyScheme(page_tokens, caching.looks_ahead)

    @property
    def available(self) -> int:
        """Cached pages that no request holds count as free."""
        return self._pages.available

    @property
    def usage(self) -> float:
        return (self.total - self.available) / self.total

    @property
    def cached_tokens(self) -> int:
        return self._pages.cached * self.page_tokens

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def allocate(self, count: int) -> list[int]:
        return self._pages.allocate(count)

    def free(self, pages: list[int]) -> None:
        self._pages.release(pages)

    def reusable(self, sequence: Sequence) -> int:
        """The pages that could come from a cache. The last token is always computed, for its logits."""
        return (sequence.context_length - 1) // self.page_tokens if self.caching.pages else 0

    def keys(self, sequence: Sequence, count: int) -> list[bytes]:
        return extend_keys(sequence.page_keys, sequence.request, sequence.tokens, count, self._scheme)

    def match(self, sequence: Sequence) -> Match:
        most = 0 if sequence.scores_prompt else self.reusable(sequence)
        keys, pages = sequence.page_keys, list[int]()
        while len(pages) < most:
            if len(pages) == len(keys):  # a long prompt that is new is hashed later, chunk by chunk
                keys = self.keys(sequence, min(most, len(keys) + _PAGES_HASHED_AT_ONCE))
            if (page := self._pages.find(keys[len(pages)])) is None:
                break
            pages.append(page)
        if not self.caching.snapshots:
            return Match(pages, None, len(pages))
        for count in range(len(pages), 0, -1):
            slot = self.slots.find(keys[count - 1])
            if slot is not None and (sequence.pages or self.slots.available > self.slots.count_idle([slot])):
                return Match(pages[:count], slot, len(pages))
        return Match([], None, len(pages))

    def reserve(self, sequence: Sequence, pages: int, *, spare: int = 0) -> bool:
        """Gives it a slot and `pages` pages, its cached prefix among them, if `spare` more stay available."""
        match = self.match(sequence)
        fresh = pages - len(match.pages)
        if fresh + self._pages.count_idle(match.pages) + spare > self.available or not self.slots.available:
            return False
        self.leases[sequence], sequence.pages = Lease(), []
        self.adopt(sequence, match)
        sequence.pages += self.allocate(fresh)
        (sequence.slot,) = self.slots.allocate(1)
        return True

    def adopt(self, sequence: Sequence, match: Match) -> None:
        """Swaps its leading pages for those of a longer match. Nothing of it may have been computed yet."""
        lease, count = self.leases[sequence], len(match.pages)
        lease.known = match.known
        if count > lease.shared:
            self._pages.share(match.pages)
            self.slots.share([] if match.snapshot is None else [match.snapshot])
            self.return_snapshot(lease)
            self.free(sequence.pages[:count])
            sequence.pages[:count] = match.pages
            lease.shared, lease.offered, lease.snapshot = count, count, match.snapshot

    def return_snapshot(self, lease: Lease) -> None:
        if lease.snapshot is not None:
            self.slots.release([lease.snapshot])
            lease.snapshot = None

    def offer(self, sequence: Sequence, tokens: int) -> None:
        """Caches the pages that its first `tokens` fill. Their state must be in place, on every rank."""
        lease = self.leases[sequence]
        count = min(tokens, len(sequence.tokens) - self.caching.looks_ahead) // self.page_tokens
        if self.caching.pages and count > lease.offered:
            keys = self.keys(sequence, count)
            for index in range(lease.offered, count):
                self._pages.publish(sequence.pages[index], keys[index])
            lease.offered = count

    def release(self, sequence: Sequence) -> None:
        if sequence.pages:
            self.return_snapshot(self.leases.pop(sequence))
            self.free(sequence.pages)
            self.slots.release([sequence.slot])
            sequence.pages = []

    def _pages_freed(self, pages: list[int], keys: list[bytes]) -> None:
        for key in keys:
            self.slots.forget(key)
        if self.on_free is not None:
            self.on_free(pages, [])

    def _slots_freed(self, slots: list[int], keys: list[bytes]) -> None:
        if self.on_free is not None:
            self.on_free([], slots)
