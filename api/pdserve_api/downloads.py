"""Runs a checkpoint's downloads side by side, and shows their progress."""

import contextlib
import os
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

from pdserve_api.checkpoint_files import OnBytes

THREADS = 8

_REDRAW_SECONDS = 0.2
_LOG_SECONDS = 10.0


class Progress:
    """Shows one bar for all files on stderr: redrawn on a terminal, and as occasional lines in a log."""

    def __init__(self, uri: str, sizes: dict[str, int]) -> None:
        self.sizes = sizes
        self.received = dict.fromkeys(sizes, 0)
        self._uri = uri
        self._in_place = sys.stderr.isatty()
        self._started = self._due = time.monotonic()

    def counter(self, name: str) -> OnBytes:
        """Returns a function that counts one file's bytes from zero. Several threads may call it."""
        self.received[name], lock = 0, threading.Lock()

        def add(count: int) -> None:
            with lock:
                self.received[name] += count

        return add

    def show(self) -> None:
        if self._in_place:
            self._write("")
        elif time.monotonic() >= self._due:
            self._due = time.monotonic() + _LOG_SECONDS
            self._write("\n")

    def close(self) -> None:
        self._write("\n")

    def _write(self, end: str) -> None:
        from huggingface_hub.utils.tqdm import are_progress_bars_disabled, tqdm

        if not self.sizes or are_progress_bars_disabled():
            return
        counts = sum(self.received.values()), sum(self.sizes.values()), time.monotonic() - self._started
        width = shutil.get_terminal_size().columns - 1 if self._in_place else None
        bar = tqdm.format_meter(*counts, width, self._uri, ascii=" #", unit="B", unit_scale=True)
        with contextlib.suppress(OSError):
            os.write(sys.stderr.fileno(), ("\r" * self._in_place + bar + end).encode(errors="replace"))


def run_downloads(download: Callable[[str], None], names: Iterable[str], progress: Progress) -> None:
    """After a failure, it starts no further download, and lets those that are under way end."""
    threads = ThreadPoolExecutor(THREADS)
    try:
        running = {threads.submit(download, name) for name in names}
        while running:
            progress.show()
            ended, running = wait(running, _REDRAW_SECONDS, FIRST_EXCEPTION)
            for each in ended:
                each.result()
    finally:
        threads.shutdown(cancel_futures=True)
