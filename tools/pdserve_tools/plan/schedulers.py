"""Drives the workers' real schedulers and page allocator. No other part of the simulation touches them."""

from typing import NamedTuple

from pdserve_api.identity import ModelIdentity
from pdserve_api.wire import Request, Sampling
from pdserve_tools.plan.traffic import Job
from pdserve_worker.cache.allocator import PageAllocator
from pdserve_worker.scheduling.chunks import ChunkQueue
from pdserve_worker.scheduling.decode import DecodeScheduler
from pdserve_worker.scheduling.prefill import PrefillScheduler
from pdserve_worker.sequence import Chunk, Limits, Sequence

_MODEL = ModelIdentity(weights="", tokenizer="", dtype="")
_SAMPLING = Sampling(seed=0)


class WorkerSize(NamedTuple):
    """One worker's cache and batch limits."""

    pages: int
    page_tokens: int
    streams: int
    chunk_tokens: int
    mixed_chunk_tokens: int
    prefix_cache: bool
    steps_in_flight: int

    def cached(self, shared_prefix: int) -> int:
        """The tokens of a prefix that the worker keeps for all requests."""
        return shared_prefix // self.page_tokens * self.page_tokens * self.prefix_cache


def new_sequence(job: Job, number: int, cached: int) -> Sequence:
    """It leaves out the prompt's first `cached` tokens, whose pages all sequences share."""
    request = Request(
        id=str(number),
        arrived=job.arrival,
        model=_MODEL,
        prompt=[0] * (job.prompt - cached),
        max_tokens=job.output,
        sampling=_SAMPLING,
    )
    return Sequence(request)


def set_emitted(sequence: Sequence, count: int) -> None:
    sequence.tokens += [0] * (count - sequence.emitted)


def _allocator(size: WorkerSize) -> PageAllocator:
    return PageAllocator(size.pages, size.page_tokens, size.streams)


class DecodeScheduling:
    """Admits and retracts a decode or colocated worker's sequences, and cuts a colocated worker's chunks.

    Asking for every step's batch would take as long as serving does. So each sequence gets pages for
    `stride` steps at once, as it would for a draft, and `extend` is due only once in so many steps.
    """

    def __init__(self, size: WorkerSize, stride: int) -> None:
        self._size = size
        allocator = _allocator(size)
        limits = Limits(
            tokens=size.pages * size.page_tokens,
            chunk_tokens=size.chunk_tokens,
            running=size.streams,
            lookahead=stride,
        )
        self._scheduler = DecodeScheduler(allocator, limits)
        self._chunks = ChunkQueue(allocator, size.chunk_tokens)

    def add(self, sequence: Sequence) -> None:
        self._scheduler.add(sequence)

    def admit(self) -> list[Sequence]:
        return self._scheduler.admit()

    def filled(self, sequence: Sequence) -> None:
        self._scheduler.filled(sequence, None)

    def finish(self, sequence: Sequence) -> None:
        self._scheduler.cancel(sequence)

    def extend(self) -> tuple[list[Sequence], list[Sequence]]:
        """Returns the sequences that were retracted, and those whose fills were recalled."""
        plan = self._scheduler.begin_step()
        for sequence in plan.decoding:
            self._scheduler.commit(sequence, [])
        return plan.retracted, plan.recalled

    def fill_here(self, sequence: Sequence) -> None:
        self._chunks.add(sequence)

    def drop_fill(self, sequence: Sequence) -> None:
        """Ends a fill that was recalled. The sequence waits again."""
        self._chunks.discard(sequence)
        self._scheduler.fill_failed(sequence)

    def take_chunks(self, *, with_decodes: bool) -> list[Chunk]:
        return self._chunks.take(self._size.mixed_chunk_tokens if with_decodes else None).chunks

    def commit(self, chunk: Chunk) -> None:
        self._chunks.commit(chunk)


class PrefillScheduling:
    """Admits a prefill worker's prompts, cuts them into chunks, and says how many tokens to send."""

    def __init__(self, size: WorkerSize) -> None:
        self._page_tokens = size.page_tokens
        self._scheduler = PrefillScheduler(_allocator(size), size.chunk_tokens)

    def add(self, theirs: Sequence) -> Sequence:
        """Returns this worker's own copy of a decode worker's sequence."""
        self._scheduler.add(sequence := Sequence(theirs.resumable_request()))
        return sequence

    def take_chunks(self) -> list[Chunk]:
        return self._scheduler.begin_step().chunks

    def commit(self, chunk: Chunk) -> int:
        """Returns the tokens to send now. If there are any, `sent` must follow."""
        write = self._scheduler.commit(chunk, None)
        return (write.pages.stop - write.pages.start) * self._page_tokens if write else 0

    def sent(self, sequence: Sequence) -> list[Sequence]:
        """Returns the sequences that are done."""
        self._scheduler.write_ended(sequence)
        return [outcome.sequence for outcome in self._scheduler.take_outcomes()]
