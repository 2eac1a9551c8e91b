"""Imports nothing slow, so that a process can call it first."""

import os
import signal


def exit_on_sigterm() -> None:
    """Until a drain takes the signal over. A container's first process would otherwise ignore it."""
    signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
