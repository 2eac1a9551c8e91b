"""Decides which evicted pages and snapshots stay in host memory, and has them stored and loaded."""

from collections.abc import Callable

from pdserve_worker.cache.block_pool import BlockPool
from pdserve_worker.cache.inventory import Inventory
from pdserve_worker.cache.moves import PAGES, SLOTS, AwaitMoves, MoveLog
from pdserve_worker.cache.sizing import PoolSize
from pdserve_worker.sequence import Step


class HostBlocks(BlockPool):
    """The tier's pages, or its snapshots. A block is held only until its load has been started."""

    def __init__(
        self, total: int, state: int, moves: MoveLog, count_key: Callable[[bytes, int], None]
    ) -> None:
        super().__init__(total, total, lambda blocks, keys: None, count_key)
        self.total = total
        self._state = state
        self._moves = moves

    def store(self, units: list[int], keys: list[bytes], *, frees: bool) -> None:
        """Takes them in the order of their eviction. What the tier has already is not copied again."""
        self.share([block for block in map(self.find, keys) if block is not None])
        new = [(unit, key) for unit, key in zip(units, keys, strict=True) if self.find(key) is None]
        new = sorted(new[max(0, len(new) - self.available) :])  # neighbours merge into one copy
        blocks = self.allocate(len(new))
        for (_, key), block in zip(new, blocks, strict=True):
            self.publish(block, key)
        self._moves.start("store", self._state, [unit for unit, _ in new], blocks, frees=frees)
        self.release([block for block in map(self.find, reversed(keys)) if block is not None])

    def load(self, blocks: list[int], units: list[int]) -> None:
        """Ends the caller's hold. A page is then in the pool's cache, so its block is the first to go."""
        self._moves.start("load", self._state, units, blocks)
        self.release(blocks)
        if self._state == PAGES:
            self.demote(blocks)


class HostTier:
    """One data-parallel group's host tier."""

    def __init__(
        self, size: PoolSize, page_tokens: int, units_per_move: tuple[int, int], inventory: Inventory
    ) -> None:
        self.moves = MoveLog(units_per_move)
        self.pages = HostBlocks(size.pages, PAGES, self.moves, inventory.pages.count)
        self.snapshots = HostBlocks(size.slots, SLOTS, self.moves, inventory.snapshots.count)
        self._page_tokens = page_tokens

    def moves_before(self, step: Step) -> AwaitMoves | None:
        """Returns what the group's step must wait for, to write. What it only reads has been loaded."""
        if self.moves.is_quiet:
            return None
        pages, slots, size = list[int](), [copy.target for copy in step.saves], self._page_tokens
        for sequence in step.decoding:  # its chunks have waited for its slot
            pages += sequence.pages[(len(sequence.tokens) - 1) // size :]
        for sequence, start, stop in step.chunks:
            pages += sequence.pages[start // size : -(-stop // size)]
            slots.append(sequence.slot)
        store, load = self.moves.latest("store", pages, slots), self.moves.latest("load", pages, slots)
        return AwaitMoves(store, load) if store or load else None
