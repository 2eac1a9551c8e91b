"""Cases for the ops that choose rows and attend to them."""

from typing import NamedTuple

import torch
from torch import Tensor

from pdserve_kernels.formats import RowFormat
from pdserve_kernels.interface import Blocks, Candidates, Ops, Rotation, RowCache, Selection
from pdserve_tools.selftest.cases.case import Call, Case, Draw
from pdserve_tools.selftest.cases.dense import random_norm, strided
from pdserve_tools.selftest.cases.inputs import Layout, State, encoded, whole_numbers


class Reach(NamedTuple):
    """What a query attends to. Ratio 0 has no entries, and top-k 0 has all that are visible."""

    window: int
    ratio: int = 0
    topk: int = 0
    causal: bool = True

    def __str__(self) -> str:
        entries = f"{self.topk or 'all'} of ratio {self.ratio}" if self.ratio else "window only"
        return entries if self.causal else f"{entries}, block"


class Scene:
    def __init__(self, draw: Draw, layout: Layout, reach: Reach, width: int, *formats: RowFormat) -> None:
        self.state, self._reach = State(draw, layout), reach
        recent, older = (encoded(draw, row_format, width) for row_format in (formats[0], formats[-1]))
        self.own = recent(self.state.rows)
        self.ring = RowCache(self.state.ring(recent, reach.window), formats[0], width)
        self.entries = (
            RowCache(self.state.pages(older, reach.ratio), formats[-1], width) if reach.ratio else None
        )
        self._chosen = None
        if reach.topk:
            visible = (self.state.batch.positions[:, None] + 1) // reach.ratio
            anywhere = draw.below(2**30, self.state.rows, reach.topk)
            self._chosen = (anywhere // 5 % visible.clamp(min=1)).masked_fill(anywhere % 5 == 0, -1)

    def select(self, ops: Ops, rows: Tensor | slice = slice(None)) -> Selection:
        batch, reach = self.state.batch, self._reach
        return ops.sparse_attention.plan(
            batch,
            None if self._chosen is None else self._chosen[rows],
            batch.positions[rows],
            batch.row_sequences[rows],
            ring=self.ring,
            window=reach.window,
            compressed=self.entries,
            ratio=reach.ratio or 1,
            causal=reach.causal,
        )


def combine(layout: Layout, reach: Reach, row_format: RowFormat) -> Case:
    """For some of the batch's rows, in any order."""

    def prepare(ops: Ops, draw: Draw) -> Call:
        scene = Scene(draw, layout, reach, 32, row_format)
        rows = draw.ints(torch.randperm(scene.state.rows, generator=draw.generator)[scene.state.rows // 4 :])
        longest = max((length for _, length in layout.spans), default=0)
        entries = reach.topk or (longest // reach.ratio if reach.ratio else 0)
        width = entries + reach.window + (0 if reach.causal else scene.state.batch.most_rows)

        def run() -> tuple[Tensor, ...]:
            found = scene.select(ops, rows)
            padding = (0, width - found.addresses.shape[1])  # each implementation has its own width
            return (
                torch.nn.functional.pad(found.addresses, padding, value=-1),
                found.topk_lengths,
                found.lengths,
            )

        return Call(run, 4 * len(rows) * (width + reach.topk))

    return Case("combine_topk_swa_indices", f"{layout}, {reach}", prepare)


def random_rotation(draw: Draw, rows: int, rotated: int, normalised: int = 0) -> Rotation:
    angles, norm = (
        draw.normal(50, rotated // 2, scale=3),
        random_norm(draw, normalised) if normalised else None,
    )
    return Rotation(torch.cat([angles.cos(), angles.sin()], dim=1), draw.below(50, rows), norm)


def attention(
    layout: Layout,
    reach: Reach,
    heads: int,
    width: int,
    *formats: RowFormat,
    rotated: int = 0,
    norm: bool = False,
) -> Case:
    """Takes the window's format, then the entries' if it differs."""

    def prepare(ops: Ops, draw: Draw) -> Call:
        scene = Scene(draw, layout, reach, width, *formats)
        queries, sinks = strided(draw, scene.state.rows, heads * width), draw.normal(heads, scale=3)
        inputs = (scene.own, scene.ring, scene.entries, scene.select(ops))
        scale = 2 * width**-0.5  # sharp enough that one wrong row shows
        cached = sum(min(length, reach.window + rows) for rows, length in layout.spans) * scene.own.shape[1]
        if scene.entries is not None:
            entries = sum(min(length // reach.ratio, reach.topk or length) for _, length in layout.spans)
            cached += entries * scene.entries.rows.shape[2]
        rotation = random_rotation(draw, len(queries), rotated, width if norm else 0) if rotated else None

        def run() -> Tensor:
            own = queries.clone() if rotation else queries
            return ops.sparse_attention.run(own, *inputs, sinks=sinks, scale=scale, rotation=rotation)

        return Call(run, 2 * queries.nbytes + cached)

    return Case("sparse_attention", f"{layout}, {reach}, {heads} x {width}, {formats[-1].name}", prepare)


def index(
    layout: Layout,
    heads: int,
    width: int,
    row_format: RowFormat,
    ratio: int,
    topk: int,
    blocks: Blocks | None = None,
) -> Case:
    """With `blocks`, one set of queries nominates them, and another chooses within them."""

    def prepare(ops: Ops, draw: Draw) -> Call:
        state = State(draw, layout)
        make = encoded(draw, row_format, width, exact=True)
        keys = RowCache(state.pages(make, ratio), row_format, width)
        queries = make(2 * state.rows * heads).view(2, state.rows, heads * keys.rows.shape[2])
        weights = whole_numbers(draw, state.rows, heads, scale=1)

        def choose(
            which: int, within: Candidates | None, nominate: Blocks | None
        ) -> tuple[Tensor, Candidates | None]:
            return ops.indexer.index_topk(
                queries[which],
                weights,
                keys,
                state.batch,
                ratio=ratio,
                topk=topk,
                within=within,
                nominate=nominate,
            )

        def run() -> tuple[Tensor, ...]:
            chosen, found = choose(0, None, blocks)
            return (chosen,) if found is None else (chosen, found.blocks, choose(1, found, None)[0])

        return Call(
            run, queries[0].nbytes + sum(length // ratio for _, length in layout.spans) * keys.rows.shape[2]
        )

    among = f" among {blocks.count} x {blocks.size}" if blocks else ""
    return Case("index_topk", f"{layout}, {topk} of ratio {ratio}{among}, {row_format.name}", prepare)
