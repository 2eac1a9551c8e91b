"""Hyper-connections: a residual of several streams, which each sublayer mixes by learned weights."""

from typing import NamedTuple

import torch
from torch import Tensor

from pdserve_kernels.interface import HyperConnectionWeights, Mix, Norm, Ops, Projection, Update
from pdserve_worker.models.deepseek.config import DeepSeekConfig
from pdserve_worker.models.layers.context import ForwardContext
from pdserve_worker.models.layers.stack import Sublayer
from pdserve_worker.models.layers.weights import Weights


class Streams(NamedTuple):
    """The residual's state. The latest sublayer's result waits here, for the next op to take it in."""

    streams: Tensor  # [rows, streams * hidden]
    pre: Tensor  # [rows, streams]: the latest sublayer's, with which V4.1 collapses the next one's input
    result: Tensor | None = None
    post: Tensor | None = None
    carry: Tensor | None = None

    @property
    def update(self) -> Update | None:
        if self.result is None or self.post is None or self.carry is None:
            return None
        return Update(self.result, self.post, self.carry)

    def updated(self, ops: Ops) -> Tensor:
        return ops.residual.expand(self.streams, update) if (update := self.update) else self.streams


class HyperConnection:
    """Collapses the streams into a sublayer's input, and expands its result into them."""

    def __init__(self, weights: Weights, config: DeepSeekConfig, name: str) -> None:
        self._ops = weights.ops
        self._delays_pre = config.is_v41
        self._mixer = _mixer(weights, f"hc_{name}", config, parts=3)
        self._norm = weights.norm(f"{name}_norm", config.hidden_size, config.rms_norm_eps)

    def __call__(self, state: Streams, sublayer: Sublayer, context: ForwardContext) -> Streams:
        ops = self._ops.residual
        if self._delays_pre:
            mixing = self._ops.beside(self._mix, state)
            x = ops.collapse(state.streams, state.pre, self._norm, state.update)
        else:
            projection = ops.project(state.streams, self._mixer, state.update)
            mixing = self._ops.beside(self._mix, projection)
            x = ops.collapse(projection.streams, projection, self._norm)
        result, (streams, mix) = sublayer(x, context), mixing()
        return Streams(streams, mix.pre, result, mix.post, mix.carry)

    def _mix(self, source: Streams | Projection) -> tuple[Tensor, Mix]:
        ops = self._ops.residual
        if isinstance(source, Streams):
            source = ops.project(source.streams, self._mixer, source.update)
        return source.streams, ops.mix(source)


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
        ids, count = context.own_token_ids, self._count
        values = ids.new_empty(len(ids), (count + 1) * self._hidden, dtype=self._ops.activation_dtype)
        shares = ids.new_empty(len(ids), count * (2 + count), dtype=torch.float32)
        streams, result = self._mesh.take_over(values).tensor_split([count * self._hidden], dim=1)
        pre, post, carry = self._mesh.take_over(shares).tensor_split([count, 2 * count], dim=1)
        return Streams(streams, pre, result, post, carry)

    def send(self, state: Streams, context: ForwardContext) -> None:
        """With its update still apart, so that the bits do not depend on where a stage ends."""
        update = state.update
        assert update is not None
        self._mesh.pass_on(self._ops.concat([state.streams, update.result]))
        self._mesh.pass_on(self._ops.concat([state.pre, update.post, update.carry]))

    def tap(self, state: Streams) -> Tensor:
        """The mean of the streams."""
        equal = self._equal.expand(len(state.streams), -1)
        return self._ops.residual.collapse(state.streams, equal, None, state.update)

    def flat(self, state: Streams) -> Tensor:
        return state.updated(self._ops)

    def finish(self, state: Streams) -> Tensor:
        ops = self._ops.residual
        if self._mixer is None:
            return ops.collapse(state.streams, state.pre, self._norm, state.update)
        projection = ops.project(state.streams, self._mixer, state.update)
        return ops.collapse(projection.streams, projection, self._norm)


def _mixer(weights: Weights, name: str, config: DeepSeekConfig, *, parts: int) -> HyperConnectionWeights:
    streams = config.hc_mult
    outputs = streams if parts == 1 else streams * (2 + streams)
    return HyperConnectionWeights(
        weight=weights.ops.residual.pack(weights.tensor(f"{name}_fn", outputs, streams * config.hidden_size)),
        base=weights.tensor(f"{name}_base", outputs),
        scale=weights.tensor(f"{name}_scale", parts, mean=1),
        streams=streams,
        norm_eps=config.rms_norm_eps,
        eps=config.hc_eps,
        iterations=config.hc_sinkhorn_iters,
    )
