"""Builds an engine with drawn weights and no server, and the steps that make up a row."""

import random
from collections.abc import Callable, Iterable

import msgspec
import torch

from benchmarks.gpu.rows import StepRow
from pdserve_api.identity import ModelIdentity
from pdserve_api.layout import GPU_PAGE_SIZE, StateLayout
from pdserve_api.wire import Request, Sampling
from pdserve_kernels.select import load_ops
from pdserve_worker.cache.pool import Pool
from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.engine.engine import Engine
from pdserve_worker.models import family_of, load_model
from pdserve_worker.models.layers.weights import NO_FP8, Fp8
from pdserve_worker.sequence import Chunk, Sequence, Step

_MOST_OUTPUT = 64
_CONTEXT = 32768 + 256  # for any choice of rows, since kernels are specialised on strides
_MOST_CHUNK = 8192
_CHUNK = 4096  # unless a row times a longer prompt
_NOBODY = ModelIdentity(weights="", tokenizer="", dtype="")


class Rig:
    """Holds an engine with room for any one of `rows` at a time."""

    def __init__(
        self, checkpoint: Checkpoint, device: torch.device, rows: Iterable[StepRow], fp8: Fp8 = NO_FP8
    ) -> None:
        rows = list(rows)
        ops = load_ops("reference" if device.type == "cpu" else "triton", device, torch.bfloat16)
        limit = checkpoint.config.get("text_config", checkpoint.config)["max_position_embeddings"]
        self._chunk = min(_MOST_CHUNK, max(_CHUNK, *(row.prompt for row in rows)))
        self._model = load_model(checkpoint, ops, "bfloat16", min(limit, _CONTEXT), fp8=fp8)
        self._layout = StateLayout(page_size=GPU_PAGE_SIZE, components=self._model.components)
        pages = max(row.streams * self._pages_for(row) for row in rows)
        self._pool = Pool(self._layout, pages, device, max(row.streams for row in rows))
        is_sparse = "sparse" in family_of(checkpoint).attention_needs
        self._engine = Engine(self._model, None, ops, self._pool, self._chunk, "padded", is_sparse=is_sparse)

    def prepare(self, row: StepRow, *, same_context: bool = False) -> Callable[[], None]:
        """Computes the row's context, and returns a call of its steps. That is valid until the next row.

        `same_context` copies one stream's pages to the others, which only a dense model cannot tell.
        """
        sequences = [self._sequence(row, index) for index in range(row.streams)]
        for sequence in sequences[:1] if same_context else sequences:
            self._prefill(sequence, 0, row.context)
        if row.prompt:
            return lambda: self._prefill(sequences[0], row.context, row.context + row.prompt)
        pages = self._pool.paged.memory
        for sequence in sequences[1:] if same_context else ():
            pages[sequence.pages] = pages[sequences[0].pages]

        def decode() -> None:
            for sequence in sequences:
                sequence.tokens += self._tokens(1)  # greedy streams could merge, and then share their experts
            self.step(Step(sequences))

        return decode

    def step(self, step: Step) -> None:
        self._engine.step(step, 1)

    def _prefill(self, sequence: Sequence, start: int, stop: int) -> None:
        for at in range(start, stop, self._chunk):
            self.step(Step(chunks=[Chunk(sequence, at, min(stop, at + self._chunk))]))

    def _sequence(self, row: StepRow, index: int) -> Sequence:
        sampling = msgspec.convert({"seed": index, "temperature": 0} | row.sampling, Sampling)
        prompt = self._tokens(row.context + row.prompt)
        sequence = Sequence(
            Request(
                id=str(index),
                arrived=0,
                model=_NOBODY,
                prompt=prompt,
                max_tokens=_MOST_OUTPUT,
                sampling=sampling,
            )
        )
        pages = self._pages_for(row)
        sequence.pages, sequence.slot = list(range(index * pages, (index + 1) * pages)), index
        return sequence

    def _tokens(self, count: int) -> list[int]:
        return random.choices(range(self._model.vocab_size), k=count)

    def _pages_for(self, row: StepRow) -> int:
        return self._layout.pages_for(row.context + row.prompt + _MOST_OUTPUT)
