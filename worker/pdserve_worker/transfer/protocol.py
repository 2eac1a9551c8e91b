"""Defines what a sending and a receiving rank tell each other."""

from typing import Literal

import msgspec
import numpy as np
from msgspec import Struct

from pdserve_api.wire import Inbox
from pdserve_worker.transfer.interface import Pieces, TransferError

Mode = Literal["pull", "staged", "direct"]


class Lane(Struct, frozen=True):
    """One of a receiver's engines, and the address of the memory that it exposes."""

    endpoint: str
    address: int


class Entrance(Struct, frozen=True, kw_only=True):
    """Says how a receiver is reached. As JSON, it is an `Inbox.endpoint`."""

    mode: Mode
    lanes: list[Lane] = []  # none for a pull
    # The receiver's own listener, and the link's key. A direct write needs neither.
    host: str = ""
    port: int = 0
    key: bytes = b""

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def decode(cls, text: str) -> "Entrance":
        try:
            return msgspec.json.decode(text, type=cls)
        except msgspec.DecodeError as error:
            raise TransferError(f"the peer's endpoint is unreadable: {error}") from None


def modes_of(inboxes: list[Inbox]) -> set[Mode]:
    return {Entrance.decode(inbox.endpoint).mode for inbox in inboxes}


def encode_order(origin: int, pieces: Pieces) -> bytes:
    """Asks the receiver to store pieces from a staging slot or a rank's pool, and then to answer."""
    return np.int64(origin).tobytes() + pieces.tobytes()


def decode_order(message: bytes) -> tuple[int, Pieces]:
    values = np.frombuffer(message, np.int64)
    return int(values[0]), values[1:].reshape(-1, 3)
