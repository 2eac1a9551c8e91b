"""Sets the prefix cache's limits, and hashes the keys of its pages."""

import hashlib
from array import array
from typing import NamedTuple

from pdserve_api.launch import WorkerLaunch
from pdserve_api.layout import StateLayout
from pdserve_worker.cache.pool import Pool
from pdserve_worker.sequence import Sequence

# On a host, memory becomes resident only when it is used. So a pool that nobody sized keeps little.
_HOST_CONTEXTS = 2
_HOST_SNAPSHOTS = 32


class Caching(NamedTuple):
    """How much the prefix cache may keep."""

    pages: int = 0  # the most that are kept while no request holds them; 0 turns the cache off
    snapshots: int = 0  # the same for copies of slots; 0 if a prefix can be used without one
    looks_ahead: bool = False  # a position's state also depends on the token after it


def plan_caching(launch: WorkerLaunch, layout: StateLayout, pool: Pool, max_context: int) -> Caching:
    """`layout` is that of all ranks together."""
    if not launch.prefix_cache:
        return Caching()
    pages, snapshots = pool.pages, pool.requests.units
    if pool.memory.device.type == "cpu" and launch.kv_cache_tokens is None:
        pages = min(pages, layout.pages_for(_HOST_CONTEXTS * max_context))
        snapshots = min(snapshots, _HOST_SNAPSHOTS)
    # Any chunk rewrites `latest` components without reading them, and decode is sent its slot every time.
    has_history = any(part.kind != "latest" for part in layout.scoped(request=True))
    needs_snapshots = has_history and launch.role != "decode"
    looks_ahead = launch.speculation is not None and launch.speculation.method == "mtp"
    return Caching(pages, snapshots if needs_snapshots else 0, looks_ahead)


def page_keys(sequence: Sequence, count: int, page_tokens: int, *, looks_ahead: bool) -> list[bytes]:
    """At least `count` keys. Each stands for the salt and all tokens up to its page's end.

    The hash is cryptographic, or a client could make another's request read a page of its choosing.
    """
    keys = sequence.page_keys
    for page in range(len(keys), count):
        before = (
            keys[-1] if keys else hashlib.sha256(b"salt:" + sequence.request.cache_salt.encode()).digest()
        )
        tokens = sequence.tokens[page * page_tokens : (page + 1) * page_tokens + looks_ahead]
        keys.append(hashlib.sha256(b"page:" + before + array("I", tokens).tobytes()).digest())
    return keys
