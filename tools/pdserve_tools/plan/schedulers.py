"""Drives the workers' real schedulers and page allocator. No other part of the simulation touches them."""

from typing import NamedTuple

from pdserve_api.identity import ModelIdentity
from pdserve_api.image_processors import ImageSpan
from pdserve_api.wire import Request, Sampling
from pdserve_tools.plan.traffic import Images, Job
from pdserve_worker.cache.allocator import PageAllocator
from pdserve_worker.scheduling.chunks import ChunkQueue
from pdserve_worker.scheduling.decode import DecodeScheduler
from pdserve_worker.scheduling.images import CachedImage, ImageScheduler
from pdserve_worker.scheduling.prefill import PrefillScheduler
from pdserve_worker.sequence import Chunk, Encoding, Limits, Sequence, Step

_MODEL = ModelIdentity(weights="", tokenizer="", dtype="")
_SAMPLING = Sampling(seed=0)
_IMAGE_CACHE_TOKENS = 2**15  # a worker's, at a hidden size of 4,096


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


class PromptWork(NamedTuple):
    """What a step does for prompts."""

    chunks: list[Chunk]
    tower_seconds: float = 0.0

    def __bool__(self) -> bool:
        return bool(self.chunks or self.tower_seconds)


def new_sequence(job: Job, number: int, cached: int, images: Images) -> Sequence:
    """It leaves out the prompt's first `cached` tokens, whose pages all sequences share. Images come next."""
    starts = (index * images.tokens for index in range(images.number))
    spans = [
        ImageSpan(b"%d %d" % (number, at), "", (1, 1), at, at + images.tokens, is_whole=images.is_whole)
        for at in starts
    ]
    request = Request(
        id=str(number),
        arrived=job.arrival,
        model=_MODEL,
        prompt=[0] * (job.prompt - cached),
        max_tokens=job.output,
        sampling=_SAMPLING,
        images=spans,
    )
    return Sequence(request)


def set_emitted(sequence: Sequence, count: int) -> None:
    sequence.tokens += [0] * (count - sequence.emitted)


def _allocator(size: WorkerSize) -> PageAllocator:
    return PageAllocator(size.pages, size.page_tokens, size.streams)


class _Tower:
    """Schedules images whose pixels are there at once, and prices the work on them."""

    def __init__(self, images: Images) -> None:
        self.gate = ImageScheduler(_IMAGE_CACHE_TOKENS, lambda _: images.cost, self._load, lambda _: None)
        self._seconds = images.seconds
        self._done: dict[bytes, float] = {}  # the share of each image that the worker holds

    def add(self, sequence: Sequence) -> None:
        sequence.image_gate = self.gate if sequence.request.images else None

    def work_of(self, step: Step) -> PromptWork:
        share = 0.0
        for each in self.gate.end_step(step).images:
            before = self._done.pop(each.digest, 0.0)
            if isinstance(each, Encoding):
                share, self._done[each.digest] = share + each.share - before, each.share
        return PromptWork(step.chunks, share * self._seconds)

    @staticmethod
    def _load(image: CachedImage) -> None:
        image.pixels = []


class DecodeScheduling:
    """Admits and retracts a decode or colocated worker's sequences, and cuts a colocated worker's chunks.

    Asking for every step's batch would take as long as serving does. So each sequence gets pages for
    `stride` steps at once, as it would for a draft, and `extend` is due only once in so many steps.
    """

    def __init__(self, size: WorkerSize, stride: int, images: Images) -> None:
        self._size = size
        self._tower = _Tower(images)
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
        self._tower.add(sequence)
        self._chunks.add(sequence)

    def drop_fill(self, sequence: Sequence) -> None:
        """Ends a fill that was recalled. The sequence waits again."""
        self._chunks.discard(sequence)
        self._tower.gate.release(sequence)
        self._scheduler.fill_failed(sequence)

    def take_work(self, *, with_decodes: bool) -> PromptWork:
        self._tower.gate.streams_wait = with_decodes
        return self._tower.work_of(self._chunks.take(self._size.mixed_chunk_tokens if with_decodes else None))

    def commit(self, chunk: Chunk) -> None:
        self._chunks.commit(chunk)


class PrefillScheduling:
    """Admits a prefill worker's prompts, cuts them into chunks, and says how many tokens to send."""

    def __init__(self, size: WorkerSize, images: Images) -> None:
        self._tower = _Tower(images)
        self._page_tokens = size.page_tokens
        self._scheduler = PrefillScheduler(_allocator(size), size.chunk_tokens)

    def add(self, theirs: Sequence) -> Sequence:
        """Returns this worker's own copy of a decode worker's sequence."""
        self._scheduler.add(sequence := Sequence(theirs.resumable_request()))
        self._tower.add(sequence)
        return sequence

    def take_work(self) -> PromptWork:
        return self._tower.work_of(self._scheduler.begin_step())

    def commit(self, chunk: Chunk) -> int:
        """Returns the tokens to send now. If there are any, `sent` must follow."""
        write = self._scheduler.commit(chunk, None)
        return (write.pages.stop - write.pages.start) * self._page_tokens if write else 0

    def sent(self, sequence: Sequence) -> list[Sequence]:
        """Returns the sequences that are done."""
        self._scheduler.write_ended(sequence)
        return [outcome.sequence for outcome in self._scheduler.take_outcomes()]
