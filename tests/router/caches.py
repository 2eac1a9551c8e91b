"""The workers' allocator and chunk queue, without an engine."""

from pdserve_worker.cache.allocator import PageAllocator
from pdserve_worker.cache.inventory import Inventory
from pdserve_worker.cache.prefixes import Caching
from pdserve_worker.scheduling.chunks import ChunkQueue
from pdserve_worker.sequence import Sequence


class RealCache:
    def __init__(self, pages, page_tokens, snapshots):
        self.allocator = PageAllocator(pages, page_tokens, 64, Caching(pages, snapshots), Inventory(pages))
        self._queue = ChunkQueue(self.allocator, pages * page_tokens)

    def compute(self, request):
        """Returns how many tokens were cached."""
        sequence, starts = Sequence(request), []
        assert self.allocator.reserve(sequence, self.allocator.pages_for(sequence.context_length))
        self._queue.add(sequence)
        while chunks := self._queue.take().chunks:
            starts.append(chunks[0].start)
            self._queue.commit(chunks[0])
        self.allocator.release(sequence)
        return starts[0]
