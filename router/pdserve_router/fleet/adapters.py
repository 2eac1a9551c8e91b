"""Tells workers which LoRA adapters to hold, and finds the one that a name means on a pair."""

import contextlib
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from pdserve_api.adapter_source import AdapterSource, with_pins
from pdserve_api.fleet_report import AdapterReport
from pdserve_api.identity import ModelIdentity
from pdserve_router.fleet.worker import Worker


class Adapters:
    """A name means the first version that a worker loads, until the operator pins it or its entry changes."""

    def __init__(self, workers: Mapping[str, Worker]) -> None:
        self.names: set[str] = set()  # in any revision
        self._workers = workers
        self._listed: dict[str, dict[str, AdapterSource]] = {}  # by revision and name
        self._open = Counter[tuple[ModelIdentity, AdapterSource]]()  # requests, which may have to resume
        self._holds_unlisted = False
        self._started = weakref.WeakSet[Worker]()

    def follow(self, lists: Mapping[str, list[AdapterSource]]) -> None:
        """Call it after any change to the lists, the workers or what they have loaded."""
        if not (lists or self._listed or self._open):
            self._started.update(self._workers.values())
            return
        known = [each for listed in self._listed.values() for each in listed.values()]
        states = (state for worker in self._workers.values() for state in worker.adapter_states.values())
        known += [state.loaded for state in states if state.loaded and not state.source.fingerprint]
        self._listed = {
            revision: {each.name: each for each in with_pins(sources, known)}
            for revision, sources in lists.items()
        }
        self.names = {name for listed in self._listed.values() for name in listed}
        self._tell_workers()
        starting = filter(self.is_starting, self._workers.values())
        self._started.update([each for each in starting if "loading" not in self.describe(each).values()])

    def is_starting(self, worker: Worker) -> bool:
        """Whether it has yet to load or refuse its first adapters, so that it cannot replace another."""
        return worker not in self._started

    def source(self, name: str, worker: Worker) -> AdapterSource | None:
        return self._listed.get(worker.info.revision, {}).get(name)

    def are_loaded(self, name: str, workers: Sequence[Worker]) -> bool:
        source = self.source(name, workers[0])
        return source is not None and all(source.fingerprint in each.adapters for each in workers)

    def problem(self, name: str, workers: Sequence[Worker]) -> str:
        """Why one of these workers refuses the adapter, if any does."""
        states = (each.adapter_states.get(source) for each in workers if (source := self.source(name, each)))
        return next((state.problem for state in states if state and state.problem), "")

    def describe(self, worker: Worker) -> dict[str, str]:
        return {
            name: "ready" if self.are_loaded(name, [worker]) else self.problem(name, [worker]) or "loading"
            for name in self._listed.get(worker.info.revision, {})
        }

    def reports(self) -> dict[str, list[AdapterReport]]:
        """By revision, over its ready workers."""
        reports = {}
        for revision, listed in self._listed.items():
            own = [w for w in self._workers.values() if w.info.revision == revision and w.state == "ready"]
            reports[revision] = [
                AdapterReport(
                    source=source,
                    is_loaded=bool(own) and self.are_loaded(name, own),
                    problem=self.problem(name, own),
                )
                for name, source in listed.items()
            ]
        return reports

    @contextlib.contextmanager
    def holding(self, model: ModelIdentity, source: AdapterSource | None) -> Iterator[None]:
        """Keeps an open request's adapter on every worker that could resume it, even once it is unlisted."""
        if source is None:
            yield
            return
        self._open[model, source] += 1
        try:
            if not self._is_listed(source):  # it left while the prompt was tokenised
                self._tell_workers()
            yield
        finally:
            self._open[model, source] -= 1
            if not self._open[model, source]:
                del self._open[model, source]
                if self._holds_unlisted:
                    self._tell_workers()

    def _is_listed(self, source: AdapterSource) -> bool:
        return any(listed.get(source.name) == source for listed in self._listed.values())

    def _tell_workers(self) -> None:
        self._holds_unlisted = False
        for worker in self._workers.values():
            listed = dict.fromkeys(self._listed.get(worker.info.revision, {}).values())
            held = [source for model, source in self._open if model == worker.info.compatibility.model]
            worker.want_adapters(wanted := list(listed | dict.fromkeys(held)))
            self._holds_unlisted |= len(wanted) > len(listed)
