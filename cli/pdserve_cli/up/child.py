"""Runs a router or worker process, which can be started again at the same address."""

import asyncio
import contextlib
import ctypes
import os
import signal
import socket
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

import msgspec

from pdserve_api.launch import LAUNCH_VARIABLE, Listener, ProcessLaunch, http_url
from pdserve_cli.up.log import log
from pdserve_cli.up.memory_file import MemoryFile

_HOST = "127.0.0.1"
_PR_SET_PDEATHSIG = 1
_MAX_LINE_BYTES = 2**16
_LAST_OUTPUT_SECONDS = 1.0


def listen(port: int, host: str = _HOST) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=2048)


class MakeLaunch(Protocol):
    def __call__(self, listener: Listener, *, error_file: str) -> ProcessLaunch: ...


@dataclass(frozen=True)
class Exit:
    """How a child process ended."""

    code: int  # negative for a signal
    error: str  # the process's own explanation, if it gave one

    def __str__(self) -> str:
        if self.error:
            return f"could not start: {self.error}"
        if self.code >= 0:
            return f"exited with code {self.code}"
        hint = ", perhaps for lack of memory" if self.code == -signal.SIGKILL else ""
        return f"was ended by signal {-self.code} ({signal.strsignal(-self.code)}){hint}"


class Child:
    """Starts one process, forwards its output, and asks it to drain."""

    def __init__(
        self,
        name: str,
        module: str,
        bound: socket.socket,
        make_launch: MakeLaunch,
        environment: Mapping[str, str],
        on_exit: Callable[[], None] = lambda: None,
    ) -> None:
        self.name = name
        self._module = module
        self._first_socket: socket.socket | None = bound
        self._host, self._port = bound.getsockname()[:2]
        self._make_launch = make_launch
        self._environment = environment
        self._on_exit = on_exit
        self._error_file = MemoryFile("error")
        self._process: asyncio.subprocess.Process | None = None

    @property
    def url(self) -> str:
        return http_url(self._host, self._port)

    async def run(self) -> Exit:
        """Runs the process once. When this returns or is cancelled, its whole group is gone."""
        reader, writer = os.pipe()
        _, output = await asyncio.get_running_loop().connect_read_pipe(
            lambda: _Output(self.name), os.fdopen(reader, "rb", buffering=0)
        )
        try:
            process = self._process = await self._spawn(writer)
        except OSError as error:
            return Exit(1, str(error))
        finally:
            os.close(writer)
        try:
            await process.wait()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            code = await process.wait()
            self._on_exit()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(output.ended.wait(), _LAST_OUTPUT_SECONDS)
        return Exit(code, self._error_file.take_text())

    def ask_to_drain(self) -> bool:
        """Returns whether there is a process to ask."""
        if self._process is None or self._process.returncode is not None:
            return False
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._process.pid, signal.SIGTERM)
        return True

    async def _spawn(self, output: int) -> asyncio.subprocess.Process:
        bound, self._first_socket = self._first_socket or listen(self._port, self._host), None
        with bound:  # our copy closes, so that connections are refused once the child is dead
            listener = Listener(host=self._host, port=self._port, descriptor=bound.fileno())
            launch = self._make_launch(listener, error_file=self._error_file.path)
            return await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-u", "-m", self._module),  # -P: no imports from the current folder
                env={**self._environment, LAUNCH_VARIABLE: msgspec.json.encode(launch).decode()},
                stdin=asyncio.subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[bound.fileno()],
                process_group=0,  # Ctrl-C reaches `up` alone, which drains in order
                preexec_fn=_kill_on_parent_exit(),
            )


def _kill_on_parent_exit() -> Callable[[], None]:
    """What a child runs after the fork, so that the kernel kills it when `up` ends in any way."""
    prctl, parent = ctypes.CDLL(None).prctl, os.getpid()

    def arrange() -> None:
        prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != parent:  # it has ended already
            os._exit(1)

    return arrange


class _Output(asyncio.Protocol):
    """Logs a child's lines under its name."""

    def __init__(self, name: str) -> None:
        self.ended = asyncio.Event()
        self._name = name
        self._unfinished = b""

    def data_received(self, data: bytes) -> None:
        *lines, self._unfinished = (self._unfinished + data).replace(b"\r", b"\n").split(b"\n")
        if len(self._unfinished) > _MAX_LINE_BYTES:
            lines, self._unfinished = [*lines, self._unfinished], b""
        for line in filter(None, lines):
            log(self._name, line.decode(errors="replace"))

    def connection_lost(self, exc: Exception | None) -> None:
        self.data_received(b"\n")
        self.ended.set()
