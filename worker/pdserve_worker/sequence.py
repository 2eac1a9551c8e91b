"""Defines a request inside a worker, and the records that schedulers and the engine exchange."""

import ctypes
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

import msgspec

from pdserve_api.image_processors import Size
from pdserve_api.wire import TOKEN_BYTES, Dispatch, Logprobs, Request, packed

MAX_PROMPTS = 256  # that have a chunk in one step

# Hides a list of tokens from the cycle collector, whose every full pass would otherwise walk all contexts.
_untrack = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyObject_GC_UnTrack", ctypes.pythonapi))


@dataclass(frozen=True)
class Limits:
    """The sizes that a scheduler must keep to."""

    tokens: int  # a request's prompt plus output
    chunk_tokens: int  # prompt rows in a step
    running: int  # sequences that decode together
    lookahead: int  # positions past the newest token that a step may write


class Mask(NamedTuple):
    """The tokens that a grammar allows after a sequence's first `length`."""

    length: int
    bits: bytes  # one for each token, from the lowest
    fault: str | None = None  # the grammar has failed, and allows nothing


class ImageGate(Protocol):
    """Lets a prompt be computed only as far as its images are encoded."""

    def reach(self, sequence: "Sequence", start: int, budget: int, step: "Step") -> tuple[int, int]:
        """Adds the tower's work to the step. Returns where the chunk stops, and that work's cost in tokens.

        The two keep to the budget, except to finish an image that no chunk may end in.
        """


