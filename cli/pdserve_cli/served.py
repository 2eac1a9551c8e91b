"""Runs `pdserve up` for the length of another command's measurement."""

import contextlib
import re
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from pdserve_api.errors import UserError

_READY = re.compile(r"Ready at (\S+)/v1")


def up_command(manifest: Path, overrides: Sequence[str], port: int) -> list[str]:
    options = [f"--port={port}", *(f"--set={override}" for override in overrides)]
    return [sys.executable, "-P", "-m", "pdserve_cli", "up", str(manifest.absolute()), *options]


@contextlib.contextmanager
def served(command: Sequence[str], log: IO[str], name: str) -> Iterator[str]:
    """Yields the URL once it serves. `log` must be readable too."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the deployment is stopped too
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log, text=True
    ) as up:
        try:
            if not (ready := next(filter(None, map(_READY.match, up.stdout or ())), None)):
                log.seek(0)
                raise UserError(f"{name} did not start:\n{log.read()[-2000:]}")
            yield ready[1]
        finally:
            up.terminate()
            up.communicate()
