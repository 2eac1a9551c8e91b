"""Builds a worker's page allocators, and their host tier."""

import logging

from pdserve_api.errors import UserError
from pdserve_api.launch import WorkerLaunch
from pdserve_api.layout import StateLayout
from pdserve_worker.cache.allocator import PageAllocator
from pdserve_worker.cache.host_pool import HostPool
from pdserve_worker.cache.host_tier import HostTier
from pdserve_worker.cache.inventory import Inventory
from pdserve_worker.cache.pool import Pool
from pdserve_worker.cache.prefixes import Caching
from pdserve_worker.cache.sizing import PoolSize, size_tier
from pdserve_worker.distributed.mesh import Mesh
from pdserve_worker.system.host_memory import available_host_memory

_MOVE_BYTES = 128 << 20  # a few milliseconds of a GPU's link

_log = logging.getLogger(__name__)


def build_allocators(
    launch: WorkerLaunch, pool: Pool, caching: Caching, mesh: Mesh
) -> tuple[list[PageAllocator], HostPool | None]:
    """Returns an allocator for each DP group, and this rank's part of the tier. Every rank must call it."""
    size = _tier_size(launch, pool.layout, caching, mesh) if launch.host_memory else None
    inventory = Inventory((caching.pages + (size.pages if size else 0)) * mesh.data.size)
    pages, slots = (max(1, _MOVE_BYTES // max(1, state.unit_bytes)) for state in pool.states)
    allocators = []
    for _ in range(mesh.data.size):
        tier = HostTier(size, pool.page_tokens, (pages, slots), inventory) if size else None
        allocators.append(
            PageAllocator(pool.pages, pool.page_tokens, pool.requests.units, caching, inventory, tier)
        )
    return allocators, HostPool(pool, size) if size else None


def _tier_size(launch: WorkerLaunch, layout: StateLayout, caching: Caching, mesh: Mesh) -> PoolSize:
    available = min(mesh.world.exchange(available_host_memory(), int))
    if (wanted := launch.host_memory // launch.ranks.nodes) > available:
        raise UserError(
            f"the host tier takes {wanted / 2**20:,.0f} MiB, but only {available / 2**20:,.0f} MiB are "
            "available; lower kvCache.hostMemory or add memory"
        )
    own = size_tier(layout, launch.host_memory // launch.ranks.count, has_snapshots=caching.snapshots > 0)
    size = PoolSize(*map(min, zip(*mesh.world.exchange(own, PoolSize), strict=True)))
    _log.info("the host tier holds %d tokens and %d snapshots", size.pages * layout.page_tokens, size.slots)
    return size
