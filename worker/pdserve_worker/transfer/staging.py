"""Moves frames between a pool and the only memory that an engine exposes over TCP, where they are sealed."""

import contextlib
import queue
from collections.abc import Iterator

import torch
from torch import Tensor

from pdserve_kernels.cpu.memory import map_huge_pages
from pdserve_worker.transfer.copies import Copier
from pdserve_worker.transfer.interface import Pieces, bytes_in
from pdserve_worker.transfer.sealing import TAG_BYTES, SealedConnection

FRAME_BYTES = 8 << 20
SLOT_BYTES = FRAME_BYTES + 4096  # with its tag
MOST_LANES = 5  # engines on a link, since each moves all of its bytes on one thread
STREAMS_PER_LANE = 2  # one frame is sealed or opened while another travels
MOST_STREAMS = MOST_LANES * STREAMS_PER_LANE


def host_bytes(size: int) -> Tensor:
    """Costs no memory until it is touched."""
    return torch.frombuffer(map_huge_pages(size), dtype=torch.uint8, count=size)


class _Workspace:
    def __init__(self, pool: Tensor) -> None:
        self.copier = Copier(pool, FRAME_BYTES)
        self.plain = (
            torch.empty(FRAME_BYTES, dtype=torch.uint8, pin_memory=True)
            if pool.is_cuda
            else host_bytes(FRAME_BYTES)
        )
        self.sealed = host_bytes(SLOT_BYTES)


class Stager:
    """Seals and opens frames in `count` private workspaces, which all of a rank's links share.

    The cipher never works on exposed memory. It reads each sealed byte twice, once for the tag, and a
    stranger could change the byte in between. No workspace is held while a peer is waited for.
    """

    def __init__(self, pool: Tensor, count: int) -> None:
        self._idle = queue.LifoQueue[_Workspace]()
        with torch.cuda.device_of(pool):
            for _ in range(count):
                self._idle.put(_Workspace(pool))

    def pack(self, frame: Pieces, connection: SealedConnection, slot: Tensor) -> int:
        """Returns how many bytes of `slot` must travel."""
        size = bytes_in(frame)
        with self._workspace() as own:
            own.copier.gather(frame, own.plain)
            sealed = own.sealed.numpy()[: size + TAG_BYTES]
            connection.seal(own.plain.numpy()[:size].data, sealed.data)
            slot.numpy()[: len(sealed)] = sealed
        return len(sealed)

    def unpack(self, slot: Tensor, connection: SealedConnection, frame: Pieces) -> None:
        """Nothing reaches the pool unless the whole frame is authentic."""
        size = bytes_in(frame)
        with self._workspace() as own:
            sealed = own.sealed.numpy()[: size + TAG_BYTES]
            sealed[:] = slot.numpy()[: len(sealed)]
            connection.open(sealed.data, own.plain.numpy()[:size].data)
            own.copier.scatter(own.plain, frame)

    @contextlib.contextmanager
    def _workspace(self) -> Iterator[_Workspace]:
        own = self._idle.get()
        try:
            yield own
        finally:
            self._idle.put(own)
