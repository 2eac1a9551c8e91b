"""Gathers the metrics of all of a router's processes for one scrape."""

import asyncio
import secrets
from collections.abc import Iterator

import msgspec
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from pdserve_router.errors import ApiError
from pdserve_router.shared import Shared

_ANSWER_SECONDS = 5
_SUMMED_GAUGES = ("process_resident_memory_bytes", "process_virtual_memory_bytes", "process_open_fds")

_Sample = tuple[str, str, dict[str, str], float]  # its family, name, labels and value


class _Answer(msgspec.Struct, array_like=True):
    question: int
    samples: list[_Sample]


class Scraper:
    """Sums counters and histograms over the processes. A gauge must read shared counts by itself."""

    def __init__(self, registry: CollectorRegistry, shared: Shared) -> None:
        self._registry = registry
        self._others = shared.processes - 1
        self._waiting: dict[int, asyncio.Queue[list[_Sample]]] = {}
        self._ask = shared.channel("scrape", int, self._on_question)
        self._answer = shared.channel("samples", _Answer, self._on_answer)

    async def scrape(self) -> bytes:
        """Fails if a process does not answer, since a sum that fell would read as a restart."""
        answers = self._waiting[question := secrets.randbits(63)] = asyncio.Queue()
        self._ask(question)
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                samples = [sample for _ in range(self._others) for sample in await answers.get()]
        except TimeoutError:
            raise ApiError("one of the router's processes does not answer", status=503) from None
        finally:
            del self._waiting[question]
        return generate_latest(_Sum(self._registry, samples))

    def _on_question(self, question: int) -> None:
        samples = [
            (family.name, sample.name, sample.labels, float(sample.value))
            for family in self._registry.collect()
            if family.type != "gauge" or family.name in _SUMMED_GAUGES
            for sample in family.samples
        ]
        self._answer(_Answer(question, samples))

    def _on_answer(self, answer: _Answer) -> None:
        if (answers := self._waiting.get(answer.question)) is not None:
            answers.put_nowait(answer.samples)


class _Sum(Collector):
    def __init__(self, registry: CollectorRegistry, others: list[_Sample]) -> None:
        self._registry = registry
        self._others: dict[str, list[_Sample]] = {}
        for sample in others:
            self._others.setdefault(sample[0], []).append(sample)

    def collect(self) -> Iterator[Metric]:
        for family in self._registry.collect():
            places = {(each.name, *sorted(each.labels.items())): at for at, each in enumerate(family.samples)}
            for _, name, labels, value in self._others.get(family.name, ()):
                at = places.setdefault((name, *sorted(labels.items())), len(family.samples))
                if at == len(family.samples):
                    family.add_sample(name, labels, value)
                else:
                    own = family.samples[at]
                    joined = min(own.value, value) if name.endswith("_created") else own.value + value
                    family.samples[at] = own._replace(value=joined)
            yield family
