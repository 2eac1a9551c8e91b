"""Chooses each step's thread count, so that a busy worker borrows the cores of idle ones."""

import math
import mmap
import os
from pathlib import Path

from pdserve_api.launch import CoreShare

_CGROUP_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0))
    if _CGROUP_QUOTA.exists():
        quota, period = _CGROUP_QUOTA.read_text().split()
        if quota != "max":
            cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


class Cores:
    """Shares a machine's cores among its workers that are computing a step."""

    def __init__(self, total: int, share: CoreShare | None) -> None:
        self._total = total
        self._index = share.index if share else 0
        self._busy: mmap.mmap | bytearray = bytearray(1)  # one flag for each worker on this machine
        if share is not None:
            with Path(share.board).open("r+b") as board:
                self._busy = mmap.mmap(board.fileno(), 0)

    @property
    def workers(self) -> int:
        return len(self._busy)

    @property
    def extremes(self) -> set[int]:
        """The thread counts with no other worker busy, and with all of them."""
        return {self._total, max(1, self._total // self.workers)}

    def claim(self) -> int:
        self._busy[self._index] = 1
        return max(1, self._total // max(1, sum(self._busy[:])))

    def release(self) -> None:
        self._busy[self._index] = 0