class Sequence:
    """Holds one request's tokens, pages and state slot.

    Only the event loop changes it. While steps are in flight, the device's table is ahead of it.
    """

    def __init__(self, request: Request) -> None:
        self.request = request
        self.tokens = request.prompt + request.emitted  # it only ever grows
        for tokens in (self.tokens, request.prompt, request.emitted):
            _untrack(tokens)
        self.pages: list[int] = []
        self.page_keys: list[bytes] = []  # in the prefix cache, as far as they have been needed
        self.source = ""  # on a decode worker, the prefill worker that fills its pages
        self.group = 0  # of DP attention; its pages and slot are that group's
        self.slot = 0  # of its request-scoped state; its own only while it has pages
        self.prompt_logprobs: list[Logprobs] = []  # so far, if `scores_prompt`; none for the first token
        self.mask: Mask | None = None  # the latest, if it has a grammar
        self.is_mask_late = False  # it sits out until the next one arrives
        self.steps = 0  # that decode it, and are planned but not committed
        self.last_step = 0  # the number of the latest one
        self.image_gate: ImageGate | None = None  # if it has images, and this worker computes its context
        self.rotary_shift = sum(image.shift for image in request.images)  # after its prompt
        self._last_length = len(request.prompt) + request.max_tokens
        self._packed = bytearray()

    @classmethod
    def received(cls, dispatch: Dispatch) -> "Sequence":
        sequence = cls(dispatch.whole_request())
        sequence.packed_prompt, sequence.page_keys = dispatch.prompt, dispatch.page_keys
        return sequence

    @cached_property
    def packed_prompt(self) -> bytes:
        return packed(self.request.prompt)

    def packed_tokens(self) -> bytearray:
        """As int32, for the engine's searches. Only the new ones are converted."""
        self._packed = self._packed or bytearray(self.packed_prompt)
        self._packed += packed(self.tokens[len(self._packed) // TOKEN_BYTES :])
        return self._packed

    @property
    def emitted(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def output(self) -> list[int]:
        return self.tokens[len(self.request.prompt) :]

    @property
    def has_mask(self) -> bool:
        """Whether its next token can be sampled: it needs no mask, or has the one for that token."""
        return self.request.grammar is None or (
            self.mask is not None and self.mask.length == len(self.tokens)
        )

    @property
    def remaining(self) -> int:
        return self._last_length - len(self.tokens)

    @property
    def context_length(self) -> int:
        """The tokens that prefill computes: all but the boundary token, if there is one yet."""
        return len(self.tokens) - 1 if self.emitted else len(self.tokens)

    @property
    def scores_prompt(self) -> bool:
        return self.request.prompt_logprobs and not self.emitted

    def may_stop_at(self, position: int) -> bool:
        return not any(
            image.is_whole and image.start < position < image.stop for image in self.request.images
        )

    def age(self) -> tuple[float, str]:
        return self.request.arrived, self.request.id

    def priority(self) -> tuple[bool, float, str]:
        """Orders a queue: resumes before new requests, and then the oldest first."""
        return not self.emitted, *self.age()

    def resumable_request(self) -> Request:
        return msgspec.structs.replace(self.request, emitted=self.output)


class Sample(msgspec.Struct, frozen=True):
    """One sampled token. A struct is made several times as fast as a named tuple."""

    token: int
    logprobs: Logprobs | None = None
    fault: str | None = None  # the token is void, and the request cannot go on


class Chunk(NamedTuple):
    """Positions `start` to `stop` of a sequence's context."""

    sequence: Sequence
    start: int
    stop: int

    @property
    def is_last(self) -> bool:
        return self.stop == self.sequence.context_length


class SlotCopy(NamedTuple):
    """A copy of one state slot to another, which saves or restores a snapshot."""

    group: int
    source: int
    target: int


class Encoding(NamedTuple):
    """Has the tower go on with an image until `share` of the work is done."""

    group: int
    digest: bytes
    size: Size
    share: float
    pixels: list[bytes]  # the next of its pieces; `share` is 0 until the last has come


class Eviction(NamedTuple):
    """Drops an image's embeddings, or the unfinished work on them."""

    group: int
    digest: bytes


class Span(NamedTuple):
    """One sequence's rows in a forward pass. Its last `sampled` rows need logits."""

    pages: list[int]
    start: int
    tokens: list[int]
    sampled: int
    slot: int = 0  # no two spans of a pass share one


class Guess(NamedTuple):
    """The drafts that a sequence verifies in a step."""

    drafts: int
    start: int = 0  # the position of `tokens[0]`
    tokens: list[int] = []  # noqa: RUF012 (empty: they are the draft model's, on the device)


NO_GUESS = Guess(0)


class Decoded(msgspec.Struct, frozen=True):
    """What one step generated for one sequence."""

    samples: list[Sample]  # the accepted proposals, then the target's own token; none if its mask was late
    proposed: int


@dataclass(frozen=True, slots=True)
class StepResult:
    """What the engine returns for a `Step`."""

    decoded: list[Decoded]  # one for each decoding sequence
    first_tokens: list[Sample | None]  # one for each chunk; only a new request's last chunk samples


@dataclass(frozen=True, slots=True)
class Step:
    """The batch that a scheduler gives the engine: sequences to decode, and chunks to prefill."""

    decoding: list[Sequence] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    restores: list[SlotCopy] = field(default_factory=list)  # from snapshots, before the step
    saves: list[SlotCopy] = field(default_factory=list)  # to snapshots, after it
    guesses: dict[Sequence, Guess] = field(default_factory=dict)  # added by the speculator
    images: list[Encoding | Eviction] = field(default_factory=list)  # a step may have nothing else

    def __bool__(self) -> bool:
        return bool(self.decoding or self.chunks or self.images)

    @property
    def sequences(self) -> list[Sequence]:
        """In the batch's order."""
        return self.decoding + [chunk.sequence for chunk in self.chunks]

    @property
    def has_adapters(self) -> bool:
        return any(each.request.adapter for each in self.sequences)

    @staticmethod
    def joined(steps: list["Step"]) -> "Step":
        whole = Step()
        for step in steps:
            whole.decoding.extend(step.decoding)
            whole.chunks.extend(step.chunks)
            whole.restores.extend(step.restores)
            whole.saves.extend(step.saves)
            whole.images.extend(step.images)
        return whole

    def of_group(self, group: int) -> "Step":
        return Step(
            [sequence for sequence in self.decoding if sequence.group == group],
            [chunk for chunk in self.chunks if chunk.sequence.group == group],
            [copy for copy in self.restores if copy.group == group],
            [copy for copy in self.saves if copy.group == group],
            self.guesses,
            [each for each in self.images if each.group == group],
        )

    def merge(self, results: list[StepResult]) -> StepResult:
        """`results` has that of each DP group's share."""
        decoded = [iter(result.decoded) for result in results]
        first_tokens = [iter(result.first_tokens) for result in results]
        return StepResult(
            [next(decoded[sequence.group]) for sequence in self.decoding],
            [next(first_tokens[chunk.sequence.group]) for chunk in self.chunks],
        )
