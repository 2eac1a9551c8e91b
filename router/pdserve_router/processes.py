"""Runs a router as several processes, so that it can use several cores.

The first process listens, and hands connections on once it has many. It also relays the channels' messages.
Each process has its own links to the workers. If one ends or freezes, they all end, since its part of the
shared counts would be wrong for good.
"""

import asyncio
import contextlib
import logging
import os
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

import msgspec

from pdserve_api.launch import LAUNCH_VARIABLE, RouterLaunch, Sibling
from pdserve_router.shared import Shared

KEPT_CONNECTIONS = 64  # so few stay together, where a conversation's next turn finds its tokens

_TICK_SECONDS = 0.25
_POLL_SECONDS = 0.02
_EXIT_SECONDS = 10
_BUSY_MILLISECONDS = 1000  # a process that has not ticked for this long gets no connection
_FROZEN_MILLISECONDS = 60_000
_MAX_BACKLOG_BYTES = 64 << 20
_HEAD = struct.Struct("<BI")  # the lengths of a channel's name and of a message

logger = logging.getLogger(__name__)


@dataclass
class _Child:
    index: int
    process: subprocess.Popen[bytes]
    handover: socket.socket
    handed: int = 0  # connections so far


class Processes:
    """One process's ties to the others."""

    def __init__(self, launch: RouterLaunch) -> None:
        self._launch = launch
        own = self._sibling = launch.sibling
        self.shared = Shared(launch.processes, own.index, own.memory) if own else Shared(launch.processes)
        self.connections = self.shared.tally("connections")
        self._taken = self.shared.tally("connections taken over")
        self._ticked = self.shared.tally("ticked")  # in milliseconds of the monotonic clock
        self._serving = self.shared.tally("serving")
        self._drained = self.shared.tally("drained")
        self._first_has_left = asyncio.Event()
        self._children: list[_Child] = []
        self._writers: dict[int, asyncio.StreamWriter] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self._is_leaving = False

    @property
    def is_first(self) -> bool:
        return self._sibling is None

    async def start(self, make_protocol: Callable[[], asyncio.Protocol], tick: Callable[[], bool]) -> None:
        """Every channel must exist by now. `tick` is called often, and says whether this one can serve."""
        if self._launch.processes == 1:
            return
        self.shared.send = self._publish
        if own := self._sibling:
            await self._join(0, socket.socket(fileno=own.messages))
            self._tasks.append(asyncio.create_task(self._take_over(own.handover, make_protocol)))
        else:
            for index in range(1, self._launch.processes):
                await self._join(index, self._spawn(index))
        self._tasks.append(asyncio.create_task(self._keep_ticking(tick)))

    def hand_over(self, descriptor: int) -> bool:
        """Gives a new connection to the process with the fewest. Returns False if this one should keep it."""
        counts, recently = self.connections.parts, _milliseconds() - _BUSY_MILLISECONDS
        if not self._children or self._is_leaving or counts[0] < KEPT_CONNECTIONS:
            return False

        def load(child: _Child) -> int:
            return counts[child.index] + child.handed - self._taken.parts[child.index]

        able = [
            each
            for each in self._children
            if self._serving.parts[each.index] and self._ticked.parts[each.index] > recently
        ]
        if (child := min(able, key=load, default=None)) is None or load(child) >= counts[0]:
            return False
        try:
            socket.send_fds(child.handover, [b"c"], [descriptor])
        except OSError:  # it is far behind
            return False
        child.handed += 1
        return True

    def ask_to_drain(self) -> None:
        self._is_leaving = True
        for child in self._children:
            child.process.terminate()

    async def leave_together(self, seconds: float) -> None:
        """Waits, after this process has drained, until all have. So a scrape finds them all to the end."""
        self._drained.set_own(1)
        if not self.is_first:
            await self._first_has_left.wait()
            return
        await self._wait_for(lambda child: bool(self._drained.parts[child.index]), seconds + _EXIT_SECONDS)
        for writer in self._writers.values():
            writer.close()
        await self._wait_for(lambda child: False, _EXIT_SECONDS)

    async def _wait_for(self, is_done: Callable[[_Child], bool], seconds: float) -> None:
        """Waits until each child is done or has exited."""
        for _ in range(round(seconds / _POLL_SECONDS)):
            if all(is_done(child) or child.process.poll() is not None for child in self._children):
                return
            await asyncio.sleep(_POLL_SECONDS)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        for writer in self._writers.values():
            writer.close()
        for child in self._children:
            child.handover.close()
            child.process.kill()
            child.process.wait()

    def _spawn(self, index: int) -> socket.socket:
        """Starts a process, and returns the socket for its messages."""
        messages, handover = socket.socketpair(), socket.socketpair(type=socket.SOCK_SEQPACKET)
        with messages[1], handover[1]:
            inherited = self.shared.descriptor, messages[1].fileno(), handover[1].fileno()
            launch = msgspec.structs.replace(self._launch, sibling=Sibling(index, *inherited))
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "pdserve_router"],
                env=os.environ | {LAUNCH_VARIABLE: msgspec.json.encode(launch).decode()},
                pass_fds=inherited,
            )
        handover[0].setblocking(False)
        self._children.append(_Child(index, process, handover[0]))
        return messages[0]

    async def _join(self, index: int, messages: socket.socket) -> None:
        reader, self._writers[index] = await asyncio.open_unix_connection(sock=messages)
        self._tasks.append(asyncio.create_task(self._listen(index, reader)))

    def _publish(self, name: str, data: bytes, source: int | None = None) -> None:
        frame = _HEAD.pack(len(name), len(data)) + name.encode("ascii") + data
        for index, writer in self._writers.items():
            if index != source and not writer.is_closing():
                writer.write(frame)
                if writer.transport.get_write_buffer_size() > _MAX_BACKLOG_BYTES:
                    _give_up(f"router process {index} reads no messages")

    async def _listen(self, index: int, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                split, length = _HEAD.unpack(await reader.readexactly(_HEAD.size))
                frame = await reader.readexactly(split + length)
                self._publish(name := frame[:split].decode(), frame[split:], source=index)
                try:
                    self.shared.deliver(name, frame[split:])
                except Exception:  # a fault of ours must not cut this process off
                    logger.exception("a message about %s failed", name)
        if not (self._is_leaving if self.is_first else self._drained.own):
            _give_up(f"router process {index} has ended")
        self._first_has_left.set()
        self._writers.pop(index).close()

    async def _take_over(self, descriptor: int, make_protocol: Callable[[], asyncio.Protocol]) -> None:
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        with socket.socket(fileno=descriptor) as handover:
            handover.setblocking(False)
            loop.add_reader(descriptor, readable.set)
            try:
                while await readable.wait():
                    readable.clear()
                    for connection in _received(handover):
                        with contextlib.suppress(OSError):  # its client has left
                            if connection is not None:
                                await loop.connect_accepted_socket(make_protocol, connection)
                        self._taken.add(1)
            finally:
                loop.remove_reader(descriptor)

    async def _keep_ticking(self, tick: Callable[[], bool]) -> None:
        silent = dict.fromkeys((child.index for child in self._children), 0.0)
        while True:
            self._serving.set_own(tick())
            self._ticked.set_own(now := _milliseconds())
            for index in () if self._is_leaving else silent:  # counts ticks, in case all were paused together
                is_silent = self._ticked.parts[index] < now - _BUSY_MILLISECONDS
                silent[index] = silent[index] + 1000 * _TICK_SECONDS if is_silent else 0
                if silent[index] > _FROZEN_MILLISECONDS:
                    self._children[index - 1].process.kill()
            await asyncio.sleep(_TICK_SECONDS)


def _received(handover: socket.socket) -> list[socket.socket | None]:
    """Takes the connections that wait. None stands for one that was lost for lack of descriptors."""
    connections: list[socket.socket | None] = []
    with contextlib.suppress(BlockingIOError):
        while (message := socket.recv_fds(handover, 1, 1))[0]:
            connections.append(socket.socket(fileno=message[1][0]) if message[1] else None)
    return connections


def _milliseconds() -> int:
    return int(1000 * time.monotonic())


def _give_up(reason: str) -> NoReturn:
    """Exits at once. The others follow when their sockets to this one close."""
    logger.error("%s, so the router exits", reason)
    os._exit(1)
