"""Attention residuals: each sublayer reads a learned mixture of the sums of earlier blocks of layers."""

from typing import NamedTuple

from torch import Tensor

from pdserve_worker.models.kimi.config import KimiConfig
from pdserve_worker.models.layers.context import ForwardContext
from pdserve_worker.models.layers.stack import Sublayer
from pdserve_worker.models.layers.weights import Weights


class Sums(NamedTuple):
    """The residual's state. Each block of layers starts a new sum, and the embedding is the first block."""

    saved: Tensor  # [rows, finished blocks * hidden]
    running: Tensor  # [rows, hidden]


class _Reader:
    """Mixes the sums, and normalises the result."""

    def __init__(self, weights: Weights, config: KimiConfig, name: str, norm: str) -> None:
        hidden, eps = config.hidden_size, config.rms_norm_eps
        self._residual_ops = weights.ops.residual
        scales = weights.norm(f"{name}_norm", hidden, eps).weight
        self._query = weights.tensor(f"{name}_proj.weight", 1, hidden)[0] * scales
        self._norm = weights.norm(norm, hidden, eps)

    def __call__(self, state: Sums) -> Tensor:
        return self._residual_ops.mix_depths(state.saved, state.running, self._query, self._norm)


class MixedConnection:
    """Feeds a sublayer a mixture of the sums. Its result joins the running sum, or starts the next one."""

    def __init__(
        self, weights: Weights, config: KimiConfig, name: str, norm: str, *, starts_block: bool = False
    ) -> None:
        self._ops = weights.ops
        self._read = _Reader(weights, config, name, norm)
        self._starts_block = starts_block

    def __call__(self, state: Sums, sublayer: Sublayer, context: ForwardContext) -> Sums:
        result = sublayer(self._read(state), context)
        if self._starts_block:
            return Sums(self._ops.concat(state), result)
        return Sums(state.saved, state.running + result)


class AttentionResidual:
    """Starts and ends the sums, and sends them between stages as one tensor."""

    def __init__(self, weights: Weights, config: KimiConfig, first_layer: int) -> None:
        self._ops = weights.ops
        self._mesh = weights.mesh
        self._hidden = config.hidden_size
        self._saved = config.saved_sums(first_layer) * config.hidden_size
        self._read = _Reader(weights, config, "output_attn_res", "norm")

    def start(self, embedded: Tensor) -> Sums:
        return Sums(embedded[:, :0], embedded)

    def receive(self, context: ForwardContext) -> Sums:
        ids, width = context.own_token_ids, self._saved + self._hidden
        sums = self._mesh.take_over(ids.new_empty(len(ids), width, dtype=self._ops.activation_dtype))
        return Sums(sums[:, : self._saved], sums[:, self._saved :])

    def send(self, state: Sums, context: ForwardContext) -> None:
        self._mesh.pass_on(self._ops.concat(state))

    def tap(self, state: Sums) -> Tensor:
        """The running sum, not a mixture: drafts in the speculators format are trained on that."""
        return state.running

    def flat(self, state: Sums) -> Tensor:
        return state.running

    def finish(self, state: Sums) -> Tensor:
        return self._read(state)
