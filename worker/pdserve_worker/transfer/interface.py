"""Defines what the handoff needs from a transfer engine."""

from typing import NamedTuple, Protocol

from torch import Tensor


class TransferError(Exception):
    """A channel could not open, or a write failed.

    After a failed write, any part of it may have landed, or may land later.
    """


class Piece(NamedTuple):
    """One contiguous copy, from an address here to an address at the peer."""

    source: int
    destination: int
    length: int


class Channel(Protocol):
    """Exposes a pool to one link's peer. Each link has its own, so that one can be cut off alone."""

    endpoint: str

    def write(self, endpoint: str, pieces: list[Piece]) -> None:
        """Blocks until the bytes are in the peer's memory, or raises `TransferError`. Thread-safe."""

    def close(self) -> None:
        """A fence: once it returns, nothing that the peer has sent or will send can land.

        A channel that also writes is closed after its writes have returned.
        """


class Transport(Protocol):
    """Opens channels of one transfer engine."""

    def open(self, memory: Tensor) -> Channel:
        """On any thread. The caller keeps `memory` alive until the channel is closed."""
