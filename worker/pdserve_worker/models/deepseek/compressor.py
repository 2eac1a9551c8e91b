"""Pools each group of tokens into one entry of a paged cache."""

from torch import Tensor

from pdserve_api.layout import Component
from pdserve_kernels.interface import Norm, Ops, Pooling, RowCache
from pdserve_worker.models.deepseek.config import LayerPlan
from pdserve_worker.models.deepseek.state import Shared
from pdserve_worker.models.layers.context import ForwardContext
from pdserve_worker.models.layers.weights import Weights


class Compressor:
    """Projects and pools tokens. Its ring keeps raw values, since a running sum could not be rolled back."""

    def __init__(self, weights: Weights, shared: Shared, plan: LayerPlan, width: int, ring_name: str) -> None:
        config, groups = shared.config, 1 + plan.overlaps
        columns, is_gated = groups * width, plan.ratio > 1 or not config.is_v41
        self._ops = weights.ops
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

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        """`[rows, width]`, not yet rotated. Only the rows that close an entry count."""
        if not self.components:
            return self._ops.rms_norm(self._ops.linear(x, self._projection), self._pooling.norm)
        ring, projected = context.view(self.components[0]), self._ops.logits(x, self._projection)
        latents = self._ops.caches.compress(projected, ring, context.batch, self._pooling)
        self._ops.caches.write_ring(projected, ring, context.batch)
        return latents


def store_entries(
    ops: Ops,
    latents: Tensor,
    component: Component,
    shared: Shared,
    context: ForwardContext,
    norm: Norm | None = None,
) -> RowCache:
    """Writes the entries that these rows close, each rotated to the position of its group's first token."""
    cache = context.cache(component)
    encoded = ops.caches.rotate(
        latents,
        shared.compressed_rotary,
        context.batch.positions,
        width=cache.width,
        norm=norm,
        ratio=component.ratio,
        row_format=cache.row_format,
    )
    ops.caches.write_entries(encoded, cache.rows, context.batch, ratio=component.ratio)
    return cache
