"""Cases for linear layers with LoRA."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pdserve_kernels.interface import Activation, Batch, Ops
from pdserve_kernels.interface.adapters import ADAPTER_SLOTS, ALIGNMENT, Field, LowRank
from pdserve_tools.selftest.cases.case import Call, Case, Draw
from pdserve_tools.selftest.cases.dense import strided

# Of the base product's size. At 1, rounding the addends to bfloat16 alone reaches a gated row's tolerance.
_SHARE = 0.25


class Layer(NamedTuple):
    inputs: int
    widths: tuple[int, ...]
    ranks: tuple[int, ...]  # of the adapters; one in three leaves each part out
    activation: Activation | None = None
    has_addends: bool = False  # a bias and a residual

    def __str__(self) -> str:
        ending = f", {self.activation}" if self.activation else " + bias + residual" * self.has_addends
        return f"{self.inputs} to {' + '.join(map(str, self.widths))}{ending}, ranks to {max(self.ranks)}"


class Adapted:
    """A layer with random adapters, and rows that take them at random. Unused values are NaN."""

    def __init__(self, ops: Ops, draw: Draw, layer: Layer, rows: int) -> None:
        inputs, outputs = layer.inputs, sum(layer.widths)
        weight = draw.normal(outputs, inputs, scale=inputs**-0.5, dtype=draw.dtype)
        self._ops, self._draw, self._layer = ops, draw, layer
        self._matrix = ops.pack_gated(*weight.chunk(2)) if layer.activation else ops.pack(weight)
        self._x = strided(draw, rows, inputs)
        self._bias = draw.normal(outputs) if layer.has_addends else None
        self._residual = strided(draw, rows, outputs) if layer.has_addends else None
        slots = [0, *range(ADAPTER_SLOTS - 1, 0, -3)][: 1 + len(layer.ranks)]
        self._low_rank = _low_rank(draw, layer, slots[1:])
        self.slots = torch.tensor(slots)[(torch.randperm(rows, generator=draw.generator) + 1) % len(slots)]
        self.nbytes = weight.nbytes + self._low_rank.values.nbytes

    def call(self, rows: slice = slice(None)) -> Callable[[], Tensor]:
        ops, x, activation = self._ops.adapters, self._x[rows], self._layer.activation
        batch, operands = _batch(self._draw, self.slots[rows]), (x, self._matrix, self._low_rank)
        if activation:
            return lambda: ops.gated_linear(*operands, ops.plan(batch), activation)
        residual = None if self._residual is None else self._residual[rows]
        return lambda: ops.linear(*operands, ops.plan(batch), bias=self._bias, residual=residual)

    def plain(self) -> Tensor:
        if activation := self._layer.activation:
            return self._ops.gated_linear(self._x, self._matrix, activation)
        return self._ops.linear(self._x, self._matrix, bias=self._bias, residual=self._residual)


def adapted_linear(rows: int, layer: Layer) -> Case:
    def prepare(ops: Ops, draw: Draw) -> Call:
        adapted = Adapted(ops, draw, layer, rows)
        return Call(adapted.call(), adapted.nbytes)

    return Case("adapted_linear", f"{rows} x {layer}", prepare)


def _low_rank(draw: Draw, layer: Layer, slots: Sequence[int]) -> LowRank:
    index = torch.zeros(len(layer.widths), ADAPTER_SLOTS, len(Field), dtype=torch.int64)
    pieces, offset = [], 0
    for number, (slot, rank) in enumerate(zip(slots, layer.ranks, strict=True)):
        for part, width in enumerate(layer.widths):
            if (number + part) % 3 == 2:
                continue
            index[part, slot, Field.RANK] = rank
            for field, columns, summed in (
                (Field.DOWN, layer.inputs, layer.inputs),
                (Field.UP, width, rank / _SHARE**2),
            ):
                index[part, slot, field] = offset
                values, gap = (
                    draw.activations(rank * columns, scale=summed**-0.5),
                    -rank * columns % ALIGNMENT,
                )
                pieces += [values, values.new_full([gap + ALIGNMENT], torch.nan)]
                offset += len(values) + gap + ALIGNMENT
    return LowRank(torch.cat(pieces), index.to(draw.device), layer.widths)


def _batch(draw: Draw, slots: Tensor) -> Batch:
    """Each row is a sequence, and the request slots run backwards."""
    rows, table = draw.ints(range(len(slots))), draw.ints(torch.stack([slots, slots], 1).flip(0))
    return Batch(
        positions=rows,
        cache_locations=rows,
        row_sequences=rows,
        row_starts=draw.ints(range(len(slots) + 1)),
        lengths=rows,
        request_slots=rows.flip(0),
        page_table=table,
        most_rows=1,
        adapter_slots=table[:, 1],
    )


EDGE_CASES = [
    adapted_linear(1, Layer(33, (5,), (1,))),
    adapted_linear(55, Layer(48, (300, 16, 7, 20), (3, 40), has_addends=True)),
    adapted_linear(7, Layer(1100, (72, 72), (16, 8, 5), "gelu")),
]
MODEL_LAYERS = [
    Layer(4096, (4096, 1024, 1024), (16,) * 8, has_addends=True),
    Layer(4096, (14336, 14336), (16, 256), "silu"),
]
MODEL_CASES = [adapted_linear(rows, layer) for rows, layer in zip((32, 300), MODEL_LAYERS, strict=True)]
