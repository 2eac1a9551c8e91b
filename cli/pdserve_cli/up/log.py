"""Writes one log, on stderr, for `up` and its children."""

import contextlib
import os

_STDERR = 2


def log(name: str, line: str) -> None:
    # Unbuffered and forgiving: a terminal that has closed must not keep a drain from finishing.
    with contextlib.suppress(OSError):
        os.write(_STDERR, f"{name:<11} | {line}\n".encode(errors="replace"))
