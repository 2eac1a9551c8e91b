"""Reads a rank's share of a layer's experts, from a module for each or from tensors that hold them all."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from pdserve_kernels.formats import PackedMatrix
from pdserve_kernels.interface import Activation, Experts
from pdserve_worker.checkpoint.reader import slices
from pdserve_worker.models.layers.weights import Weights

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


class ExpertShape(NamedTuple):
    """The tensor names, sizes and activation of one expert."""

    names: tuple[str, str, str]  # of the gate, up and down projections
    hidden: int
    width: int
    limit: float = math.inf
    soft_limits: tuple[float, float] | None = None
    activation: Activation = "silu"


class Share(NamedTuple):
    total: int  # the layer's experts
    experts: range
    columns: range  # of each expert's width


ReadExperts = Callable[[Weights, ExpertShape, Share], Experts]


def read_separate(weights: Weights, shape: ExpertShape, share: Share) -> Experts:
    (gate, up, down), hidden, width = shape[:3]
    return Experts(
        weights.experts(f"experts.{{}}.{gate}", share.experts, width, hidden, rows=share.columns),
        weights.experts(f"experts.{{}}.{up}", share.experts, width, hidden, rows=share.columns),
        weights.experts(f"experts.{{}}.{down}", share.experts, hidden, width, columns=share.columns),
        shape.limit,
        shape.soft_limits,
        shape.activation,
    )


def read_fused(
    weights: Weights,
    shape: ExpertShape,
    share: Share,
    names: tuple[str, str] = ("experts.gate_up_proj", "experts.down_proj"),
) -> Experts:
    """One tensor has each expert's gate and then its up projection. Quantisers split it into modules."""
    checkpoint, (gate_up_name, down_name) = weights.checkpoint, (weights.prefix + name for name in names)
    is_split = checkpoint.quantisation.quant_method or weights.has(f"experts.0.{shape.names[0]}")
    if is_split and gate_up_name not in checkpoint:
        return read_separate(weights, shape, share)
    hidden, width, own = shape.hidden, shape.width, slice(share.columns.start, share.columns.stop)
    gate_up = checkpoint.weight(gate_up_name, share.total, 2 * width, hidden, part=(share.experts,))
    down = checkpoint.weight(down_name, share.total, hidden, width, part=(share.experts,))
    gates, ups = (as_stack(weights, each[:, own]) for each in gate_up.chunk(2, dim=1))
    downs = as_stack(weights, down, share.columns)
    return Experts(gates, ups, downs, shape.limit, shape.soft_limits, shape.activation)


def read_one(weights: Weights, shape: ExpertShape, columns: range | None = None) -> Experts:
    """An expert that has a module of its own, as a stack of one."""
    (gate, up, down), hidden, width, limit, soft_limits, activation = shape
    return Experts(
        weights.stored(gate, width, hidden, rows=columns)[None],
        weights.stored(up, width, hidden, rows=columns)[None],
        weights.stored(down, hidden, width, columns=columns)[None],
        limit,
        soft_limits,
        activation,
    )


def in_one_stack(first: Experts, second: Experts) -> Experts | None:
    """None if their shapes or formats differ."""
    pairs = (first.gate, second.gate), (first.up, second.up), (first.down, second.down)
    for pair in pairs:
        if len({(each.format, each.fp8_inputs, each.outputs, each.inputs) for each in pair}) > 1:
            return None
    gate, up, down = (own.followed_by(other) for own, other in pairs)
    return replace(first, gate=gate, up=up, down=down)


def as_stack(weights: Weights, values: torch.Tensor, columns: range | None = None) -> PackedMatrix:
    """Copies part of an unquantised tensor, so that the rest can be freed."""
    if weights.fp8.weights:
        stack = weights.rounded(values[0]).part(columns=columns).empty_stack(len(values), weights.ops.device)
        for index, expert in enumerate(() if values.is_meta else values):
            stack[index] = weights.rounded(expert).part(columns=columns)
        return stack
    dtype, values = getattr(torch, weights.dtype), values[slices((None, None, columns))]
    return PackedMatrix(
        values.to(weights.ops.device, dtype, copy=True, memory_format=torch.contiguous_format)
    )
