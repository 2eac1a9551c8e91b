"""Lays a tower's results out for the text model, and chooses the graph that reads them."""

import torch

from pdserve_kernels.interface import ImageRows, Ops
from pdserve_worker.models.interface import Model
from pdserve_worker.models.vision import Vision
from pdserve_worker.runner.copies import upload
from pdserve_worker.runner.image_work import IS_IMAGE, OFFSETS, ROW_FIELDS, SOURCE, ImageWork
from pdserve_worker.runner.images import ImageEncoder
from pdserve_worker.runner.shapes import Shape, Shapes
from pdserve_worker.runner.tower_graphs import TowerGraphs


class ImageInputs:
    """Holds what images add to a pass's inputs, at fixed addresses."""

    def __init__(self, vision: Vision, model: Model, ops: Ops, shapes: Shapes, ranks: int) -> None:
        self.has_axes = vision.processor.has_axes
        self.encoder = None
        if tower := vision.tower:
            is_replayed = ops.pads_batches and tower.processor.has_fixed_tiles
            self.encoder = ImageEncoder(tower, model, ranks, TowerGraphs(tower, ops) if is_replayed else None)
        # A GPU's graphs for prompts always look for images. But where that doubles attention, each has a twin
        # that does. All other passes that have images run eagerly.
        self._records, self._has_twins = ops.pads_batches, vision.processor.whole_tokens > 0
        self._block_rows = shapes.block_rows
        self._table = torch.zeros(shapes.max_rows, ROW_FIELDS, dtype=torch.int32, device=ops.device)
        self._embeddings = None
        if vision.tower:
            self._embeddings = self._table.new_zeros(
                shapes.max_rows, model.hidden_size, dtype=ops.activation_dtype
            )
        self._written = 0  # the table's rows that may not be zero

    def load(self, work: ImageWork | None, shape: Shape) -> Shape:
        """Runs the tower, and returns the shape in which the pass must run."""
        written, self._written = self._written, shape.rows if work and work.rows else 0
        if written > self._written:
            self._table[self._written : written].zero_()
        if work is None:
            return shape
        if work.rows:
            upload(work.rows, self._table.view(-1))
        if (encoder := self.encoder) and self._embeddings is not None:
            for encoding in work.encodings:
                encoder.advance(encoding)
            for digest, start, stop in work.copies:
                sources, target = self._table[start:stop, SOURCE], self._embeddings[start:stop]
                torch.index_select(encoder.embeddings[digest], 0, sources, out=target)
            for eviction in work.evictions:
                encoder.evict(eviction.digest)
        return self._with_images(shape) if work.has_images else shape

    def twins(self, shape: Shape) -> list[Shape]:
        """Returns the graph that replaces this one for images, if there is one."""
        return [self._with_images(shape)] if self._has_twins and self._is_recorded(shape) else []

    def rows(self, shape: Shape) -> ImageRows:
        table = self._table[: shape.rows]
        offsets = table[:, OFFSETS] if self.has_axes else None
        if not (shape.has_images or (self._is_recorded(shape) and not self._has_twins)):
            return ImageRows(offsets=offsets)
        embeddings = None if self._embeddings is None else self._embeddings[: shape.rows]
        return ImageRows(table[:, IS_IMAGE, None] != 0, embeddings, offsets)

    def _with_images(self, shape: Shape) -> Shape:
        if self._is_recorded(shape):
            return shape._replace(has_images=self._has_twins)
        return shape._replace(has_images=True, is_graph=False)

    def _is_recorded(self, shape: Shape) -> bool:
        return self._records and shape.is_graph and shape.most_rows > self._block_rows
