"""Hyper-connections: a residual of several streams, which each sublayer mixes by learned weights."""

from typing import NamedTuple

import torch
from torch import Tensor

from pdserve_kernels.interface import HyperConnectionWeights, Mix, Norm, Projection
from pdserve_worker.models.deepseek.config import DeepSeekConfig
from pdserve_worker.models.layers.context import ForwardContext
from pdserve_worker.models.layers.stack import Sublayer
from pdserve_worker.models.layers.weights import Weights


class Streams(NamedTuple):
    """The residual's state."""

    streams: Tensor  # [rows, streams * hidden]
    pre: Tensor  # [rows, streams]: the latest sublayer's, with which V4.1 collapses the next one's input


class HyperConnection:
    """Collapses the streams into a sublayer's input, and expands its result into them."""

    def __init__(self, weights: Weights, config: DeepSeekConfig, name: str) -> None:
        self._ops = weights.ops
        self._delays_pre = config.is_v41
        self._mixer = _mixer(weights, f"hc_{name}", config, parts=3)
        self._norm = weights.norm(f"{name}_norm", config.hidden_size, config.rms_norm_eps)

    def __call__(self, state: Streams, sublayer: Sublayer, context: ForwardContext) -> Streams:
        ops = self._ops.residual
        pre = state.pre if self._delays_pre else ops.project(state.streams, self._mixer)
        mixing = self._ops.beside(self._mix, state.streams, pre)
        result, mix = sublayer(ops.collapse(state.streams, pre, self._norm), context), mixing()
        return Streams(ops.expand(result, state.streams, mix), mix.pre)

    def _mix(self, streams: Tensor, pre: Tensor | Projection) -> Mix:
        ops = self._ops.residual
        return ops.mix(pre if isinstance(pre, Projection) else ops.project(streams, self._mixer))


class StreamResidual:
    """Copies one vector into the streams, and collapses them again at the end, with `norm` if given."""

    def __init__(self, weights: Weights, config: DeepSeekConfig, norm: Norm | None) -> None:
        device = weights.ops.device
        self._ops = weights.ops
        self._mesh = weights.mesh
        self._count = config.hc_mult
        self._hidden = config.hidden_size
        self._norm = norm
        self._first_only = torch.tensor([1.0] + [0.0] * (self._count - 1), device=device)
        self._equal = torch.full((self._count,), 1 / self._count, device=device)
        self._mixer = None if config.is_v41 else _mixer(weights, "hc_head", config, parts=1)

    def start(self, embedded: Tensor) -> Streams:
        return Streams(self._ops.concat([embedded] * self._count), self._first_only.expand(len(embedded), -1))

    def receive(self, context: ForwardContext) -> Streams:
        ids = context.own_token_ids
        streams = ids.new_empty(len(ids), self._count * self._hidden, dtype=self._ops.activation_dtype)
        pre = ids.new_empty(len(ids), self._count, dtype=torch.float32)
        return Streams(self._mesh.take_over(streams), self._mesh.take_over(pre))

    def send(self, state: Streams, context: ForwardContext) -> None:
        for part in state:
            self._mesh.pass_on(part)

    def tap(self, state: Streams) -> Tensor:
        """The mean of the streams."""
        return self._ops.residual.collapse(state.streams, self._equal.expand(len(state.streams), -1))

    def flat(self, state: Streams) -> Tensor:
        return state.streams

    def finish(self, state: Streams) -> Tensor:
        ops = self._ops.residual
        pre = state.pre if self._mixer is None else ops.project(state.streams, self._mixer)
        return ops.collapse(state.streams, pre, self._norm)


def _mixer(weights: Weights, name: str, config: DeepSeekConfig, *, parts: int) -> HyperConnectionWeights:
    streams = config.hc_mult
    outputs = streams if parts == 1 else streams * (2 + streams)
    return HyperConnectionWeights(
        weight=weights.tensor(f"{name}_fn", outputs, streams * config.hidden_size),
        base=weights.tensor(f"{name}_base", outputs),
        scale=weights.tensor(f"{name}_scale", parts, mean=1),
        streams=streams,
        norm_eps=config.rms_norm_eps,
        eps=config.hc_eps,
        iterations=config.hc_sinkhorn_iters,
    )
