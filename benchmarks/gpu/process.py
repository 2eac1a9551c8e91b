"""Runs calls in another process. A CUDA fault spoils a process, and only its end frees the whole card."""

import contextlib
import importlib
import multiprocessing
import os
import signal
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

CALL_SECONDS = 180


class Process:
    """Runs calls in a child, which starts at once and imports `module` while the caller works."""

    def __init__(self, module: str) -> None:
        self._executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._pid = self._executor.submit(os.getpid)
        self._executor.submit(_import, module)
        self._is_closed = False

    def submit(self, function: Callable[..., T], *arguments: Any, **keywords: Any) -> Future[T]:
        return self._executor.submit(function, *arguments, **keywords)

    def call(self, function: Callable[..., T], *arguments: Any, **keywords: Any) -> T:
        return self.submit(function, *arguments, **keywords).result(CALL_SECONDS)

    def wait(self) -> None:
        """Returns once the import and all earlier calls have ended."""
        self.call(os.getpid)

    def close(self) -> None:
        """Returns once the process has ended."""
        if not self._is_closed:
            self._is_closed = True
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid.result(), signal.SIGKILL)
            self._executor.shutdown()


def _import(module: str) -> None:
    importlib.import_module(module)
