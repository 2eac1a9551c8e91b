"""Cases for the ops that make rows and store them."""

import torch
from torch import Tensor

from pdserve_kernels.formats import RowFormat
from pdserve_kernels.interface import Norm, Ops, Pooling
from pdserve_tools.selftest.cases.case import Call, Case, Draw
from pdserve_tools.selftest.cases.dense import random_norm, strided
from pdserve_tools.selftest.cases.inputs import Layout, State, encoded, whole_numbers

_POSITIONS = 300


def rotate(
    rows: int,
    heads: int,
    width: int,
    rotated: int,
    row_format: RowFormat | None = None,
    *,
    norm: bool = False,
    ratio: int = 1,
) -> Case:
    def prepare(ops: Ops, draw: Draw) -> Call:
        x = strided(draw, rows, heads * width)
        positions, rotary = draw.below(_POSITIONS, rows), draw.normal(_POSITIONS, rotated)
        scales = random_norm(draw, width) if norm else None
        if row_format is not None:  # bytes must be equal, so nothing before the encoder may round
            rotary = whole_numbers(draw, _POSITIONS, rotated, scale=4) / 8
        if row_format is not None and norm:
            x, scales = torch.full_like(x, 2).copysign(x), Norm(draw.normal(width).bfloat16().float(), 1e-20)
        elif row_format is not None:
            x = x.bfloat16().to(x.dtype)

        def run() -> Tensor:
            return ops.caches.rotate(
                x,
                rotary,
                positions,
                width=width,
                norm=scales,
                ratio=ratio,
                row_format=row_format,
            )

        return Call(run, x.nbytes + (rows * heads * row_format.row_bytes(width) if row_format else x.nbytes))

    steps = [f"{rows} x {heads} x {width}", "norm" if norm else "", row_format.name if row_format else ""]
    return Case("rotate", ", ".join(filter(None, steps)), prepare)


def rotate_tails(rows: int, heads: int, width: int, rotated: int, *, inverse: bool = False) -> Case:
    def prepare(ops: Ops, draw: Draw) -> Call:
        x = strided(draw, rows, heads * width)
        positions, rotary = draw.below(_POSITIONS, rows), draw.normal(_POSITIONS, rotated)

        def run() -> Tensor:
            ops.caches.rotate_tails(copy := x.clone(), rotary, positions, width=width, inverse=inverse)
            return copy

        return Call(run, 2 * x.nbytes * (width + rotated) // width)

    return Case("rotate_tails", f"{rows} x {heads} x {width}", prepare)


def write_ring(layout: Layout, row_format: RowFormat, width: int, window: int) -> Case:
    def prepare(ops: Ops, draw: Draw) -> Call:
        state, make = State(draw, layout), encoded(draw, row_format, width)
        rows, ring = make(state.rows), state.ring(make, window)

        def run() -> Tensor:
            ops.caches.write_ring(rows, ring, state.batch)
            return ring

        return Call(run, 2 * sum(min(count, ring.shape[1]) for count, _ in layout.spans) * ring.shape[2])

    return Case("write_ring", f"{layout}, {row_format.name}", prepare)


def write_entries(layout: Layout, row_format: RowFormat, width: int, ratio: int) -> Case:
    def prepare(ops: Ops, draw: Draw) -> Call:
        state, make = State(draw, layout), encoded(draw, row_format, width)
        rows, cache = make(state.rows), state.pages(make, ratio, with_new_entries=False)

        def run() -> Tensor:
            ops.caches.write_entries(rows, cache, state.batch, ratio=ratio)
            return cache

        return Call(run, 2 * rows.nbytes // ratio)

    return Case("write_entries", f"{layout}, ratio {ratio}, {row_format.name}", prepare)


def compress(layout: Layout, width: int, ratio: int, *, overlap: bool = False, bias: bool = True) -> Case:
    def prepare(ops: Ops, draw: Draw) -> Call:
        state, groups = State(draw, layout), 1 + overlap

        def make(count: int) -> Tensor:
            return draw.normal(count, 2 * groups * width, scale=2)

        projected, ring = make(state.rows), state.ring(make, groups * ratio)
        gate_bias = draw.normal(ratio, groups * width) if bias else None
        pooling = Pooling(ratio, overlap, gate_bias, random_norm(draw, width))
        return Call(lambda: ops.caches.compress(projected, ring, state.batch, pooling), projected.nbytes)

    return Case("compress", f"{layout}, ratio {ratio}, width {width}", prepare)
