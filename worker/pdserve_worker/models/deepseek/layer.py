"""Attention and experts, each between two hyper-connections."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from pdserve_kernels.interface.ops import Norm
from pdserve_kernels.interface.sparse_ops import Mixer
from pdserve_worker.models.deepseek.attention import Attention
from pdserve_worker.models.deepseek.config import DeepSeekConfig, LayerPlan
from pdserve_worker.models.deepseek.moe import MixtureOfExperts
from pdserve_worker.models.deepseek.state import Pass, Shared
from pdserve_worker.models.layers.weights import Weights


class Residual(NamedTuple):
    streams: Tensor  # [rows, streams * hidden]
    pre: Tensor  # [rows, streams]: the latest sublayer's, with which V4.1 collapses the next one's input


class Layer(nn.Module):
    def __init__(self, weights: Weights, shared: Shared, plan: LayerPlan) -> None:
        super().__init__()
        config = shared.config
        self.attention = Attention(weights.under("attn"), shared, plan)
        self._experts = MixtureOfExperts(weights.under("ffn"), shared, plan)
        self._sparse = shared.sparse
        self._delays_pre = config.is_v41
        self._connections = [
            (
                _mixer(weights, f"hc_{name}", config, parts=3),
                weights.norm(f"{name}_norm", config.hidden_size, config.rms_norm_eps),
            )
            for name in ("attn", "ffn")
        ]

    def forward(self, residual: Residual, token_ids: Tensor, step: Pass) -> Residual:
        sparse, (streams, pre) = self._sparse, residual
        sublayers = [(self.attention, step), (self._experts, token_ids)]
        for (mixer, norm), (sublayer, context) in zip(self._connections, sublayers, strict=True):
            mix = sparse.mix(streams, mixer)
            x = sparse.collapse(streams, pre if self._delays_pre else mix.pre, norm)
            streams, pre = sparse.expand(sublayer(x, context), streams, mix), mix.pre
        return Residual(streams, pre)


class Ends:
    """Opens one vector into streams, and closes them again."""

    def __init__(self, weights: Weights, shared: Shared) -> None:
        config, device = shared.config, weights.ops.device
        self._ops = weights.ops
        self._sparse = shared.sparse
        self._count = config.hc_mult
        self._first_only = torch.tensor([1.0] + [0.0] * (self._count - 1), device=device)
        self._equal = torch.full((self._count,), 1 / self._count, device=device)
        self._mixer = None if config.is_v41 else _mixer(weights, "hc_head", config, parts=1)

    def open(self, x: Tensor) -> Residual:
        return Residual(self._ops.concat([x] * self._count), self._first_only.expand(len(x), -1))

    def mean(self, residual: Residual) -> Tensor:
        return self._sparse.collapse(residual.streams, self._equal.expand(len(residual.streams), -1))

    def close(self, residual: Residual, norm: Norm | None = None) -> Tensor:
        pre = residual.pre if self._mixer is None else self._sparse.mix(residual.streams, self._mixer).pre
        return self._sparse.collapse(residual.streams, pre, norm)


def _mixer(weights: Weights, name: str, config: DeepSeekConfig, *, parts: int) -> Mixer:
    streams = config.hc_mult
    outputs = streams if parts == 1 else streams * (2 + streams)
    return Mixer(
        weight=weights.tensor(f"{name}_fn", outputs, streams * config.hidden_size),
        base=weights.tensor(f"{name}_base", outputs),
        scale=weights.tensor(f"{name}_scale", parts, mean=1),
        streams=streams,
        norm_eps=config.rms_norm_eps,
        eps=config.hc_eps,
        iterations=config.hc_sinkhorn_iters,
    )
