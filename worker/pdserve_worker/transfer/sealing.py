"""Encrypts and authenticates what two ranks exchange, with AES-GCM under a key for each connection."""

import contextlib
import hmac
import itertools
import secrets
import select
import socket
import struct
from collections.abc import Iterator

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from pdserve_worker.transfer.interface import TransferError

KEY_BYTES = 32
TAG_BYTES = 16
_SALT_BYTES = 16
_NONCE_BYTES = 12
_LENGTH = struct.Struct("<Q")


class SealedConnection:
    """Carries sealed messages over a socket, and seals the frames that travel beside it. For one thread.

    Both ends salt the link's key, and count their nonces. So nothing can be replayed or reordered, on this
    connection or another.
    """

    def __init__(self, connection: socket.socket, link_key: bytes, *, is_caller: bool) -> None:
        self._socket = connection
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(ours := secrets.token_bytes(_SALT_BYTES))
        theirs = self._read(_SALT_BYTES)
        salts = ours + theirs if is_caller else theirs + ours
        self._cipher = AESGCM(hmac.digest(link_key, salts, "sha256"))
        # Messages and frames, in each direction, have nonces of their own.
        self._sent, self._sealed = (itertools.count(kind + is_caller, 4) for kind in (0, 2))
        self._received, self._opened = (itertools.count(kind + (not is_caller), 4) for kind in (0, 2))

    def send(self, message: bytes) -> None:
        """The length is sealed too, so a stranger cannot make the receiver allocate."""
        parts = _LENGTH.pack(len(message)), message
        self._socket.sendall(b"".join(self._cipher.encrypt(_nonce(self._sent), part, None) for part in parts))

    def receive(self) -> bytes:
        (length,) = _LENGTH.unpack(self._receive(_LENGTH.size))
        return self._receive(length)

    def is_abandoned(self) -> bool:
        """Whether the other end has hung up, though its last messages could still be read."""
        poller = select.poll()
        poller.register(self._socket, select.POLLRDHUP)
        return bool(poller.poll(0))

    def seal(self, plain: memoryview, sealed: memoryview) -> None:
        """`sealed` is `TAG_BYTES` longer. It releases the GIL, as `open` does."""
        self._cipher.encrypt_into(_nonce(self._sealed), plain, None, sealed)

    def open(self, sealed: memoryview, plain: memoryview) -> None:
        with _authentic():
            self._cipher.decrypt_into(_nonce(self._opened), sealed, None, plain)

    def _receive(self, length: int) -> bytes:
        with _authentic():
            return self._cipher.decrypt(_nonce(self._received), self._read(length + TAG_BYTES), None)

    def _read(self, length: int) -> bytes:
        data = bytearray()
        while len(data) < length:
            if not (more := self._socket.recv(length - len(data))):
                raise ConnectionError("the connection closed")
            data += more
        return bytes(data)


def hang_up(connection: socket.socket) -> None:
    """Wakes a thread that waits on the socket."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _nonce(counter: Iterator[int]) -> bytes:
    return next(counter).to_bytes(_NONCE_BYTES)


@contextlib.contextmanager
def _authentic() -> Iterator[None]:
    try:
        yield
    except InvalidTag:
        raise TransferError("bytes arrived that were altered, or not sealed with the link's key") from None
