"""Schedules prefill: a request waits, gets pages, is computed in chunks, and has whole pages sent."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from pdserve_worker.cache.allocator import PageAllocator
from pdserve_worker.scheduling.chunks import ChunkQueue
from pdserve_worker.scheduling.prefill_orders import prefill_orders
from pdserve_worker.sequence import Chunk, Sample, Sequence, Step


@dataclass
class _Progress:
    sent_pages: int  # with those that decode had before
    users: int = 0  # the step and the writes that are using its pages
    complete: bool = False
    cancelled: bool = False
    first_token: Sample | None = None


class Write(NamedTuple):
    """Finished pages that are to be sent to the decode worker."""

    sequence: Sequence
    pages: slice  # of the sequence's pages, on both workers
    last: bool


class Outcome(NamedTuple):
    """Reports that a sequence is done or cancelled.

    All of the sequence's writes have ended, and its pages are free again.
    """

    sequence: Sequence
    cancelled: bool
    first_token: Sample | None


class PrefillScheduler:
    """Admits prompts, cuts them into chunks, and says which pages to send.

    It gives out pages for whole contexts, so that two half-done ones cannot deadlock.
    """

    def __init__(self, allocator: PageAllocator, chunk_tokens: int) -> None:
        self.allocator = allocator
        self._waiting: list[Sequence] = []  # they own no pages
        self._chunk_tokens = chunk_tokens
        self._chunks = ChunkQueue(allocator, chunk_tokens)
        self._progress: dict[Sequence, _Progress] = {}
        self._outcomes: list[Outcome] = []

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def running(self) -> int:
        return len(self._progress) - len(self._waiting)

    def add(self, sequence: Sequence, held: int = 0) -> None:
        """The sequence will have exactly one outcome. Its first `held` pages, never all, are not sent."""
        self._progress[sequence] = _Progress(held)
        self._waiting.append(sequence)

    def cancel(self, sequence: Sequence) -> None:
        self._progress[sequence].cancelled = True
        self._chunks.discard(sequence)
        if sequence in self._waiting:
            self._waiting.remove(sequence)
        self._finish_if_done(sequence)

    def begin_step(self, max_tokens: int | None = None) -> Step:
        """Each chunk returned must be committed."""
        while True:
            if self._waiting:
                self._admit()
            stalled = len(self._chunks.stalled)
            if (step := self._chunks.take(max_tokens)) or len(self._chunks.stalled) <= stalled:
                break
        for chunk in step.chunks:
            self._progress[chunk.sequence].users += 1
        return step

    def commit(self, chunk: Chunk, first_token: Sample | None) -> Write | None:
        """A page that is not full waits for the next chunk. A write must get one `write_ended`."""
        sequence, progress = chunk.sequence, self._progress[chunk.sequence]
        self._chunks.commit(chunk)
        progress.complete, progress.first_token = chunk.is_last, first_token
        finished_pages = len(sequence.pages) if chunk.is_last else chunk.stop // self.allocator.page_tokens
        if progress.cancelled or finished_pages <= progress.sent_pages:
            progress.users -= 1
            self._finish_if_done(sequence)
            return None
        pages, progress.sent_pages = slice(progress.sent_pages, finished_pages), finished_pages
        return Write(sequence, pages, chunk.is_last)  # it takes over from the step as a user

    def write_ended(self, sequence: Sequence) -> None:
        self._progress[sequence].users -= 1
        self._finish_if_done(sequence)

    def take_outcomes(self) -> list[Outcome]:
        outcomes, self._outcomes = self._outcomes, []
        return outcomes

    def _admit(self) -> None:
        """Gives pages to those that `ChunkQueue` would take next. What decode holds is probably cached."""
        left, page_tokens = self._chunks.tokens_left(), self.allocator.page_tokens
        for each in self._waiting:
            left[each] = each.context_length - self._progress[each].sent_pages * page_tokens
        by_age, by_work = prefill_orders(left, self._chunks.ledger)
        if self._admit_first(by_age, self._chunk_tokens):  # else that one is owed the next free pages
            self._admit_first(by_work, self._chunk_tokens // 2)

    def _admit_first(self, order: list[Sequence], budget: int) -> bool:
        """Returns whether there were pages for enough of them to use up the budget.

        A prompt that waits for an image holds back only its own tenant's other prompts with images.
        """
        stalled = Counter[str]()
        for sequence in order:
            request = sequence.request
            if budget <= 0:
                break
            if request.images and not sequence.pages and stalled[request.tenant] >= budget:
                continue
            if not (sequence.pages or self._reserve(sequence)):
                return False
            if sequence in self._chunks.stalled:
                stalled[request.tenant] += self._chunks.left_of(sequence)
            else:
                budget -= self._chunks.left_of(sequence)
        return True

    def _reserve(self, sequence: Sequence) -> bool:
        if not self.allocator.reserve(sequence, self.allocator.pages_for(sequence.context_length)):
            return False
        self._waiting.remove(sequence)
        self._chunks.add(sequence)
        return True

    def _finish_if_done(self, sequence: Sequence) -> None:
        progress = self._progress[sequence]
        if progress.users == 0 and (progress.complete or progress.cancelled):
            del self._progress[sequence]
            self.allocator.release(sequence)
            self._outcomes.append(Outcome(sequence, progress.cancelled, progress.first_token))
