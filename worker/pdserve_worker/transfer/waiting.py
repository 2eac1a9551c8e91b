"""How long a write may take, and how to wait for an engine that can only be polled."""

import time
from collections.abc import Callable

from pdserve_api.wire import SILENCE_SECONDS
from pdserve_worker.transfer.interface import Piece, TransferError

GRACE_SECONDS = SILENCE_SECONDS
_SLOWEST_BYTES_PER_SECOND = 100e6
_SHORTEST_NAP, _LONGEST_NAP = 1e-4, 0.05
_NAP_SHARE = 1 / 32  # of the time waited so far, which is the most that napping adds to a write


class Deadline:
    def __init__(self, peer: str, pieces: list[Piece]) -> None:
        self.seconds = GRACE_SECONDS + sum(piece.length for piece in pieces) / _SLOWEST_BYTES_PER_SECOND
        self._peer = peer
        self._started = time.monotonic()

    def wait_for(self, poll: Callable[[], int]) -> int:
        """Returns the first result that is not 0."""
        while not (result := poll()):
            if (waited := time.monotonic() - self._started) > self.seconds:
                raise TransferError(f"a write to {self._peer} did not end within {self.seconds:.0f} s")
            time.sleep(min(max(waited * _NAP_SHARE, _SHORTEST_NAP), _LONGEST_NAP))
        return result
