"""Allocates pages and state slots to requests, and finds their prefixes in the cache."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from pdserve_api.page_keys import KeyScheme, extend_keys
from pdserve_worker.cache.block_pool import BlockPool
from pdserve_worker.cache.host_tier import HostTier
from pdserve_worker.cache.inventory import Inventory
from pdserve_worker.cache.moves import PAGES, SLOTS
from pdserve_worker.cache.prefixes import Caching
from pdserve_worker.sequence import MAX_PROMPTS, Sequence

_NO_CACHING = Caching()
_PAGES_HASHED_AT_ONCE = 32
_MOST_STORED_AHEAD = 1 / 8  # of the host tier


class Match(NamedTuple):
    """The longest cached prefix of a sequence."""

    pages: list[int | None]  # that a sequence can start from; None: only the host tier has it
    known: int  # leading pages that are cached, with a snapshot or without
    snapshot: int | None = None  # the slot that has the request-scoped state at their end
    host_snapshot: int | None = None  # or else the host tier's block that has

    @property
    def resident(self) -> list[int]:
        return [page for page in self.pages if page is not None]


@dataclass(slots=True)
class Lease:
    """Records how a sequence's pages relate to the prefix cache."""

    shared: int = 0  # leading pages that it was given full, and must not write
    offered: int = 0  # leading pages that the cache has seen
    known: int = 0  # as in `Match`
    snapshot: int | None = None  # held until it has been copied
    load: int = 0  # the host tier's move that completes its prefix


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
        tier: HostTier | None = None,
    ) -> None:
        self.inventory = inventory = inventory or Inventory()  # one for all of a worker's groups
        self.total = pages
        self.page_tokens = page_tokens
        self.caching = caching
        self.tier = tier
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

    @property
    def most_cached(self) -> int:
        """About how many pages the prefix cache can keep, in both tiers."""
        return self.caching.pages + (self.tier.pages.total if self.tier else 0)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def allocate(self, count: int) -> list[int]:
        pages = self._pages.allocate(count)
        return self.tier.moves.soonest_first(pages) if self.tier else pages

    def free(self, pages: list[int]) -> None:
        self._pages.release(pages)

    def reusable(self, sequence: Sequence) -> int:
        """The pages that could come from a cache. The last token is always computed, for its logits."""
        return (sequence.context_length - 1) // self.page_tokens if self.caching.pages else 0

    def keys(self, sequence: Sequence, count: int) -> list[bytes]:
        return extend_keys(sequence.page_keys, sequence.request, sequence.tokens, count, self._scheme)

    def match(self, sequence: Sequence) -> Match:
        most = 0 if sequence.scores_prompt else self.reusable(sequence)
        keys, pages, tier = sequence.page_keys, list[int | None](), self.tier
        while len(pages) < most:
            if len(pages) == len(keys):  # a long prompt that is new is hashed later, chunk by chunk
                keys = self.keys(sequence, min(most, len(keys) + _PAGES_HASHED_AT_ONCE))
            page = self._pages.find(key := keys[len(pages)])
            if page is None and (tier is None or tier.pages.find(key) is None):
                break
            pages.append(page)
        if not self.caching.snapshots:
            return Match(pages, len(pages))
        for count in range(len(pages), 0, -1):
            slot = self.slots.find(keys[count - 1])
            if slot is not None and (sequence.pages or self.slots.available > self.slots.count_idle([slot])):
                return Match(pages[:count], len(pages), snapshot=slot)
            if tier and (block := tier.snapshots.find(keys[count - 1])) is not None:
                return Match(pages[:count], len(pages), host_snapshot=block)
        return Match([], len(pages))

    def reserve(self, sequence: Sequence, pages: int, *, spare: int = 0) -> bool:
        """Gives it a slot and `pages` pages, its cached prefix among them, if `spare` more stay available."""
        match = self.match(sequence)
        fresh = pages - len(resident := match.resident)
        if fresh + self._pages.count_idle(resident) + spare > self.available or not self.slots.available:
            return False
        self.leases[sequence] = Lease(known=match.known)
        blocks = self._hold(sequence, match)
        new = iter(self.allocate(fresh))
        sequence.pages = [next(new) if page is None else page for page in match.pages] + list(new)
        (sequence.slot,) = self.slots.allocate(1)
        self._start_from(sequence, match, blocks)
        return True

    def adopt(self, sequence: Sequence, match: Match) -> None:
        """Swaps its leading pages for those of a longer match. Nothing of it may have been computed yet."""
        lease, count = self.leases[sequence], len(match.pages)
        lease.known = match.known
        if count > lease.shared:
            blocks, pairs = self._hold(sequence, match), list(zip(sequence.pages, match.pages, strict=False))
            self.return_snapshot(lease)
            self.free([own for own, cached in pairs if cached is not None])
            sequence.pages[:count] = [own if cached is None else cached for own, cached in pairs]
            self._start_from(sequence, match, blocks)

    def is_loading(self, sequence: Sequence) -> bool:
        return self.tier is not None and self.leases[sequence].load > self.tier.moves.ended["load"]

    def store_ahead(self, tokens: int) -> None:
        """Stores the pages that `tokens` more would evict, so that their step need not wait for that."""
        if (tier := self.tier) is not None:
            count = min(self.pages_for(tokens), int(tier.pages.total * _MOST_STORED_AHEAD))
            doomed = self._pages.next_evicted(count - self._pages.unused)
            if pages := [page for page, key in doomed.items() if tier.pages.find(key) is None]:
                tier.pages.store(pages, [doomed[page] for page in pages], frees=False)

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

    def _hold(self, sequence: Sequence, match: Match) -> list[int]:
        """Keeps all of a match from eviction. Returns the tier's blocks for the pages that the pool lacks."""
        self._pages.share(match.resident)
        self.slots.share([] if match.snapshot is None else [match.snapshot])
        if (tier := self.tier) is None:
            return []
        keys = [key for key, page in zip(sequence.page_keys, match.pages, strict=False) if page is None]
        tier.pages.share(blocks := [block for block in map(tier.pages.find, keys) if block is not None])
        tier.snapshots.share([] if match.host_snapshot is None else [match.host_snapshot])
        return blocks

    def _start_from(self, sequence: Sequence, match: Match, blocks: list[int]) -> None:
        """A page counts as cached once its load is started. Whoever matches it waits for that load too."""
        lease, count = self.leases[sequence], len(match.pages)
        lease.shared, lease.offered, lease.snapshot = count, count, match.snapshot
        if (tier := self.tier) is None:
            return
        missing = [index for index, page in enumerate(match.pages) if page is None]
        for index in missing:
            self._pages.publish(sequence.pages[index], sequence.page_keys[index])
        tier.pages.load(blocks, [sequence.pages[index] for index in missing])
        if match.host_snapshot is not None:
            tier.snapshots.load([match.host_snapshot], [sequence.slot])
        lease.load = tier.moves.latest("load", sequence.pages[:count], [sequence.slot])

    def _pages_freed(self, pages: list[int], keys: list[bytes]) -> None:
        self.slots.evict_keys(keys)
        if self.tier and keys:
            self.tier.pages.store(pages, keys, frees=True)
        if self.on_free is not None:
            self.on_free(self.tier.moves.at_rest(PAGES, pages) if self.tier else pages, [])

    def _slots_freed(self, slots: list[int], keys: list[bytes]) -> None:
        if self.tier and keys:
            self.tier.snapshots.store(slots, keys, frees=True)
        if self.on_free is not None:
            self.on_free([], self.tier.moves.at_rest(SLOTS, slots) if self.tier else slots)
