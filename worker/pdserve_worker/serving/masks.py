"""Gets each sequence's grammar masks while the model runs. One whose mask is late sits out until it comes."""

import asyncio
import contextlib
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from pdserve_worker.engine.worker import Worker
from pdserve_worker.runner.grammar import Grammars
from pdserve_worker.sequence import Mask, Sequence

WAIT_SECONDS = 0.01  # the longest that a step waits for masks, once its forward pass is launched

DraftMasks = dict[Sequence, Future[list[bytes]]]


class Masks:
    """Asks the grammars' threads for masks, and stores each in `Sequence.mask`. It runs on the event loop."""

    def __init__(self, worker: Worker, wake: Callable[[], None]) -> None:
        self._worker = worker
        self._wake = wake
        self._pending: dict[Sequence, Future[Mask]] = {}
        self._held: dict[Sequence, Callable[[], None]] = {}
        self._waiter = ThreadPoolExecutor(1, "masks")

    def hold(self, sequence: Sequence, enqueue: Callable[[], None]) -> None:
        """Calls `enqueue` once a new sequence has its mask, so that it takes no pages while it compiles."""
        if sequence.has_mask:
            enqueue()
        else:
            self._held[sequence] = enqueue
            self.request([sequence])

    def request(self, sequences: list[Sequence]) -> None:
        if wanting := [each for each in sequences if not each.has_mask]:
            slow = [each for each in wanting if each in self._held or not self._grammars.is_quick(each)]
            self._pending |= self._grammars.next_masks(wanting)
            for sequence in slow:
                self._sit_out(sequence)

    def drop(self, sequence: Sequence) -> bool:
        """Returns whether it was still held, so that no scheduler knows it."""
        if future := self._pending.pop(sequence, None):
            future.cancel()
        return self._held.pop(sequence, None) is not None

    def start_drafts(self, guessed: dict[Sequence, list[int]]) -> DraftMasks:
        """Starts on the masks after each guessed token."""
        return {
            each: self._grammars.draft_masks(each, tokens)
            for each, tokens in guessed.items()
            if each in self._pending or (each.has_mask and each.mask and not each.mask.fault)
        }

    async def collect(self, sequences: list[Sequence], drafts: DraftMasks) -> dict[Sequence, list[bytes]]:
        """Stores these sequences' masks, and returns their drafts'. A late one costs a step, but no token."""
        awaited: list[Future[Any]] = [
            self._pending[each] for each in sequences if each in self._pending and not each.is_mask_late
        ]
        awaited += [future for each, future in drafts.items() if self._grammars.is_quick(each)]
        if not all(future.done() for future in awaited):
            await asyncio.get_running_loop().run_in_executor(
                self._waiter, futures.wait, awaited, WAIT_SECONDS
            )
        for sequence in sequences:
            if (future := self._pending.get(sequence)) and future.done():
                self._receive(sequence, future)
            elif future and not sequence.is_mask_late:
                self._sit_out(sequence)
        return {
            each: future.result()
            for each, future in drafts.items()
            if not future.cancel() and future.done() and not future.exception()
        }

    @property
    def _grammars(self) -> Grammars:
        assert self._worker.engine.grammars is not None, "a worker gives its engine the tokenizer"
        return self._worker.engine.grammars

    def _sit_out(self, sequence: Sequence) -> None:
        sequence.is_mask_late, loop = True, asyncio.get_running_loop()

        def deliver(future: Future[Mask]) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._receive, sequence, future)

        self._pending[sequence].add_done_callback(deliver)

    def _receive(self, sequence: Sequence, future: Future[Mask]) -> None:
        if self._pending.get(sequence) is not future:
            return
        del self._pending[sequence]
        if error := future.exception():
            sequence.mask = Mask(len(sequence.tokens), b"", f"the grammar failed: {error!r}")
        else:
            sequence.mask = future.result()
        sequence.is_mask_late = False
        self._held.pop(sequence, self._wake)()
