"""Sets the prefix cache's limits."""

from typing import NamedTuple

from pdserve_api.identity import Compatibility
from pdserve_api.launch import WorkerLaunch
from pdserve_api.layout import StateLayout
from pdserve_api.page_keys import key_scheme
from pdserve_worker.cache.pool import Pool

# On a host, memory becomes resident only when it is used. So a pool that nobody sized keeps little.
_HOST_CONTEXTS = 2
_HOST_SNAPSHOTS = 32


class Caching(NamedTuple):
    """How much the prefix cache may keep."""

    pages: int = 0  # the most that are kept while no request holds them; 0 turns the cache off
    snapshots: int = 0  # the same for copies of slots; 0 if a prefix can be used without one
    looks_ahead: bool = False  # a position's state also depends on the token after it


def has_history(layout: StateLayout) -> bool:
    """Whether a prefix needs a snapshot. Any chunk rewrites `latest` components without reading them."""
    return any(part.kind != "latest" for part in layout.scoped(request=True))


def plan_caching(launch: WorkerLaunch, compatibility: Compatibility, pool: Pool, max_context: int) -> Caching:
    if not launch.prefix_cache:
        return Caching()
    layout, pages, snapshots = compatibility.layout, pool.pages, pool.requests.units
    if pool.memory.device.type == "cpu" and launch.kv_cache_tokens is None:
        pages = min(pages, layout.pages_for(_HOST_CONTEXTS * max_context))
        snapshots = min(snapshots, _HOST_SNAPSHOTS)
    needs_snapshots = has_history(layout) and launch.role != "decode"  # decode is sent its slot every time
    return Caching(pages, snapshots if needs_snapshots else 0, key_scheme(compatibility).looks_ahead)
