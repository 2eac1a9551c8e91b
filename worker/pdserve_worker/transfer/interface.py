"""Defines what the handoff needs from a transfer engine."""

from collections.abc import Iterable
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Pieces = NDArray[np.int64]  # a row for each contiguous copy
SOURCE, DESTINATION, LENGTH = range(3)  # its columns

Address = tuple[str, int]  # one end of a TCP connection


class TransferError(Exception):
    """A channel could not open, or a write failed.

    After a failed write, any part of it may have landed, or may land later.
    """


def as_pieces(rows: Iterable[tuple[int, int, int]]) -> Pieces:
    return np.array(list(rows), np.int64).reshape(-1, 3)


def bytes_in(pieces: Pieces) -> int:
    return int(pieces[:, LENGTH].sum())


class Conversation(Protocol):
    """Carries messages to and from a process that has the link's key."""

    def send(self, message: bytes) -> None: ...

    def receive(self) -> bytes: ...

    def is_abandoned(self) -> bool: ...


class Channel(Protocol):
    """One engine, which exposes a range of memory. It serves one link, which can be cut off alone."""

    endpoint: str

    def write(self, endpoint: str, pieces: Pieces) -> None:
        """Blocks until the bytes are in the peer's memory, or raises `TransferError`. Thread-safe."""

    def connect(self, endpoint: str, peer: Conversation) -> None:
        """Over TCP, it precedes the first write to each endpoint, whose channel must `accept` meanwhile."""

    def accept(self, peer: Conversation) -> None:
        """Lets one channel in, if this engine must not be open to strangers."""

    def close(self) -> None:
        """A fence: once it returns, nothing that the peer has sent or will send can land.

        A channel that also writes is closed after its writes have returned.
        """


class Transport(Protocol):
    """Opens channels of one transfer engine."""

    host: str
    is_direct: bool  # the engine writes from pool to pool, as over RDMA, and not between staging buffers

    def open(self, memory: Tensor) -> Channel:
        """On any thread. The caller keeps `memory` alive until the channel is closed."""
