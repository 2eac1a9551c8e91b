"""Keeps a worker's resident memory at what it uses."""

import ctypes
import gc
import time

_TRIM_SECONDS = 5.0
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)  # only glibc has it


def freeze_and_trim() -> None:
    """Gives back what loading used, and keeps the collector from walking torch's modules mid-stream."""
    gc.collect()
    gc.freeze()
    _malloc_trim(0)


class HeapTrimmer:
    """Returns the heap's free memory to the system every few seconds.

    glibc often fails to reuse the hole that an aligned tensor leaves, so steps grow the heap.

    A low mmap threshold would stop that too, but then every step would fault its tensors in afresh.
    """

    def __init__(self) -> None:
        self._due = time.monotonic() + _TRIM_SECONDS

    def trim_if_due(self) -> None:
        if (now := time.monotonic()) >= self._due:
            self._due = now + _TRIM_SECONDS
            _malloc_trim(0)
