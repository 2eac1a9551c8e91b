"""Decides when images are loaded, encoded and forgotten. A chunk goes only as far as its images are ready."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from pdserve_api.image_processors import ImageSpan
from pdserve_worker.sequence import Encoding, Eviction, Sequence, Step

MOST_UNFINISHED = 4  # images that are being loaded or encoded
# The tower is charged more than its estimate, since a step's last piece runs over its budget.
COST_MARGIN = 1.6

_STEPS_AHEAD = 4  # an image takes one of those places only when its prompt is about so near to it
# A step copies its pixels for each rank. So it takes one piece, unless its budget makes it long anyway.
_TOKENS_PER_PIECE = 1024
_FEW_TOKENS = 16  # of text before an image; fewer are not worth a chunk of their own


@dataclass(eq=False)
class CachedImage:
    """One image's embeddings in one data-parallel group, from the moment that they are wanted."""

    group: int
    span: ImageSpan  # of the first request that had it
    cost: int  # of encoding it, in prompt tokens that take as long
    spent: int = 0
    pixels: list[bytes] | None = None  # once they are loaded, the pieces that the ranks lack
    is_begun: bool = False  # the ranks have some of it
    holders: set[Sequence] = field(default_factory=set)

    @property
    def key(self) -> tuple[int, bytes]:
        return self.group, self.span.digest

    @property
    def tokens(self) -> int:
        return self.span.stop - self.span.start

    @property
    def is_encoded(self) -> bool:
        """For the step that is being planned, and all after it."""
        return self.spent == self.cost


class ImageScheduler:
    """Keeps the ranks' cache of embeddings within `capacity` tokens, and one image more.

    A sequence holds only the next image that it needs, so sequences cannot wait for each other in a ring.
    """

    def __init__(
        self,
        capacity: int,
        cost: Callable[[ImageSpan], int],
        load: Callable[[CachedImage], None],
        abandon: Callable[[CachedImage], None],
    ) -> None:
        """`load` must later set the image's pixels, or release its holders. `abandon` calls it off."""
        self.encoded = self.reused = 0
        self.streams_wait = False  # for the step that is being planned
        self._capacity = capacity
        self._cost = cost
        self._load = load
        self._abandon = abandon
        self._images: dict[tuple[int, bytes], CachedImage] = {}
        self._idle: OrderedDict[CachedImage, None] = OrderedDict()  # the least recently used first
        self._unfinished: set[CachedImage] = set()
        self._held: dict[Sequence, tuple[ImageSpan, CachedImage]] = {}
        self._tokens = self._idle_tokens = 0
        self._evictions: list[Eviction] = []
        self._pieces = self._finished = 0  # in the step that is being planned

    def reach(self, sequence: Sequence, start: int, budget: int, step: Step) -> tuple[int, int]:
        """Implements `ImageGate`.

        Streams must wait no longer than for text of the prompt's length. So beside them, that length bounds
        the budget, and a chunk with an image's rows, which cost more than text, takes half of it. A short
        chunk costs nearly as much as a longer one, so it also takes at most a quarter of the prompt.
        """
        spent, is_first = 0, True
        if self.streams_wait:
            budget = min(budget, sequence.context_length)
        for span in sequence.request.images:
            if span.stop <= start:
                continue
            ahead = max(0, span.start - start)
            if ahead > _STEPS_AHEAD * budget and not self._holds(sequence, span):
                break
            image = self._hold(sequence, span)
            if budget - spent <= ahead:
                return start + budget - spent, spent
            if image is not None:
                spent += self._encode(image, budget - spent - ahead, step)
            must_halve = is_first and self.streams_wait
            if image is None or not image.is_encoded or (must_halve and spent):
                return start if is_first and ahead < _FEW_TOKENS else start + ahead, spent
            if must_halve:
                quarter = max(_FEW_TOKENS, -(-sequence.context_length // 4))
                budget = max(ahead, min(-(-budget // 2), quarter))
            if (stop := start + budget - spent) == start + ahead:
                return start + ahead, spent
            if span.is_whole:
                return start + ahead if (ahead or spent) and stop < span.stop else span.stop, spent
            if stop < span.stop:
                return stop, spent
            is_first = False
        self.release(sequence)
        return min(start + budget - spent, sequence.context_length), spent

    def span_held_by(self, sequence: Sequence) -> ImageSpan:
        return self._held[sequence][0]

    def release(self, sequence: Sequence) -> None:
        if sequence not in self._held:
            return
        _, image = self._held.pop(sequence)
        image.holders.remove(sequence)
        if image.holders:
            return
        if image.is_encoded:
            self._idle[image] = None
            self._idle_tokens += image.tokens
        else:
            self._unfinished.remove(image)
            self._abandon(image)
            self._forget(image)

    def end_step(self, step: Step) -> Step:
        """Adds the evictions, which the ranks carry out once the step has read its embeddings."""
        step.images.extend(self._evictions)
        self._evictions.clear()
        self._pieces = self._finished = 0
        return step

    def _holds(self, sequence: Sequence, span: ImageSpan) -> bool:
        return sequence in self._held and self.span_held_by(sequence) is span

    def _hold(self, sequence: Sequence, span: ImageSpan) -> CachedImage | None:
        if self._holds(sequence, span):
            return self._held[sequence][1]
        self.release(sequence)
        # A place that is freed now goes to whoever is first in the next step, and not to its last user.
        has_place = len(self._unfinished) + self._finished < MOST_UNFINISHED
        if (image := self._images.get((sequence.group, span.digest))) is not None:
            self.reused += 1
            if image in self._idle:
                self._wake(image)
        elif has_place and self._tokens - self._idle_tokens < self._capacity:
            image = self._admit(sequence.group, span)
        else:
            return None
        image.holders.add(sequence)
        self._held[sequence] = span, image
        return image

    def _admit(self, group: int, span: ImageSpan) -> CachedImage:
        image = CachedImage(group, span, self._cost(span))
        self._images[image.key] = image
        self._unfinished.add(image)
        self._tokens += image.tokens
        while self._tokens > self._capacity and self._idle:
            self._wake(oldest := next(iter(self._idle)))
            self._forget(oldest)
        self._load(image)
        return image

    def _encode(self, image: CachedImage, budget: int, step: Step) -> int:
        if image.is_encoded or image.pixels is None:
            return 0
        count = max(0, max(1, budget // _TOKENS_PER_PIECE) - self._pieces)
        pixels, image.pixels = image.pixels[:count], image.pixels[count:]
        self._pieces += len(pixels)
        spent = 0 if image.pixels else min(budget, image.cost - image.spent)
        if pixels or spent:
            image.spent, image.is_begun = image.spent + spent, True
            step.images.append(Encoding(*image.key, image.span.size, image.spent / image.cost, pixels))
        if image.is_encoded:
            self._unfinished.remove(image)
            self._finished += 1
            self.encoded += 1
        return spent

    def _wake(self, image: CachedImage) -> None:
        del self._idle[image]
        self._idle_tokens -= image.tokens

    def _forget(self, image: CachedImage) -> None:
        del self._images[image.key]
        self._tokens -= image.tokens
        if image.is_begun:
            self._evictions.append(Eviction(*image.key))
