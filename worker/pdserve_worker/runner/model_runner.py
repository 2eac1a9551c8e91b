"""Runs the target model over a flat batch."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from pdserve_kernels.interface import Batch, Ops
from pdserve_kernels.interface.requests import Column
from pdserve_worker.cache.pool import Pool
from pdserve_worker.models.interface import Cut, Model
from pdserve_worker.runner.graphs import Graphs
from pdserve_worker.runner.image_inputs import ImageInputs
from pdserve_worker.runner.request_table import Inputs, Requests
from pdserve_worker.runner.shapes import Shape, Shapes
from pdserve_worker.runner.work import Work, WorkBuilder
from pdserve_worker.sequence import Span

_SPARE_SAMPLES = 1024  # for the sampler's padding


class Forward(NamedTuple):
    """The result of a forward pass, valid until the next graph runs."""

    hidden: Tensor  # the head's input
    taps: list[Tensor]  # each [rows, hidden], and then any padding


class Runner:
    """Builds a batch from the request table, and runs or replays the model's forward pass on it."""

    def __init__(
        self,
        model: Model,
        ops: Ops,
        pool: Pool,
        shapes: Shapes,
        *,
        taps: Sequence[int] = (),
        absorb: Callable[[list[Tensor], Batch, Pool], None] | None = None,
        images: ImageInputs | None = None,
    ) -> None:
        """`absorb` takes the taps inside the recorded pass, so it must compute only through `ops`."""
        self.shapes = shapes
        self.requests = Requests(ops, pool, model)
        self.recorder = ops if shapes.replay == "padded" and ops.pads_batches else None
        rows = shapes.max_rows
        self.inputs = Inputs(
            self.requests,
            rows=rows,
            sequences=shapes.max_sequences,
            samples=rows + _SPARE_SAMPLES,
            recorder=self.recorder,
        )
        self.graphs = Graphs(self._compute, ops)
        self.images = images
        self._model = model
        self._pool = pool
        self._taps = taps
        self._absorb = absorb

    def run(self, work: Work) -> tuple[Tensor, Forward]:
        """Returns the work's entries on the device, and the results of all its rows."""
        for slot in work.cleared:
            self._pool.clear(slot)
        shape = self.images.load(work.images, work.shape) if self.images else work.shape
        return self.inputs.load(work), self.graphs.run(shape)

    def forward(self, spans: Sequence[Span]) -> Forward:
        """Runs a pass for a caller that keeps its own state. `hidden` has only the sampled rows."""
        builder = WorkBuilder(self.requests.geometry, {})
        builder.reads_all_rows = True
        for pages, start, tokens, sampled, slot in spans:
            builder.send_pages(slot, pages)
            builder.add(slot, len(tokens), sampled, start, start, tokens)
        work = builder.finish(self.shapes.fit([builder.need]))
        work.cleared = [span.slot for span in spans if span.start == 0]
        _, (hidden, taps) = self.run(work)
        return Forward(hidden.index_select(0, self.inputs.buffers.sample_rows[: work.samples]), taps)

    def _compute(self, shape: Shape) -> Forward:
        batch = self.inputs.batch(shape)
        slots = self.requests.table.rows[:, Column.ADAPTER]
        own = replace(batch, adapter_slots=slots) if shape.has_adapters else batch
        if self.images:
            own = replace(own, images=self.images.rows(shape))
        cuts = list(map(Cut, self.shapes.tails, shape.kept))
        hidden, taps = self._model.forward(self.inputs.token_ids(shape), own, self._pool, self._taps, cuts)
        if self._absorb is None:
            return Forward(hidden, taps)
        self._absorb(taps, batch, self._pool)
        return Forward(hidden, [])  # a graph holds its results for ever
