"""Receives KV on one link, at one decode rank."""

import contextlib
import ipaddress
import logging
import secrets
import socket
import threading
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from pdserve_api.wire import SILENCE_SECONDS
from pdserve_worker.transfer.copies import Copier, check_within
from pdserve_worker.transfer.interface import (
    DESTINATION,
    SOURCE,
    Channel,
    Pieces,
    TransferError,
    bytes_in,
)
from pdserve_worker.transfer.peer_pool import PeerPool
from pdserve_worker.transfer.protocol import Entrance, Lane, Mode, decode_order
from pdserve_worker.transfer.sealing import KEY_BYTES, SealedConnection, hang_up
from pdserve_worker.transfer.staging import FRAME_BYTES, Stager

_MOST_UNKNOWN_CALLERS = 128  # beyond that, the one that has waited longest to show the key is cut off
_log = logging.getLogger(__name__)

Store = Callable[[SealedConnection, int, Pieces], None]  # carries out one order


def staged_store(pool: Tensor, stager: Stager, slots: Tensor) -> Store:
    def store(connection: SealedConnection, slot: int, frame: Pieces) -> None:
        check_within(frame, DESTINATION, pool.nbytes)
        if not 0 <= slot < len(slots) or bytes_in(frame) > FRAME_BYTES:
            raise TransferError("the peer named bytes outside the staging buffers")
        stager.unpack(slots[slot], connection, frame)

    return store


def pulling_store(pool: Tensor, sources: Mapping[int, PeerPool]) -> Store:
    """Prefill holds the pages until it is answered, or hangs up. After that no copy begins.

    One that was frozen halfway may still read them, but prefill never confirms that fill, so it is not used.
    """
    copiers = {rank: Copier(pool) for rank in sources}

    def store(connection: SealedConnection, rank: int, pieces: Pieces) -> None:
        if rank not in sources:
            raise TransferError(f"the peer's rank {rank} holds nothing for this one")
        check_within(pieces, SOURCE, sources[rank].size)
        check_within(pieces, DESTINATION, pool.nbytes)
        if connection.is_abandoned():
            raise ConnectionError("the order is withdrawn")
        sources[rank].read(pieces, copiers[rank])

    return store


class OrderServer:
    """Listens for a link's senders, and carries out each one's orders on a thread.

    These threads make every write to the pool. So to stop them is a fence, whatever became of the senders.
    """

    def __init__(self, host: str, store: Store, channels: Sequence[Channel] = ()) -> None:
        family = socket.AF_INET6 if ipaddress.ip_address(host).version == 6 else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family)
        self.host, self.port, self.key = host, self._listener.getsockname()[1], secrets.token_bytes(KEY_BYTES)
        self._store, self._channels = store, channels
        self._threads: dict[socket.socket, threading.Thread] = {}
        self._unknown: dict[socket.socket, None] = {}  # in the order of their calls
        self._acceptor = threading.Thread(target=self._accept, name="kv accept", daemon=True)
        self._acceptor.start()

    def close(self) -> None:
        hang_up(self._listener)
        self._acceptor.join()
        self._listener.close()
        threads = self._threads.copy()
        for connection in threads:
            hang_up(connection)
        for thread in threads.values():
            thread.join()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                for oldest in list(self._unknown)[:-_MOST_UNKNOWN_CALLERS]:
                    hang_up(oldest)
                thread = threading.Thread(target=self._serve, args=(connection,), name="kv in", daemon=True)
                self._threads[connection], self._unknown[connection] = thread, None
                thread.start()

    def _serve(self, raw: socket.socket) -> None:
        try:
            raw.settimeout(SILENCE_SECONDS)
            connection = SealedConnection(raw, self.key, is_caller=False)
            lanes = connection.receive()  # shows that the caller has the key
            del self._unknown[raw]
            for lane in lanes:  # those that its engine is about to call
                self._channels[lane].accept(connection)
            raw.settimeout(None)
            while True:
                connection.send(b"")
                self._store(connection, *decode_order(connection.receive()))
        except Exception as error:  # the sender sees the connection end, and gives up the link
            if raw not in self._unknown and not isinstance(error, ConnectionError):
                _log.warning("receiving KV failed: %s", error, exc_info=not isinstance(error, TransferError))
        finally:
            self._unknown.pop(raw, None)
            del self._threads[raw]
            raw.close()


class Inlet:
    """Holds all that a decode rank has opened for one link."""

    def __init__(
        self,
        mode: Mode,
        resources: contextlib.ExitStack,
        server: OrderServer | None = None,
        channels: Sequence[Channel] = (),
        exposed: Tensor | None = None,
    ) -> None:
        self.mode = mode
        self._resources, self._server, self._exposed = resources, server, exposed
        lanes = [Lane(each.endpoint, exposed.data_ptr()) for each in channels] if exposed is not None else []
        self.entrance = (
            Entrance(mode=mode, lanes=lanes, host=server.host, port=server.port, key=server.key)
            if server
            else Entrance(mode=mode, lanes=lanes)
        )

    def close(self) -> None:
        """A fence: once it returns, nothing that the peer has sent or will send can reach the pool."""
        self._resources.close()
