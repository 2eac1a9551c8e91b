"""Builds an engine with drawn weights and no server, and the steps that make up a row."""

import functools
import random
from collections.abc import Callable, Iterable

import msgspec
import torch

from benchmarks.gpu.rows import DRAFT_BLOCK, StepRow
from pdserve_api.families import built_in_draft
from pdserve_api.identity import ModelIdentity
from pdserve_api.launch import Speculation
from pdserve_api.layout import GPU_PAGE_SIZE, StateLayout
from pdserve_api.wire import Request, Sampling
from pdserve_kernels.select import load_ops
from pdserve_worker.cache.pool import Pool
from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.engine.engine import Engine
from pdserve_worker.models import family_of, load_model
from pdserve_worker.models.layers.weights import NO_FP8, Fp8
from pdserve_worker.sequence import Chunk, Guess, Sequence, Step
from pdserve_worker.speculation import load_draft, load_standalone
from pdserve_worker.speculation.interface import Target

_MOST_OUTPUT = 64
_LEAST_CONTEXT = 32768  # for nearly any choice of rows, since kernels are specialised on strides
_SPARE_CONTEXT = 256
_MOST_CHUNK = 8192
_CHUNK = 4096  # unless a row times a longer prompt
_NOBODY = ModelIdentity(weights="", tokenizer="", dtype="")


class Rig:
    """Holds an engine with room for any one of `rows` at a time. It runs any built-in or given draft."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: torch.device,
        rows: Iterable[StepRow],
        fp8: Fp8 = NO_FP8,
        dspark: Checkpoint | None = None,
    ) -> None:
        rows = list(rows)
        ops = load_ops("reference" if device.type == "cpu" else "triton", device, torch.bfloat16)
        limit = checkpoint.config.get("text_config", checkpoint.config)["max_position_embeddings"]
        self._chunk = min(_MOST_CHUNK, max(_CHUNK, *(row.prompt for row in rows)))
        context = max(_LEAST_CONTEXT, *(row.context + row.prompt for row in rows)) + _SPARE_CONTEXT
        self._model = load_model(checkpoint, ops, "bfloat16", min(limit, context), fp8=fp8)
        draft, target = None, Target(self._model, checkpoint, ops, "bfloat16")
        if built_in := built_in_draft(checkpoint.config):
            speculation = Speculation(method=built_in[0], block_size=built_in[1])
            draft = load_draft(speculation, target)
        elif dspark:
            draft = load_standalone(Speculation(method="dspark", block_size=DRAFT_BLOCK), target, dspark)
        components = self._model.components + (draft.components if draft else ())
        self._layout = StateLayout(page_size=GPU_PAGE_SIZE, components=components)
        pages = max(row.streams * self._pages_for(row) for row in rows)
        self._pool = Pool(self._layout, pages, device, max(row.streams for row in rows))
        is_sparse = "sparse" in family_of(checkpoint).attention_needs
        parts = self._model, draft, ops, self._pool, self._chunk
        self._engines = functools.cache(
            lambda skips: Engine(*parts, "padded", is_sparse=is_sparse, skips=skips)
        )

    def prepare(self, row: StepRow, *, same_context: bool = False) -> Callable[[], None]:
        """Computes the row's context, and returns a call of its steps. That is valid until the next row.

        `same_context` copies one stream's pages to the others, which only a dense model cannot tell.
        """
        self._engine = self._engines(row.skips)
        sequences = [self._sequence(row, index) for index in range(row.streams)]
        for sequence in sequences[:1] if same_context else sequences:
            self._prefill(sequence, 0, row.context)
        if row.prompt:
            return lambda: self._prefill(sequences[0], row.context, row.context + row.prompt)
        pages = self._pool.paged.memory
        for sequence in sequences[1:] if same_context else ():
            pages[sequence.pages] = pages[sequences[0].pages]

        drafts = self._engine.verify_width - 1
        guesses = dict.fromkeys(sequences if drafts else (), Guess(drafts))
        pending: list[Callable[[], object]] = []

        def decode() -> None:
            for sequence in sequences:
                sequence.tokens += self._tokens(1)  # greedy streams could merge, and then share their experts
            if self._engine.proposer is not None:
                self.draft(sequences)
            if not row.overlaps:
                self.step(Step(sequences, guesses=guesses))
                return
            pending.append(self._launch(Step(sequences, guesses=guesses)))
            if len(pending) > 1:
                pending.pop(0)()

        return decode

    def draft(self, sequences: list[Sequence]) -> None:
        """As in a worker, the host does not wait for the proposals."""
        self._engine.draft(self._engine.codec.encode_draft(sequences)[0], 1)

    def step(self, step: Step) -> None:
        self._launch(step)()

    def _launch(self, step: Step) -> Callable[[], object]:
        """Returns a call that collects the step."""
        codec = self._engine.codec
        encoded = codec.encode(step)
        self._engine.launch(encoded.works[0], 1)
        download = self._engine.finish()
        return lambda: codec.decode(encoded, [download.collect()])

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
