"""Checks that the processes that live through a whole run stay the same size, and that memory returns."""

import asyncio
import subprocess
from statistics import median

_SAMPLE_SECONDS = 1
# How far a process may grow, from the run's second quarter to its last. The first is left for warming up.
ALLOWED_GROWTH = {"MiB resident": 16, "open files": 16, "threads": 8}

MOMENTS = ("before the start", "before the faults", "after the faults", "after the end")
# For each worker, from before the faults to after them.
_ALLOWED_MIB = {"MiB on the host": 32, "MiB on the GPUs": 64}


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


def memory_in_use(processes, *, on_gpu):
    """The GPUs' is that of the whole cards, so it includes a dead worker's cache that is still mapped."""
    used = {"MiB on the host": sum(process.memory_info().rss for process in processes) / 2**20}
    if on_gpu:
        query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        used["MiB on the GPUs"] = sum(map(int, subprocess.check_output(query).split()))
    return used


def not_returned(memory, *, workers):
    """`memory` has a reading for each of the `MOMENTS`."""
    return [
        f"{memory[later][what]:,.0f} {what} are in use {later}, and {size:,.0f} were {earlier}"
        for earlier, later, count in ((*MOMENTS[1:3], workers), (MOMENTS[0], MOMENTS[3], 1))
        for what, size in memory[earlier].items()
        if memory[later][what] - size > count * _ALLOWED_MIB[what]
    ]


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
