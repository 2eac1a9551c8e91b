"""Keeps what a conversation's next turn will need again: the ids of its pieces, and its grammar."""

import hashlib
import threading
from collections import OrderedDict
from typing import Any, NamedTuple

_ENTRY_BYTES = 512  # its key and tuples, and its place in the table


class Memo:
    """Forgets the least recently used entries. Its methods may run in any thread."""

    def __init__(self, limit_bytes: int) -> None:
        self.size = 0
        self._limit = limit_bytes
        self._entries = OrderedDict[bytes, tuple[Any, int]]()
        self._lock = threading.Lock()

    def get(self, key: bytes) -> Any:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: bytes, value: object, size: int) -> None:
        with self._lock:
            self.size += size + _ENTRY_BYTES - self._entries.pop(key, (None, 0))[1]
            self._entries[key] = value, size + _ENTRY_BYTES
            while self.size > self._limit:
                self.size -= self._entries.popitem(last=False)[1][1]

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self.size = 0


class Shelf(NamedTuple):
    """The part of a memo that one owner may use. A hit is quick, so it would tell others what was sent."""

    memo: Memo
    owner: bytes = b""

    def within(self, name: str) -> "Shelf":
        return Shelf(self.memo, self.digest(name.encode()))

    def digest(self, data: bytes) -> bytes:
        return hashlib.blake2b(data, key=self.owner, digest_size=16).digest()
