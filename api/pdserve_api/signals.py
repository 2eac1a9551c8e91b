"""Handles SIGTERM during start-up. It imports nothing slow, so that a process can call it first."""

import os
import signal


def exit_on_sigterm() -> None:
    """Exits on SIGTERM until a drain handles it. A container's first process would ignore it."""
    signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
