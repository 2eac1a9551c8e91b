"""Checks that the processes that live through a whole run stay the same size."""

import asyncio
from statistics import median

_SAMPLE_SECONDS = 1
# How far a process may grow, from the run's second quarter to its last. The first is left for warming up.
ALLOWED_GROWTH = {"MiB resident": 16, "open files": 16, "threads": 8}


class Resources:
    def __init__(self, processes):
        self.samples = {(name, what): [] for name in processes for what in ALLOWED_GROWTH}
        self._processes = processes

    async def watch(self, stop):
        while not stop.is_set():
            for name, process in self._processes.items():
                values = (process.memory_info().rss / 2**20, process.num_fds(), process.num_threads())
                for what, value in zip(ALLOWED_GROWTH, values, strict=True):
                    self.samples[name, what].append(value)
            await asyncio.sleep(_SAMPLE_SECONDS)


def quarters(samples):
    """Medians, which a worker's short peaks do not move."""
    size = len(samples) // 4
    return [median(samples[part * size : (part + 1) * size]) for part in range(4)]


def growth(samples):
    problems = []
    for (name, what), values in samples.items():
        _, second, _, last = quarters(values)
        if last - second > ALLOWED_GROWTH[what]:
            problems.append(f"{name} grew from {second:.0f} to {last:.0f} {what}")
    return problems
