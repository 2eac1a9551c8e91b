"""Runs a helper process, and sends messages through the pipes to and from it."""

import contextlib
import fcntl
import subprocess
import sys
from collections.abc import Iterator
from typing import IO

_LENGTH_BYTES = 4


def write_frame(pipe: IO[bytes], data: bytes) -> None:
    pipe.write(len(data).to_bytes(_LENGTH_BYTES) + data)
    pipe.flush()


def read_frame(pipe: IO[bytes]) -> bytes:
    if len(length := pipe.read(_LENGTH_BYTES)) < _LENGTH_BYTES:
        raise EOFError("the pipe to a helper process has closed")
    return pipe.read(int.from_bytes(length))


class Helper:
    """Runs a module in a process that starts when needed. Only `kill` may come from another thread."""

    def __init__(self, module: str, *arguments: str, pipe_bytes: int = 0) -> None:
        self._command = [sys.executable, "-P", "-m", module, *arguments]
        self._pipe_bytes = pipe_bytes
        self._process: subprocess.Popen[bytes] | None = None

    @contextlib.contextmanager
    def exchange(self) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
        """Yields its input and output. An error in the block ends it, since a message may be half sent."""
        if self._process is None or self._process.poll() is not None:
            self.close()
            self._process = self._start()
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        try:
            yield self._process.stdin, self._process.stdout
        except BaseException:
            self.close()
            raise

    def kill(self) -> None:
        if process := self._process:
            process.kill()

    def close(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()

    def _start(self) -> subprocess.Popen[bytes]:
        process = subprocess.Popen(
            self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0
        )
        for pipe in filter(None, (process.stdin, process.stdout) if self._pipe_bytes else ()):
            with contextlib.suppress(PermissionError):  # one user's pods on a node share 64 MiB of pipes
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, self._pipe_bytes)
        return process
