"""How many pages a pool gets."""

from pathlib import Path

import psutil

from pdserve_api._errors import UserError
from pdserve_api._layout import StateLayout

_DEFAULT_SHARE = 0.5  # of the memory available, for all of this machine's workers together
_DEFAULT_MOST_CONTEXTS = 16
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def available_memory() -> int:
    available = psutil.virtual_memory().available
    for path in map(Path, _CGROUP_LIMITS):
        if path.exists() and (limit := path.read_text().strip()).isdigit():
            available = min(available, int(limit) - psutil.Process().memory_info().rss)
    return available


def pool_pages(
    layout: StateLayout, *, tokens: int | None, max_context: int, available_bytes: int, workers: int
) -> int:
    if tokens is None:
        affordable = int(available_bytes * _DEFAULT_SHARE / workers) // layout.page_bytes
        pages = max(1, min(affordable, layout.pages_for(_DEFAULT_MOST_CONTEXTS * max_context)))
    else:
        pages = layout.pages_for(tokens)
    if (needed := pages * layout.page_bytes) > available_bytes:
        raise UserError(
            f"a cache of {pages * layout.page_tokens:,} tokens takes {needed / 2**20:,.0f} MiB, but only "
            f"{available_bytes / 2**20:,.0f} MiB are available; lower kvCacheTokens or add memory"
        )
    return pages
