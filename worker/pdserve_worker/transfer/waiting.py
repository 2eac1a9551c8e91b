"""Waits for a write on an engine that can only be polled, up to a deadline."""

import time
from collections.abc import Callable

from pdserve_api.wire import SILENCE_SECONDS
from pdserve_worker.transfer.interface import Pieces, TransferError, bytes_in

GRACE_SECONDS = SILENCE_SECONDS
_SLOWEST_BYTES_PER_SECOND = 100e6
_MIN_SLEEP, _MAX_SLEEP = 1e-4, 0.05
_FAST_BYTES_PER_SECOND = 10e9
_MOST_FIRST_SLEEP = 1e-3
_SLEEP_SHARE = 1 / 32  # of the time waited so far, which is the most that sleeping adds to a write


class Deadline:
    """Limits one write's time, in proportion to its bytes."""

    def __init__(self, peer: str, pieces: Pieces) -> None:
        self.seconds = GRACE_SECONDS + bytes_in(pieces) / _SLOWEST_BYTES_PER_SECOND
        self._peer = peer
        # Each poll takes the GIL from the engine's thread, so a large write is polled less often.
        self._least_sleep = min(_MIN_SLEEP + bytes_in(pieces) / _FAST_BYTES_PER_SECOND, _MOST_FIRST_SLEEP)
        self._started = time.monotonic()

    def wait_for(self, poll: Callable[[], int]) -> int:
        """Returns the first result that is not 0."""
        while not (result := poll()):
            if (waited := time.monotonic() - self._started) > self.seconds:
                raise TransferError(f"a write to {self._peer} did not end within {self.seconds:.0f} s")
            time.sleep(min(max(waited * _SLEEP_SHARE, self._least_sleep), _MAX_SLEEP))
        return result
