"""Which pages are free."""

import heapq
from collections.abc import Callable


class PageAllocator:
    """Hands out the lowest pages first: few pages get touched, and neighbours merge in a transfer."""

    def __init__(
        self, pages: int, page_tokens: int, on_free: Callable[[list[int]], None] | None = None
    ) -> None:
        self.total = pages
        self.page_tokens = page_tokens
        self._free = list(range(pages))  # a heap
        self._used: set[int] = set()
        self._on_free = on_free

    @property
    def available(self) -> int:
        return len(self._free)

    @property
    def usage(self) -> float:
        return len(self._used) / self.total

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def allocate(self, count: int) -> list[int]:
        pages = [heapq.heappop(self._free) for _ in range(count)]
        self._used.update(pages)
        return pages

    def free(self, pages: list[int]) -> None:
        if self._on_free is not None:
            self._on_free(pages)
        for page in pages:
            self._used.remove(page)  # raises on a double free
            heapq.heappush(self._free, page)
