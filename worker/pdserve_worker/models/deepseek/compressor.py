"""Pools each group of tokens into one entry of a paged cache."""

from torch import Tensor, nn

from pdserve_api.layout import Component
from pdserve_kernels.interface.ops import Norm
from pdserve_kernels.interface.sparse_ops import Pooling, RowCache
from pdserve_worker.models.deepseek.config import LayerPlan
from pdserve_worker.models.deepseek.state import Pass, Shared
from pdserve_worker.models.layers.weights import Weights


class Compressor(nn.Module):
    """Its ring keeps each token's raw values and gates, because a running sum could not be rolled back."""

    def __init__(self, weights: Weights, shared: Shared, plan: LayerPlan, width: int, ring_name: str) -> None:
        super().__init__()
        config, groups = shared.config, 1 + plan.overlaps
        columns, is_gated = groups * width, plan.ratio > 1 or not config.is_v41
        self._ops = weights.ops
        self._sparse = shared.sparse
        self._projection = weights.stacked(
            dict.fromkeys(["wkv", "wgate"] if is_gated else ["wkv"], columns), config.hidden_size
        )
        self._pooling = Pooling(
            ratio=plan.ratio,
            overlap=plan.overlaps,
            gate_bias=None if config.is_v41 else weights.tensor("ape", plan.ratio, columns, spread=1),
            norm=weights.norm("norm", width, config.rms_norm_eps),
        )
        ring = Component(
            name=ring_name,
            layer=plan.index,
            width=2 * columns,
            row_format="float32",
            kind="ring",
            ratio=plan.ratio,
            window=groups * plan.ratio,
        )
        self.components = (ring,) if is_gated else ()

    def forward(self, x: Tensor, step: Pass) -> Tensor:
        """`[rows, width]`, not yet rotated. Only the rows that close an entry count."""
        if not self.components:
            return self._ops.rms_norm(self._ops.linear(x, self._projection), self._pooling.norm)
        ring, projected = step.view(self.components[0]), self._ops.logits(x, self._projection)
        latents = self._sparse.compress(projected, ring, step.batch, self._pooling)
        self._sparse.write_ring(projected, ring, step.batch)
        return latents


def store_entries(
    latents: Tensor, component: Component, shared: Shared, step: Pass, norm: Norm | None = None
) -> RowCache:
    """An entry is rotated to the position of its group's first token."""
    cache = step.cache(component)
    encoded = shared.sparse.rotate(
        latents,
        shared.compressed_rotary,
        step.batch.positions,
        width=cache.width,
        norm=norm,
        ratio=component.ratio,
        row_format=cache.row_format,
    )
    shared.sparse.write_entries(encoded, cache.rows, step.batch, ratio=component.ratio)
    return cache
