"""Cases for packed linear layers, routing and experts."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from pdserve_kernels.interface import ONE_GROUP, Activation, ExpertGroups, Experts, Ops, Routing
from pdserve_tools.selftest.cases.case import Call, Case, Draw
from pdserve_tools.selftest.cases.dense import strided
from pdserve_tools.selftest.cases.inputs import Packing, packed, whole_numbers

_VOCABULARY = 50


def packed_linear(rows: int, inputs: int, outputs: int, packing: Packing, groups: int = 1) -> Case:
    def prepare(ops: Ops, draw: Draw) -> Call:
        x = strided(draw, rows, groups * inputs)
        weight = packed(draw, packing, groups * outputs, inputs)
        matrix = ops.pack(weight, groups=groups)
        return Call(lambda: ops.linear(x, matrix), weight.nbytes + x.nbytes)

    return Case("packed_linear", f"{rows} x {groups} x {inputs} to {outputs}, {packing}", prepare)


def route(rows: int, count: int, top: int, *, by_token: bool = False) -> Case:
    def prepare(ops: Ops, draw: Draw) -> Call:
        # From few values, scores tie or lie far apart, so rounding decides no choice.
        logits = (3 * whole_numbers(draw, rows, count + 16, scale=3))[:, 16:]
        bias = 0.37 * whole_numbers(draw, count, scale=1)
        table, ids = draw.below(count, _VOCABULARY, top).sort().values, draw.below(_VOCABULARY, rows)

        def run() -> tuple[Tensor, Tensor]:
            if by_token:
                routing = ops.moe.route_by_token(logits, table, ids, scale=1.5)
            else:
                routing = ops.moe.route(logits, bias, top=top, scale=1.5)
            return routing.experts, routing.weights

        return Call(run, rows * top * 16 if by_token else logits.nbytes)

    return Case("route_by_token" if by_token else "route", f"{rows} rows, {top} of {count}", prepare)


def route_by_sigmoid(rows: int, count: int, top: int, groups: ExpertGroups = ONE_GROUP) -> Case:
    def prepare(ops: Ops, draw: Draw) -> Call:
        # Few values again. The best of a group is rated by a sum, so its bias must not repeat.
        logits = (whole_numbers(draw, rows, count + 16, scale=2) + 0.3)[:, 16:]
        bias = (
            draw.normal(count, scale=0.3) if groups.total > 1 else 0.37 * whole_numbers(draw, count, scale=1)
        )

        def run() -> tuple[Tensor, Tensor]:
            routing = ops.moe.route(logits, bias, top=top, scale=2.5, scoring="sigmoid", groups=groups)
            return routing.experts, routing.weights

        return Call(run, logits.nbytes)

    label = f"{rows} rows, {top} of {count} by sigmoid, in {groups.kept} of {groups.total} groups"
    return Case("route", label, prepare)


def route_by_softmax(
    rows: int, count: int, top: int, *, normalise: bool = True, scaled: bool = False, shared: bool = False
) -> Case:
    def prepare(ops: Ops, draw: Draw) -> Call:
        logits = (whole_numbers(draw, rows, count + 16 + shared, scale=4) / 2)[:, 16:]
        bias, scales = whole_numbers(draw, count, scale=1), draw.normal(count).sigmoid() if scaled else None

        def run() -> tuple[Tensor, Tensor]:
            routing = ops.moe.route(
                logits,
                bias,
                top=top,
                scale=1.0,
                scoring="softmax",
                normalise=normalise,
                expert_scales=scales,
                shared=shared,
            )
            return routing.experts, routing.weights

        return Call(run, logits.nbytes)

    return Case(
        "route",
        f"{rows} rows, {top} of {count} by softmax" + ", scaled" * scaled + ", shared" * shared,
        prepare,
    )


def experts(
    rows: int,
    hidden: int,
    width: int,
    packing: Packing,
    count: int = 1,
    top: int = 0,
    soft_limits: tuple[float, float] | None = None,
    activation: Activation = "silu",
) -> Case:
    """With `top` 0 it is a shared expert. Otherwise choices may repeat, or lie outside the stack."""

    def prepare(ops: Ops, draw: Draw) -> Call:
        x = strided(draw, rows, hidden)
        shapes = [(width, hidden), (width, hidden), (hidden, width)]
        gate, up, down = (packed(draw, packing, *shape, count) for shape in shapes)
        routing, residual, used = None, None, 1
        if top:
            chosen = torch.randint(-1, count + 1, (rows, top), generator=draw.generator).sort().values
            routing, residual = (
                Routing(draw.ints(chosen), draw.normal(rows, top).sigmoid()),
                strided(draw, rows, hidden),
            )
            used = len(set(chosen.flatten().tolist()) - {-1, count})
        biases = draw.normal(count, width), draw.normal(count, width), draw.normal(count, hidden)
        stated = Experts(gate, up, down, math.inf if soft_limits else 1.5, soft_limits, activation)
        stacks = ops.moe.pack(replace(stated, biases=biases) if activation == "swigluoai" else stated)
        weight_bytes = (gate.nbytes + up.nbytes + down.nbytes) // count * used
        return Call(
            lambda: ops.moe.experts(x, stacks, routing, residual=residual), weight_bytes + 2 * x.nbytes
        )

    label = f"{rows} x {hidden}, {top or 1} of {count} x {width}, {packing}, {activation}"
    return Case("experts", f"{label}, soft limits" if soft_limits else label, prepare)
