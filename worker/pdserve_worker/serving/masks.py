"""Computes each sequence's next grammar mask between steps. A sequence sits out until it has one."""

import asyncio
import contextlib
from collections.abc import Callable
from concurrent.futures import Future

from pdserve_worker.engine.load import Worker
from pdserve_worker.runner.grammar import WAIT_SECONDS
from pdserve_worker.sequence import Mask, Sequence


class Masks:
    """Asks the ranks for masks, and stores each in `Sequence.mask`. It runs on the event loop."""

    def __init__(self, worker: Worker, wake: Callable[[], None]) -> None:
        self._worker = worker
        self._wake = wake
        self._pending: dict[Sequence, Future[Mask]] = {}
        self._held: dict[Sequence, Callable[[], None]] = {}
        self._awaited: set[Sequence] = set()  # those of `_pending` that the next step waits for
        self._settled = asyncio.Event()

    def hold(self, sequence: Sequence, enqueue: Callable[[], None]) -> None:
        """Calls `enqueue` once a new sequence has its mask, so that it takes no pages while it compiles."""
        if sequence.has_mask:
            enqueue()
        else:
            self._held[sequence] = enqueue
            self.request(sequence)

    def request(self, sequence: Sequence) -> None:
        if sequence.has_mask:
            return
        grammars, loop = self._worker.engine.grammars, asyncio.get_running_loop()
        assert grammars is not None, "a worker gives its engine the tokenizer"
        if sequence not in self._held and grammars.is_quick(sequence):
            self._awaited.add(sequence)
        future = self._pending[sequence] = grammars.next_mask(sequence)

        def deliver(_: Future[Mask]) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._receive, sequence)

        future.add_done_callback(deliver)

    def drop(self, sequence: Sequence) -> bool:
        """Returns whether it was still held, so that no scheduler knows it."""
        if future := self._pending.pop(sequence, None):
            future.cancel()
        return self._held.pop(sequence, None) is not None

    async def settle(self) -> None:
        """Gives the masks that the last step asked for a moment, so that their sequences miss no step."""
        if self._awaited:
            self._settled.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(WAIT_SECONDS):
                    await self._settled.wait()
            self._awaited.clear()

    def _receive(self, sequence: Sequence) -> None:
        self._awaited.discard(sequence)
        if not self._awaited:
            self._settled.set()
        if (future := self._pending.pop(sequence, None)) is None:
            return
        if error := future.exception():
            sequence.mask = Mask(len(sequence.tokens), b"", f"the grammar failed: {error!r}")
        else:
            sequence.mask = future.result()
        self._held.pop(sequence, self._wake)()
