"""Chooses the shape in which a batch runs, and so which graphs exist."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from pdserve_worker.sequence import MAX_PROMPTS

# `exact` records each decode step's shape and each small one, which is cheap on a CPU. A GPU's graphs are
# dear to make, so `padded` rounds steps up to a fixed list of shapes, and runs all others eagerly.
Replay = Literal["off", "exact", "padded"]

MOST_EXACT_ROWS = 64
_STEPS = ((64, 16), (256, 32), (512, 64))  # up to each size, buckets are multiples of the step
_LARGEST_STEP = 128
_EAGER_STEP = 16  # Triton compiles one kernel for multiples of 16, and another for the rest
_MOST_GRAPH_STREAMS = 1024  # larger steps keep a GPU busy for longer than their launches take
_MOST_GRAPH_BLOCKS = 512
_PROMPT_GRAPH_SEQUENCES = 384
_PROMPT_GRAPH_CHUNK = 896  # a larger graph has a sequence for each row beyond these, so for a stream


class Need(NamedTuple):
    """The size of one data-parallel group's batch."""

    rows: int
    sequences: int
    most_rows: int  # of any one sequence
    pages: int  # the same
    row_counts: Sequence[int] | None = None  # of each sequence; None if every row's result is read


class Shape(NamedTuple):
    """The sizes that ops see, with padding."""

    rows: int
    sequences: int
    most_rows: int
    table_width: int | None = None  # None: as wide as any context needs
    is_graph: bool = True
    has_adapters: bool = False
    has_images: bool = False  # false too for a graph that always looks for them
    kept: tuple[int, ...] = ()  # the rows that go on for each of `Shapes.tails`; empty if all do


def bucket(count: int) -> int:
    """Rounds up to 1, 2, 4, 8, 16, 32, 48, 64, 96, 128, ..., with ever less padding."""
    if count <= _EAGER_STEP:
        return 1 << max(0, count - 1).bit_length()
    return round_up(count, next((step for size, step in _STEPS if count <= size), _LARGEST_STEP))


def buckets(most: int) -> list[int]:
    """Returns the buckets of the counts from 1 to `most`."""
    found = [0]
    while found[-1] < most:
        found.append(bucket(found[-1] + 1))
    return found[1:]


