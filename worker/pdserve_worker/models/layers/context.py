"""Carries one forward pass's inputs to the layers, and their results to later layers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, Self, TypeVar

from torch import Tensor

from pdserve_api.layout import Component
from pdserve_kernels.formats import row_format
from pdserve_kernels.interface import Batch, Planned, RowCache
from pdserve_worker.cache.pool import Pool
from pdserve_worker.distributed.group import ALONE, Group
from pdserve_worker.distributed.rows import OwnRows
from pdserve_worker.models.interface import Cut
from pdserve_worker.models.layers.tails import cut_batch

Shared = TypeVar("Shared")

Take = Callable[[Tensor], Tensor]  # from this rank's rows before a cut to those after it


class OutlivesCuts(ABC):
    """Something that layers share, and that later ones could not make anew for fewer rows."""

    @abstractmethod
    def cut(self, take: Take) -> Self: ...


class ForwardContext:
    """Holds the batch, the pool and the attention plans of one forward pass.

    With context parallelism over `group`, the residual holds only this rank's rows, which are `own`.
    """

    def __init__(
        self, batch: Batch, pool: Pool, token_ids: Tensor | None = None, group: Group = ALONE
    ) -> None:
        """A pass that only fills caches has no `token_ids`."""
        self._token_ids = token_ids
        self.batch = batch
        self.pool = pool
        self.own = OwnRows(batch, group)
        self.topk_indices: Tensor | None = None  # the positions that latent attention last attended to
        self.normalised: Tensor | None = None  # the next `PreNorm`'s result, if the last sublayer made it
        self._shared: dict[object, Any] = {}
        self._group = group
        self._pass_rows = len(batch.positions)
        self._places: Tensor | None = None  # after a cut, its rows' numbers in the whole pass

    @property
    def token_ids(self) -> Tensor:
        assert self._token_ids is not None
        return self._token_ids

    @cached_property
    def own_token_ids(self) -> Tensor:
        return self.own.take(self.token_ids)

    @cached_property
    def own_image_rows(self) -> Tensor | None:
        """Bool `[rows, 1]`. It is None unless the pass may have some."""
        is_image = self.batch.images.is_image
        return None if is_image is None else self.own.take(is_image)

    def with_images(self, embedded: Tensor) -> Tensor:
        """Puts the tower's rows in the place of the images' tokens."""
        if self.own_image_rows is None or (rows := self.batch.images.embeddings) is None:
            return embedded
        return self.own.take(rows).where(self.own_image_rows, embedded)

    def plan(self, attention: Planned[Shared]) -> Shared:
        """The attention's plan for this batch. The first layer to ask makes it."""
        return self.shared(attention, lambda: attention.plan(self.batch))

    def shared(self, key: object, make: Callable[[], Shared]) -> Shared:
        """One object for all the layers that ask with this key."""
        if key not in self._shared:
            self._shared[key] = make()
        found: Shared = self._shared[key]
        return found

    def cut(self, cut: Cut) -> tuple["ForwardContext", Take]:
        """Returns the context of the rows that go on."""
        batch, index = cut_batch(self.batch, cut)
        after = ForwardContext(batch, self.pool, self.token_ids.index_select(0, index), self._group)

        def take(own: Tensor) -> Tensor:
            return after.own.take(self.own.gather(own).index_select(0, index))

        after.topk_indices = None if self.topk_indices is None else take(self.topk_indices)
        after._shared = {
            key: each.cut(take) for key, each in self._shared.items() if isinstance(each, OutlivesCuts)
        }
        after._pass_rows = self._pass_rows
        after._places = index.long() if self._places is None else self._places.index_select(0, index)
        return after, take

    def whole(self, own: Tensor) -> Tensor:
        """Lays all ranks' results out as the pass's rows, with zeros for those that were cut."""
        rows = self.own.gather(own)
        if self._places is None:
            return rows
        return rows.new_zeros(self._pass_rows, rows.shape[1]).index_copy_(0, self._places, rows)

    def view(self, component: Component) -> Tensor:
        """`[pages or slots, rows, columns]` of a cache whose rows all heads share."""
        return self.pool[component][:, 0]

    def cache(self, component: Component) -> RowCache:
        return RowCache(self.view(component), row_format(component.row_format), component.width)
