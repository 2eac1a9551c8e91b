"""Has the target answer prompts on the serving engine, and records its taps as it goes."""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from pdserve_api.layout import StateLayout
from pdserve_kernels.interface import Ops
from pdserve_tools.training.answers import Answer, StoredAnswer, stored_answers
from pdserve_tools.training.prompts import Job, shared_opening
from pdserve_worker.cache.allocator import PageAllocator
from pdserve_worker.cache.pool import Pool
from pdserve_worker.models.interface import Model
from pdserve_worker.runner.model_runner import Runner
from pdserve_worker.runner.request_table import sampling_rows
from pdserve_worker.runner.shapes import Shapes
from pdserve_worker.sequence import Span

_BATCH = 96  # enough rows to be limited by arithmetic, not by reading weights
_PAGE_TOKENS = 32
_TOP_CHOICES = 20


@dataclass
class _Context:
    """Tokens, with the pages and taps of those that the target has seen."""

    pages: list[int]
    tokens: list[int]
    taps: list[Tensor]  # pieces of [rows, taps * hidden]


@dataclass
class _Stream:
    destination: StoredAnswer
    context: _Context
    hidden: Tensor  # the head's input for the next token
    top_ids: list[Tensor] = field(default_factory=list)
    top_logprobs: list[Tensor] = field(default_factory=list)

    def answer(self) -> Answer:
        return Answer(
            torch.tensor(self.context.tokens),
            torch.cat(self.context.taps),
            torch.stack(self.top_ids),
            torch.stack(self.top_logprobs),
        )


class Generator:
    """Continuous batching. The ops are batch-invariant, so a resumed run writes the same answers."""

    def __init__(
        self, model: Model, ops: Ops, *, taps: Sequence[int], answer_tokens: int, stop_ids: Collection[int]
    ) -> None:
        self._ops = ops
        self._head = model.head
        self._top = min(_TOP_CHOICES, model.vocab_size)
        self._answer_tokens = answer_tokens
        self._stop_ids = stop_ids
        layout = StateLayout(page_size=_PAGE_TOKENS, components=model.components)
        self._pool = Pool(layout, (_BATCH + 1) * layout.pages_for(model.max_context), ops.device, _BATCH)
        self._allocator = PageAllocator(self._pool.pages, self._pool.page_tokens)
        shapes = Shapes(chunk_tokens=model.max_context, streams=_BATCH, context=model.max_context)
        self._runner = Runner(model, ops, self._pool, shapes, taps=taps)

    def answer(self, jobs: Sequence[Job], folder: Path) -> Iterator[int]:
        """Writes every answer to `jobs`. Yields the length of each when it is on disk."""
        waiting = deque(jobs)
        streams: list[_Stream] = []
        opening = _Context(self._take_pages(max(len(job.prompt) for job in jobs)), [], [])
        if shared := shared_opening(jobs):
            self._prefill(opening, shared)
        while waiting or streams:
            while waiting and len(streams) + len(waiting[0].samplings) <= _BATCH:
                streams += self._start(waiting.popleft(), opening, folder)
            self._sample(streams)
            for stream in filter(self._is_finished, streams):
                stream.destination.write(stream.answer())
                self._allocator.free(stream.context.pages)
                yield len(stream.top_ids)
            if streams := [stream for stream in streams if not self._is_finished(stream)]:
                self._decode(streams)
        self._allocator.free(opening.pages)

    def _start(self, job: Job, opening: _Context, folder: Path) -> list[_Stream]:
        capacity = len(job.prompt) + self._answer_tokens
        first = self._fork(opening, capacity)
        hidden = self._prefill(first, job.prompt[len(opening.tokens) :])
        return [
            _Stream(destination, self._fork(first, capacity) if index else first, hidden)
            for index, destination in enumerate(stored_answers(folder, job))
        ]

    def _fork(self, context: _Context, capacity: int) -> _Context:
        pages = self._take_pages(capacity)
        used = self._allocator.pages_for(len(context.tokens))
        for source, copy in zip(context.pages[:used], pages, strict=False):
            self._pool.paged.memory[copy] = self._pool.paged.memory[source]
        return _Context(pages, list(context.tokens), list(context.taps))

    def _take_pages(self, tokens: int) -> list[int]:
        return self._allocator.allocate(self._allocator.pages_for(tokens))

    def _prefill(self, context: _Context, tokens: list[int]) -> Tensor:
        hidden, taps = self._forward([Span(context.pages, len(context.tokens), tokens, 1)])
        context.tokens += tokens
        context.taps.append(taps)
        return hidden[0]

    def _decode(self, streams: list[_Stream]) -> None:
        contexts = [stream.context for stream in streams]
        hidden, taps = self._forward(
            [Span(c.pages, len(c.tokens) - 1, c.tokens[-1:], 1, slot) for slot, c in enumerate(contexts)]
        )
        for row, stream in enumerate(streams):
            stream.hidden = hidden[row]
            stream.context.taps.append(taps[row : row + 1])

    def _forward(self, spans: list[Span]) -> tuple[Tensor, Tensor]:
        """Returns copies, since the runner's results last only until its next pass."""
        hidden, taps = self._runner.forward(spans)
        return hidden.clone(), torch.cat(taps, dim=1).to("cpu", torch.bfloat16)

    def _sample(self, streams: list[_Stream]) -> None:
        sampling = sampling_rows(
            [stream.destination.sampling for stream in streams],
            [len(stream.context.tokens) for stream in streams],
            self._ops.device,
        )
        logits = self._ops.logits(torch.stack([stream.hidden for stream in streams]), self._head)
        tokens = self._ops.sample(logits, sampling)
        _, top_ids, top_logprobs = self._ops.logprobs(logits, tokens, self._top)
        for stream, token, ids, logprobs in zip(
            streams, tokens.tolist(), top_ids.cpu(), top_logprobs.cpu(), strict=True
        ):
            stream.context.tokens.append(token)
            stream.top_ids.append(ids)
            stream.top_logprobs.append(logprobs)

    def _is_finished(self, stream: _Stream) -> bool:
        return len(stream.top_ids) == self._answer_tokens or stream.context.tokens[-1] in self._stop_ids
