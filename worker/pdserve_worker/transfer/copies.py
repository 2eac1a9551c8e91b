"""Copies pieces between a pool and other memory that this process can address."""

import contextlib
from collections.abc import Iterator

import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from pdserve_worker.transfer.interface import DESTINATION, LENGTH, SOURCE, Pieces, TransferError, bytes_in
from pdserve_worker.transfer.plan import packed

ALIGNMENT = 16  # of every head in a page or slot, and so of every piece
_FEW_PIECES = 16
_LONG_PIECE_BYTES = 256 << 10  # a call for each then costs less than indexing, which copies twice


class Copier:
    """Makes one thread's copies, on a stream of their own. Each call returns once its bytes are in place.

    Few pieces go between the pool and pinned memory by DMA alone, which takes no time from a step's kernels.
    Many are gathered or scattered on the device, in `scratch_bytes` of its memory.
    """

    def __init__(self, pool: Tensor, scratch_bytes: int = 0) -> None:
        self._pool = pool
        self._stream = torch.cuda.Stream(pool.device, priority=-1) if pool.is_cuda else None
        self._scratch = pool.new_empty(scratch_bytes if pool.is_cuda else 0)

    def gather(self, pieces: Pieces, buffer: Tensor) -> None:
        """Lays the pieces' sources end to end in a buffer on the host."""
        pieces, size = packed(pieces, DESTINATION), bytes_in(pieces)
        with self._to_the_end(spins=False):
            if self._stream is None or len(pieces) <= _FEW_PIECES:
                _copy(self._pool, buffer, pieces)
            else:
                _launch(self._pool, self._scratch, pieces)
                buffer[:size].copy_(self._scratch[:size], non_blocking=True)

    def scatter(self, buffer: Tensor, pieces: Pieces) -> None:
        """The reverse of `gather`, to the pieces' destinations."""
        pieces, size = packed(pieces, SOURCE), bytes_in(pieces)
        with self._to_the_end(spins=False):
            if self._stream is None or len(pieces) <= _FEW_PIECES:
                _copy(buffer, self._pool, pieces)
            else:
                self._scratch[:size].copy_(buffer[:size], non_blocking=True)
                _launch(self._scratch, self._pool, pieces)

    def pull(self, source: Tensor, pieces: Pieces) -> None:
        """Copies from GPU memory."""
        with self._to_the_end(spins=True):
            _launch(source, self._pool, pieces)

    @contextlib.contextmanager
    def _to_the_end(self, *, spins: bool) -> Iterator[None]:
        if self._stream is None:
            yield
            return
        with torch.cuda.device(self._pool.device), torch.cuda.stream(self._stream):
            try:
                yield
            finally:
                self._stream.record_event(torch.cuda.Event(blocking=not spins)).synchronize()


def check_within(pieces: Pieces, side: int, size: int) -> None:
    """Guards the copy kernel, which checks nothing."""
    starts, lengths = pieces[:, side], pieces[:, LENGTH]
    fits = (starts >= 0) & (lengths > 0) & (lengths <= size - starts) & ((starts | lengths) % ALIGNMENT == 0)
    if not len(pieces) or not fits.all():
        raise TransferError("the peer named bytes outside the cache")


def _copy(source: Tensor, destination: Tensor, pieces: Pieces) -> None:
    if len(pieces) <= _FEW_PIECES or bytes_in(pieces) >= len(pieces) * _LONG_PIECE_BYTES:
        for start, end, length in pieces.tolist():
            destination[end : end + length].copy_(source[start : start + length], non_blocking=True)
        return
    while len(pieces):  # on the host, one length at a time, in a few calls that release the GIL
        is_alike = pieces[:, LENGTH] == (length := int(pieces[0, LENGTH]))
        alike, pieces = pieces[is_alike], pieces[~is_alike]
        windows = sliding_window_view(destination.numpy(), length, writeable=True)
        windows[alike[:, DESTINATION]] = sliding_window_view(source.numpy(), length)[alike[:, SOURCE]]


def _launch(source: Tensor, destination: Tensor, pieces: Pieces) -> None:
    from pdserve_kernels.cuda.triton.pieces import copy_pieces  # only a GPU worker has Triton

    table = torch.empty(pieces.shape, dtype=torch.int64, pin_memory=True)
    table.numpy()[:] = pieces
    longest = int(pieces[:, LENGTH].max())
    copy_pieces(source, destination, table.to(destination.device, non_blocking=True), longest)
