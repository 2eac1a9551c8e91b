"""A paged cache with one row for each token, which all heads read."""

from torch import Tensor

from pdserve_api.layout import Component
from pdserve_kernels.formats import RowFormat
from pdserve_kernels.interface import Batch, Ops, RowCache
from pdserve_worker.cache.pool import Pool


class TokenCache:
    """Declares a paged cache with one row for each token, and writes rows to it."""

    def __init__(self, ops: Ops, name: str, layer: int, width: int, stored: RowFormat) -> None:
        self._caches = ops.caches
        self._format = stored
        self.component = Component(
            name=name, layer=layer, width=width, row_format=stored.name, packed_bytes=stored.row_bytes(width)
        )

    def store(self, rows: Tensor, rotary: Tensor, batch: Batch, pool: Pool) -> RowCache:
        """Rotates the rows' last values and writes them. Returns the cache that now holds them."""
        cache = RowCache(pool[self.component][:, 0], self._format, self.component.width)
        encoded = self._caches.rotate(
            rows, rotary, batch.positions, width=cache.width, row_format=self._format
        )
        self._caches.write_entries(encoded, cache.rows, batch, ratio=1)
        return cache
