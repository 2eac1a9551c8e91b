"""Sends KV on one link, from one prefill rank."""

import contextlib
import socket
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

from torch import Tensor

from pdserve_worker.system.device import use_device
from pdserve_worker.transfer import waiting
from pdserve_worker.transfer.copies import ALIGNMENT
from pdserve_worker.transfer.interface import (
    Channel,
    Pieces,
    TransferError,
    Transport,
    as_pieces,
    bytes_in,
)
from pdserve_worker.transfer.plan import frames
from pdserve_worker.transfer.protocol import Entrance, encode_order
from pdserve_worker.transfer.sealing import SealedConnection, hang_up
from pdserve_worker.transfer.staging import (
    FRAME_BYTES,
    MOST_STREAMS,
    SLOT_BYTES,
    STREAMS_PER_LANE,
    Stager,
    host_bytes,
)

_LEAST_FRAME_BYTES = 1 << 20


class Outlet:
    """Writes to the ranks of one decode worker, each in the mode that it has chosen.

    A *stream* is a thread with a staging slot, and a connection to each receiver. It has one frame under way.
    """

    def __init__(
        self,
        transport: Transport,
        pool: Tensor,
        rank: int,
        receivers: Sequence[Entrance],
        stager: Stager,
        lanes: int,
    ) -> None:
        self._pool, self._rank, self._receivers, self._stager = pool, rank, receivers, stager
        self._connections: dict[tuple[int, int], SealedConnection] = {}  # by receiver and stream
        self._sockets: list[socket.socket] = []
        self._channels: list[Channel] = []
        self._errors: list[Exception] = []  # the first is the cause of the others
        self._is_staged = any(each.mode == "staged" for each in receivers)
        self._streams = lanes * STREAMS_PER_LANE if self._is_staged else max(1, len(receivers))
        self._slots = host_bytes(self._streams * SLOT_BYTES).view(self._streams, -1)
        self._threads = ThreadPoolExecutor(self._streams, "kv out", use_device, (pool.device,))
        try:
            if self._is_staged:
                self._channels += (transport.open(self._slots) for _ in range(lanes))
            elif any(each.mode == "direct" for each in receivers):
                self._channels.append(transport.open(pool))
            with self._noting_errors():
                for index in range(len(receivers)):
                    self._connect(index)
            self._raise_error()
        except BaseException:
            self.close()
            raise

    def write(self, orders: Sequence[tuple[int, Pieces]]) -> None:
        """Sends pieces to receivers, by index. It ends only when it has stopped reading the pool.

        After a failure, the outlet can only be closed.
        """
        jobs = deque(
            (index, part)
            for index, pieces in orders
            if len(pieces)
            for part in self._parts(self._receivers[index], pieces)
        )
        others = [
            self._threads.submit(self._work, stream, jobs)
            for stream in range(1, min(self._streams, len(jobs)))
        ]
        self._work(0, jobs)
        wait(others)
        self._raise_error()

    def close(self) -> None:
        """Follows the last write."""
        self._threads.shutdown()
        for connection in self._sockets:
            connection.close()
        for channel in self._channels:
            channel.close()

    def _connect(self, index: int) -> None:
        receiver = self._receivers[index]
        for stream in range({"direct": 0, "pull": 1, "staged": self._streams}[receiver.mode]):
            raw = socket.create_connection((receiver.host, receiver.port), waiting.GRACE_SECONDS)
            self._sockets.append(raw)
            connection = self._connections[index, stream] = SealedConnection(
                raw, receiver.key, is_caller=True
            )
            if receiver.mode == "staged" and stream < len(self._channels):  # a lane's first stream
                connection.send(bytes([lane := stream % len(receiver.lanes)]))
                self._channels[stream].connect(receiver.lanes[lane].endpoint, connection)
            else:
                connection.send(b"")
            connection.receive()
            if receiver.mode == "staged":
                self._move(receiver, stream, ALIGNMENT)  # so that a link that cannot write fails now

    def _parts(self, receiver: Entrance, pieces: Pieces) -> Iterator[Pieces]:
        """Frames are of one size, and as many as keep every stream busy to the end."""
        if receiver.mode != "staged":
            return iter([pieces])
        total = bytes_in(pieces)
        count = -(-total // (self._streams * FRAME_BYTES)) * self._streams
        return frames(pieces, max(_LEAST_FRAME_BYTES, -(-total // (count * 4096)) * 4096))

    def _work(self, stream: int, jobs: deque[tuple[int, Pieces]]) -> None:
        with self._noting_errors():
            while not self._errors:
                try:
                    index, pieces = jobs.popleft()
                except IndexError:
                    return
                self._send(index, stream, pieces)

    def _send(self, index: int, stream: int, pieces: Pieces) -> None:
        receiver = self._receivers[index]
        if receiver.mode == "direct":
            endpoint, address = receiver.lanes[0].endpoint, receiver.lanes[0].address
            self._channels[0].write(endpoint, pieces + (self._pool.data_ptr(), address, 0))  # noqa: RUF005
            return
        if receiver.mode == "pull":
            connection, origin = self._connections[index, 0], self._rank
        else:
            connection = self._connections[index, stream]
            origin = self._move(receiver, stream, self._stager.pack(pieces, connection, self._slots[stream]))
        connection.send(encode_order(origin, pieces))
        connection.receive()

    def _move(self, receiver: Entrance, stream: int, size: int) -> int:
        """Copies the start of a stream's slot to its slot at the receiver, and returns that one's number."""
        lane, slot = stream % len(self._channels), self._rank * MOST_STREAMS + stream
        theirs = receiver.lanes[lane % len(receiver.lanes)]
        piece = self._slots.data_ptr() + stream * SLOT_BYTES, theirs.address + slot * SLOT_BYTES, size
        self._channels[lane].write(theirs.endpoint, as_pieces([piece]))
        return slot

    @contextlib.contextmanager
    def _noting_errors(self) -> Iterator[None]:
        """Hangs up before the caller can free its pages, which withdraws any order that is still unread."""
        try:
            yield
        except Exception as error:
            self._errors.append(error)
            for each in self._sockets:
                hang_up(each)

    def _raise_error(self) -> None:
        for error in self._errors[:1]:
            if isinstance(error, OSError):
                raise TransferError(f"the decode worker did not take a write: {error}")
            raise error
