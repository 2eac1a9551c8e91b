"""Plans snapshots: copies of a request's state slot, from which later requests reuse its prefix."""

from pdserve_worker.cache.allocator import PageAllocator
from pdserve_worker.sequence import Chunk, SlotCopy, Step

_MAX_INTERMEDIATE = 8  # for one context


class Snapshots:
    """Adds snapshots' saves and restores to a step, and ends a chunk where one is saved."""

    def __init__(self, allocator: PageAllocator, chunk_tokens: int) -> None:
        self._allocator = allocator
        self._min_stride = max(1, chunk_tokens // allocator.page_tokens)
        self._saving: dict[Chunk, tuple[int, bytes]] = {}  # the slot, and its key to be

    def plan(self, chunk: Chunk, step: Step) -> Chunk:
        """Adds the chunk's copies to `step`, and returns the chunk, perhaps cut short."""
        allocator, sequence = self._allocator, chunk.sequence
        lease, slots = allocator.leases[sequence], allocator.slots
        if lease.snapshot is not None and chunk.start == lease.shared * allocator.page_tokens:
            step.restores.append(SlotCopy(sequence.group, lease.snapshot, sequence.slot))
        if not allocator.caching.snapshots or not slots.available:
            return chunk
        for pages in self._snapshot_positions(chunk):
            if not sequence.may_stop_at(pages * allocator.page_tokens):
                continue
            if slots.find(key := allocator.keys(sequence, pages)[pages - 1]) is None:
                chunk, (slot,) = chunk._replace(stop=pages * allocator.page_tokens), slots.allocate(1)
                self._saving[chunk] = slot, key
                step.saves.append(SlotCopy(sequence.group, sequence.slot, slot))
                break
        return chunk

    def commit(self, chunk: Chunk) -> None:
        self._allocator.return_snapshot(self._allocator.leases[chunk.sequence])
        if chunk in self._saving:
            slot, key = self._saving.pop(chunk)
            self._allocator.slots.publish(slot, key)
            self._allocator.slots.release([slot])

    def _snapshot_positions(self, chunk: Chunk) -> list[int]:
        """In pages: where it parts from an earlier prompt, where it ends, and a few on the way."""
        allocator = self._allocator
        last, stride = allocator.reusable(chunk.sequence), self._min_stride
        while stride * _MAX_INTERMEDIATE < last:
            stride *= 2
        positions = {allocator.leases[chunk.sequence].known, last, *range(stride, last, stride)}
        return sorted(page for page in positions if chunk.start < page * allocator.page_tokens <= chunk.stop)
