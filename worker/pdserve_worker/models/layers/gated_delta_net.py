"""Gated DeltaNet: each head keeps one matrix for a request, which decays as a whole."""

from typing import NamedTuple

import torch
from torch import Tensor

from pdserve_kernels.interface import Norm
from pdserve_kernels.interface.recurrent import DeltaRule, OutputGate
from pdserve_worker.distributed.group import widen
from pdserve_worker.models.layers.context import ForwardContext
from pdserve_worker.models.layers.delta_state import delta_components, delta_state
from pdserve_worker.models.layers.projections import join
from pdserve_worker.models.layers.stack import Sublayer
from pdserve_worker.models.layers.weights import Weights


class DeltaShape(NamedTuple):
    hidden: int
    key_heads: int  # of queries too
    value_heads: int
    width: int  # of any head
    taps: int  # of the causal filters
    eps: float


class GatedDeltaNet(Sublayer):
    """Updates and reads each request's matrices. TP ranks split the heads, and with them the state."""

    def __init__(self, weights: Weights, shape: DeltaShape, layer: int) -> None:
        hidden, key_heads, value_heads, width, taps, eps = shape
        own_keys = widen(weights.mesh.tensor.part(key_heads, "key heads of linear attention"), width)
        heads = weights.mesh.tensor.part(value_heads, "value heads of linear attention")
        keys, values, own = key_heads * width, value_heads * width, widen(heads, width)
        channels = [
            range(start + part.start, start + part.stop)
            for start, part in ((0, own_keys), (keys, own_keys), (2 * keys, own))
        ]
        qkv = weights.projection("in_proj_qkv", 2 * keys + values, hidden)
        gates = weights.projection("in_proj_z", values, hidden, rows=own)
        by_head = ("in_proj_a", "in_proj_b")
        self._ops = weights.ops
        self._recurrent = weights.ops.recurrent
        self._width = width
        self._inputs = join(weights.ops, [*map(qkv.part, channels), gates])
        self._head_inputs = weights.stacked(
            dict.fromkeys(by_head, value_heads), hidden, dict.fromkeys(by_head, heads)
        )
        self._rule = _rule(weights, shape, heads, channels)
        self._norm = Norm(weights.tensor("norm.weight", width, mean=1.0), eps)
        self._output = weights.row_parallel("out_proj", hidden, values, columns=own)
        self.components = delta_components(layer, heads, width, taps, weights.row_format)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        return self.add_to(None, x, context)

    def add_to(self, residual: Tensor | None, x: Tensor, context: ForwardContext) -> Tensor:
        ops, state = self._ops, delta_state(context.pool, self.components, self._width)
        # This goes first, while the large product fetches its weights. A branch's join would take longer.
        decays, strengths = ops.linear(x, self._head_inputs).chunk(2, dim=1)
        qkv, gates = ops.linear(x, self._inputs).tensor_split([-self._output.inputs], dim=1)
        gate = OutputGate(gates, self._norm, silu=True)
        read = self._recurrent.delta_attention(qkv, decays, strengths, self._rule, state, context.batch, gate)
        return ops.linear(read, self._output, residual=residual)


def _rule(weights: Weights, shape: DeltaShape, heads: range, channels: list[range]) -> DeltaRule:
    count, width, own = shape.value_heads, shape.width, slice(heads.start, heads.stop)
    stored = weights.tensor("conv1d.weight", (2 * shape.key_heads + count) * width, 1, shape.taps)
    parts = (stored[rows.start : rows.stop].view(-1, width, shape.taps) for rows in channels)
    filters = torch.stack([part.repeat_interleave(len(heads) // len(part), dim=0) for part in parts])
    # A random model should remember for dozens of tokens, or a stale state would hardly show.
    bias = weights.tensor("dt_bias", count, mean=-3.0, spread=1.0)
    return DeltaRule(
        filters.permute(0, 3, 1, 2).contiguous(),
        weights.tensor("A_log", count)[own].double().exp().float(),
        bias[own, None].repeat(1, width),
        None,
    )
