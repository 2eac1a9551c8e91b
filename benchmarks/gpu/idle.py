"""Asks the driver for what share of the time the GPU runs no kernel, whichever process it serves."""

import statistics
import threading
import time
from types import TracebackType
from typing import Self

import torch

_POLL_SECONDS = 0.05
_LONGEST_PERIOD = 1.0  # NVML's figure covers up to so many seconds before it is read


class IdleMeter:
    """Reads NVML's utilisation, in whole percent, for as long as it is entered."""

    def __init__(self) -> None:
        self._readings: list[tuple[float, int]] = []
        self._has_ended = threading.Event()
        self._thread = threading.Thread(target=self._poll)

    def __enter__(self) -> Self:
        self._read()  # here, so that a lack of NVML is raised
        self._thread.start()
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self._has_ended.set()
        self._thread.join()

    def share(self, start: float, end: float) -> float | None:
        """Between two monotonic times. None if no reading lies wholly within them."""
        busy = [percent for at, percent in self._readings if start + _LONGEST_PERIOD <= at <= end]
        return 1 - statistics.mean(busy) / 100 if busy else None

    def _poll(self) -> None:
        while not self._has_ended.wait(_POLL_SECONDS):
            self._read()

    def _read(self) -> None:
        self._readings.append((time.monotonic(), torch.cuda.utilization(0)))
