"""Tracks the names that clients may ask for.

A name belongs to workers, and not to the router, so that it always means the weights that it was given to.
During a rollout there may be several.
"""

import asyncio
import math
from collections.abc import Callable, Iterable, Sequence
from itertools import chain

from pdserve_router.errors import ApiError
from pdserve_router.fleet.worker import Worker


class ServedNames:
    """Knows which names are served, which are waiting for workers, and which have gone."""

    def __init__(self, wanted: str, aliases: Sequence[str]) -> None:
        self.wanted = wanted  # by the spec; its workers may not have loaded yet
        self._all_wanted = [wanted, *aliases]
        # On the loop's clock; infinite while a pair is ready.
        self._served_until = dict.fromkeys(self._all_wanted, -math.inf)

    def of(self, worker: Worker) -> str:
        return worker.info.served_name or self.wanted

    def all_of(self, worker: Worker) -> list[str]:
        return [self.of(worker), *worker.info.aliases]

    def update(self, ready: Iterable[Worker], serving: Iterable[Worker]) -> None:
        """`serving` are the decode workers of ready pairs. While there are none, no name is forgotten."""
        served = dict.fromkeys(chain(*map(self.all_of, serving)), math.inf)
        known = {*self._all_wanted, *chain(*map(self.all_of, ready)), *(() if served else self._served_until)}
        self._served_until = {name: self.last_served(name) for name in known} | served

    def last_served(self, name: str) -> float:
        return min(self._served_until.get(name, -math.inf), asyncio.get_running_loop().time())

    def listed(self) -> list[str]:
        """The names that have a ready pair, with the wanted one first. Without any, the wanted ones."""
        served = [name for name, until in self._served_until.items() if until == math.inf]
        return sorted(served, key=lambda name: (name != self.wanted, name)) or self._all_wanted

    def check(self, name: str, adapters: Callable[[], list[str]]) -> None:
        if name not in self._served_until:
            raise self.not_found(name, adapters())

    def not_found(self, name: str, adapters: list[str]) -> ApiError:
        more = f", and its adapters are {', '.join(map(repr, adapters))}" if adapters else ""
        return ApiError(
            f"this deployment serves {' and '.join(map(repr, self.listed()))}, not {name!r}{more}",
            status=404,
            param="model",
            code="model_not_found",
        )
