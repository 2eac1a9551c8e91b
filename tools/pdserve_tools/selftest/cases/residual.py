"""Cases for hyper-connections and Engram."""

import mmap
from dataclasses import replace

import torch
from torch import Tensor

from pdserve_kernels.interface import HyperConnectionWeights, NgramHash, Ops, Update
from pdserve_tools.selftest.cases.case import Call, Case, Draw
from pdserve_tools.selftest.cases.dense import random_norm, strided
from pdserve_tools.selftest.cases.inputs import Layout, Packing, State, packed

_VOCABULARY, _TABLE_ROWS_PER_COLUMN = 300, 100


def _update(draw: Draw, rows: int, count: int, hidden: int) -> Update:
    return Update(
        strided(draw, rows, hidden), *draw.normal(rows, count * (1 + count)).tensor_split([count], dim=1)
    )


def mix(
    rows: int, count: int, hidden: int, *, head: bool = False, iterations: int = 20, updated: bool = False
) -> Case:
    def prepare(ops: Ops, draw: Draw) -> Call:
        streams = strided(draw, rows, count * hidden) * 4
        outputs = count if head else count * (2 + count)
        weight = draw.normal(outputs, count * hidden, scale=(count * hidden) ** -0.5)
        scale = draw.normal(1 if head else 3, scale=0.3) + 1
        mixer = HyperConnectionWeights(
            ops.residual.pack(weight), draw.normal(outputs), scale, count, 1e-2, 1e-3, iterations
        )
        update = _update(draw, rows, count, hidden) if updated else None

        def run() -> tuple[Tensor, ...]:
            projection = ops.residual.project(streams, mixer, update)
            result, expanded = ops.residual.mix(projection), projection.streams
            return (
                expanded,
                result.pre,
                result.post,
                result.carry,
                ops.residual.collapse(expanded, projection),
            )

        return Call(run, (1 + updated) * streams.nbytes + weight.nbytes)

    return Case(
        "project" if head else "mix",
        f"{rows} x {count} x {hidden}{', head' * head}{', updated' * updated}",
        prepare,
    )


def collapse(rows: int, count: int, hidden: int, *, norm: bool = True, updated: bool = False) -> Case:
    """Without a norm it is a draft's tap, whose rows share one `pre`."""

    def prepare(ops: Ops, draw: Draw) -> Call:
        streams = strided(draw, rows, count * hidden)
        pre = draw.normal(rows, count + 1)[:, 1:] if norm else draw.normal(count).expand(rows, -1)
        scales = random_norm(draw, hidden) if norm else None
        update = _update(draw, rows, count, hidden) if updated else None
        return Call(
            lambda: ops.residual.collapse(streams, pre, scales, update), streams.nbytes // count * (count + 1)
        )

    return Case("collapse", f"{rows} x {count} x {hidden}{', norm' * norm}{', updated' * updated}", prepare)


def expand(rows: int, count: int, hidden: int) -> Case:
    def prepare(ops: Ops, draw: Draw) -> Call:
        streams, update = strided(draw, rows, count * hidden), _update(draw, rows, count, hidden)
        return Call(lambda: ops.residual.expand(streams, update), update.result.nbytes + 2 * streams.nbytes)

    return Case("expand", f"{rows} x {count} x {hidden}", prepare)


def ngram_embed(layout: Layout, longest: int, heads: int, width: int, packing: Packing) -> Case:
    def prepare(ops: Ops, draw: Draw) -> Call:
        state, columns = State(draw, layout), (longest - 1) * heads
        ids = draw.below(_VOCABULARY, state.rows)
        ring = state.ring(lambda count: draw.below(3 * _VOCABULARY, count, 1) - _VOCABULARY, longest)
        numbers = torch.arange(columns, device=draw.device)
        hashing = NgramHash(
            token_map=draw.below(_VOCABULARY, _VOCABULARY),
            padding=7,
            multipliers=(draw.below(2**30, longest).long() << 24) + draw.below(2**24, longest),
            moduli=_TABLE_ROWS_PER_COLUMN - numbers,
            offsets=_TABLE_ROWS_PER_COLUMN * numbers,
        )
        on_host = Draw(torch.device("cpu"), draw.dtype, draw.activation_dtype)
        table = packed(on_host, packing, _TABLE_ROWS_PER_COLUMN * columns, width)
        scales = None if table.scales is None else _in_shared_memory(table.scales)
        table = replace(table, values=_in_shared_memory(table.values), scales=scales)
        ops.residual.map_table(table)
        read_bytes = state.rows * columns * table.nbytes // table.outputs
        return Call(lambda: ops.residual.ngram_embed(ids, ring, state.batch, hashing, table), read_bytes)

    return Case("ngram_embed", f"{layout}, {packing}", prepare)


def ngram_update(rows: int, count: int, hidden: int) -> Case:
    def prepare(ops: Ops, draw: Draw) -> Call:
        streams = strided(draw, rows, count * hidden)
        found, weight = strided(draw, rows, (count + 1) * hidden) * 2, draw.normal(count, hidden)
        moved_bytes = 2 * streams.nbytes + found.nbytes
        return Call(lambda: ops.residual.ngram_update(streams, found, weight, eps=1e-2), moved_bytes)

    return Case("ngram_update", f"{rows} x {count} x {hidden}", prepare)


def _in_shared_memory(tensor: Tensor) -> Tensor:
    """On pages of its own, like a checkpoint's table."""
    pages = mmap.mmap(-1, tensor.nbytes)
    pages.write(tensor.view(torch.uint8).numpy().tobytes())
    return torch.frombuffer(pages, dtype=tensor.dtype).view(tensor.shape)
