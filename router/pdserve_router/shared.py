"""Gives the processes of one router common counts, and channels for what they must tell each other."""

import fcntl
import hashlib
import mmap
import os
import secrets
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from pdserve_api.linux import memfd_create

Message = TypeVar("Message")

_SLOTS = 2**17  # names are those of workers and tenants, and only touched pages take memory
_MAX_PROBES = 256
_WORD_BYTES = 8


class Tally:
    """A count over all processes. Each writes only its own part, so adding needs no lock.

    To keep to a limit, add first, then compare the total, and take it back if it is too high.
    """

    __slots__ = ("_index", "parts")

    def __init__(self, parts: memoryview, index: int) -> None:
        self.parts = parts  # by process
        self._index = index

    def add(self, count: int) -> None:
        self.parts[self._index] += count

    def set_own(self, count: int) -> None:
        self.parts[self._index] = count

    @property
    def own(self) -> int:
        return self.parts[self._index]

    @property
    def total(self) -> int:
        return sum(self.parts)

    @property
    def elsewhere(self) -> int:
        return sum(self.parts) - self.parts[self._index]


class Shared:
    """One process's view of what all share. By default, the process is the router's only one."""

    def __init__(self, processes: int = 1, index: int = 0, descriptor: int | None = None) -> None:
        """`processes` is the most that may run. All but the first inherit the memory's `descriptor`."""
        self.processes = processes
        self.index = index
        self.send: Callable[[str, bytes], None] | None = None  # set once there is another process
        self._tallies: dict[str, Tally] = {}
        self._receivers: dict[str, Callable[[bytes], None]] = {}
        if processes > 1:
            self.descriptor = memfd_create("pdserve-router") if descriptor is None else descriptor
            os.ftruncate(self.descriptor, size := _SLOTS * (1 + processes) * _WORD_BYTES)
            self._words = memoryview(mmap.mmap(self.descriptor, size)).cast("q")
        seed = self.tally("seed")
        if index == 0:
            seed.set_own(secrets.randbits(63))
        self.secret = seed.total.to_bytes(_WORD_BYTES)  # for hashes that no client may predict

    def tally(self, name: str) -> Tally:
        """Returns the count of that name. A client must not be able to choose names, since none is freed."""
        if (tally := self._tallies.get(name)) is None:
            parts = self._find(name) if self.processes > 1 else None
            private = memoryview(bytearray(self.processes * _WORD_BYTES)).cast("q")
            tally = self._tallies[name] = Tally(private if parts is None else parts, self.index)
        return tally

    def channel(
        self, name: str, kind: type[Message], on_message: Callable[[Message], Any]
    ) -> Callable[[Message], None]:
        """Returns a function that has `on_message` called, soon and in order, in every other process."""
        decode = msgspec.msgpack.Decoder(kind).decode
        self._receivers[name] = lambda data: on_message(decode(data))

        def publish(message: Message) -> None:
            if self.send is not None:
                self.send(name, msgspec.msgpack.encode(message))

        return publish

    def deliver(self, name: str, data: bytes) -> None:
        if (receive := self._receivers.get(name)) is not None:
            receive(data)

    def _find(self, name: str) -> memoryview | None:
        """Looks the name up in an open hash table, or enters it. None if the table is full."""
        key = int.from_bytes(hashlib.blake2b(name.encode(), digest_size=7).digest()) + 1
        fcntl.lockf(self.descriptor, fcntl.LOCK_EX)
        try:
            for probe in range(_MAX_PROBES):
                start = (key + probe) % _SLOTS * (1 + self.processes)
                if self._words[start] in (0, key):
                    self._words[start] = key
                    return self._words[start + 1 : start + 1 + self.processes]
            return None
        finally:
            fcntl.lockf(self.descriptor, fcntl.LOCK_UN)