def round_up(count: int, step: int) -> int:
    return -(-count // step) * step


# Products choose their tiles by the rows up to here, so only these sizes run, and all of them are warmed up.
_GRAPH_ROWS = [*buckets(1280), 1536, 1792, 2048]
_EAGER_ROWS = [rows for rows in _GRAPH_ROWS if rows >= _EAGER_STEP]
_PROMPT_ROWS = [rows for rows in _GRAPH_ROWS if rows % 64 == 0]


@dataclass(frozen=True, kw_only=True)
class Shapes:
    """Fits the target's batches. Data-parallel groups share collectives, so all get one shape."""

    chunk_tokens: int  # 0 if no step has a chunk
    streams: int
    context: int
    block_rows: int = 1  # the most rows of a decoding sequence
    replay: Replay = "exact"
    is_sparse: bool = False  # attention's work grows with the page table's width, so prompts narrow it
    tails: tuple[int, ...] = ()  # the model's
    pads_sequences: bool = False  # empty ones cost nothing, so exact steps of as many rows share a graph

    @property
    def max_rows(self) -> int:
        rows = self.chunk_tokens + self.streams * self.block_rows
        return max([bucket(rows), *_covering(_EAGER_ROWS, rows), *(shape.rows for shape in self.graphs)])

    @property
    def max_sequences(self) -> int:
        return min(self.max_rows, 2 * (self.streams + MAX_PROMPTS) + _GRAPH_ROWS[-1])

    @cached_property
    def graphs(self) -> list[Shape]:
        """Returns all the graphs of padded replay, the smallest first."""
        if self.replay != "padded":
            return []
        decoded = self.streams * self.block_rows
        shapes = {Shape(rows, rows, 1) for rows in buckets(min(self.streams, _MOST_GRAPH_STREAMS))}
        if self.block_rows > 1:
            shapes |= {Shape(rows, rows, self.block_rows) for rows in _covering(_GRAPH_ROWS[1:], decoded)}
        if self.chunk_tokens and not self.is_sparse:
            shapes |= set(map(self._prompt_graph, _covering(_PROMPT_ROWS, self.chunk_tokens + decoded)))
        return sorted(shapes, key=lambda shape: (shape.rows, shape.most_rows))

    @property
    def eager(self) -> list[Shape]:
        """Returns a shape for each number of rows that has no graph, up to where all are alike."""
        rows = self.chunk_tokens + self.streams * self.block_rows
        recorded = {
            shape.rows for shape in self.graphs if shape.most_rows > self.block_rows or not self.chunk_tokens
        }
        sizes = [size for size in _covering(_EAGER_ROWS, rows) if size > max(recorded, default=0)]
        pieces = [size if self.chunk_tokens else self.block_rows for size in sizes]
        return [
            self._eager([Need(0, 0, 0, 1), Need(size, 1, piece, 1)])
            for size, piece in zip(sizes, pieces, strict=True)
        ]

    def fit(self, needs: list[Need], *, has_images: bool = False) -> Shape:
        if has_images and self.graphs:  # only those for prompts read them
            needs = [*needs, Need(self.block_rows + 1, 1, self.block_rows + 1, 1, [])]
        rows, most_rows, pages = _largest(needs)
        if self.replay != "padded":
            sequences = self._sequences(needs, rows, most_rows)
            if self.replay == "exact" and (most_rows <= self.block_rows or rows <= MOST_EXACT_ROWS):
                return Shape(rows, rows if self.pads_sequences else sequences, rows)
            return Shape(rows, sequences, most_rows, pages, is_graph=False, kept=self._kept(needs, rows))
        for shape in self.graphs:
            is_large_enough = shape.rows >= rows and shape.most_rows >= most_rows
            if is_large_enough and shape.sequences >= self._sequences(needs, shape.rows, shape.most_rows):
                is_all_read = shape.kept and any(need.row_counts is None for need in needs)
                return shape._replace(is_graph=False, kept=()) if is_all_read else shape
        return self._eager(needs)

    def _prompt_graph(self, rows: int) -> Shape:
        """It keeps enough rows for the tails of any batch that fits it."""
        sequences = min(rows, max(_PROMPT_GRAPH_SEQUENCES, rows - _PROMPT_GRAPH_CHUNK))
        fullest = Need(rows, sequences, rows, 1, [rows] * min(sequences, self.streams + MAX_PROMPTS))
        return Shape(rows, sequences, rows, kept=self._kept([fullest], rows))

    def _kept(self, needs: list[Need], rows: int) -> tuple[int, ...]:
        groups = [need.row_counts for need in needs if need.row_counts is not None]
        if len(groups) < len(needs) or _largest(needs)[1] <= self.block_rows:
            return ()
        kept = [max(sum(min(count, tail) for count in counts) for counts in groups) for tail in self.tails]
        if self.replay == "padded":
            kept = [_padded(count, _PROMPT_ROWS) for count in kept]
        return tuple(min(count, rows) for count in kept) if kept and kept[-1] < rows else ()

    def _eager(self, needs: list[Need]) -> Shape:
        rows, most_rows, pages = _largest(needs)
        rows = _padded(rows, _EAGER_ROWS)
        most_rows = next(each for each in (1, self.block_rows, rows) if each >= most_rows)
        sequences = round_up(self._sequences(needs, rows, most_rows), _EAGER_STEP)
        width = round_up(pages, _EAGER_STEP) if self.is_sparse else None
        return Shape(rows, sequences, most_rows, width, is_graph=False, kept=self._kept(needs, rows))

    def _sequences(self, needs: list[Need], rows: int, most_rows: int) -> int:
        piece = min(most_rows, self.context)
        return max(need.sequences - (need.rows - rows) // piece for need in needs)


@dataclass(frozen=True, kw_only=True)
class BlockShapes:
    """Fits a draft's batches, in which every sequence has the same rows."""

    streams: int
    block_rows: int
    replay: Replay

    @property
    def max_sequences(self) -> int:
        return bucket(self.streams)

    @property
    def padded(self) -> list[Shape]:
        """Returns all the shapes of padded replay, the smallest first."""
        return [self.fit(count) for count in buckets(self.streams)]

    def fit(self, count: int) -> Shape:
        count = bucket(count) if self.replay == "padded" else count
        is_graph = self.replay != "off" and count <= _MOST_GRAPH_BLOCKS
        return Shape(count * self.block_rows, count, self.block_rows, is_graph=is_graph)


def _largest(needs: list[Need]) -> tuple[int, int, int]:
    """Returns the most rows, rows of one sequence, and pages."""
    rows, _, most_rows, pages, _ = zip(*needs, strict=True)
    return max(rows), max(most_rows), max(pages)


def _padded(rows: int, sizes: list[int]) -> int:
    return next((size for size in sizes if size >= rows), round_up(rows, _EAGER_STEP))


def _covering(sizes: list[int], most: int) -> list[int]:
    """Returns the ascending `sizes` up to the first that holds `most`."""
    return sizes[: sum(size < most for size in sizes) + 1] if most else []
