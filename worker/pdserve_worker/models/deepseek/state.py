"""Declares the layers' caches, and holds what one forward pass hands from layer to layer."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from torch import Tensor

from pdserve_api.layout import Component
from pdserve_kernels.formats import RowFormat, row_format, rows
from pdserve_kernels.interface import Candidates, RowCache, Selection, SparseAttention
from pdserve_worker.models.deepseek.config import DeepSeekConfig
from pdserve_worker.models.layers.context import ForwardContext, OutlivesCuts, Take
from pdserve_worker.models.layers.weights import Weights


class Formats(NamedTuple):
    window: RowFormat
    entries: RowFormat
    index_keys: RowFormat


def cache_formats(config: DeepSeekConfig, weights: Weights) -> Formats:
    if not weights.cache_rounding:
        return Formats(*[row_format(weights.dtype)] * 3)
    if config.is_v41:
        return Formats(rows.MXFP8, rows.NVFP4, rows.MXFP4)
    with_tail = rows.fp8_with_tail(config.qk_rope_head_dim)
    return Formats(with_tail, with_tail, rows.FP8)


def formatted(
    name: str, layer: int, width: int, stored: RowFormat, *, ratio: int = 1, window: int = 0
) -> Component:
    """A cache of encoded rows: a ring if it has a `window`, and paged if not."""
    return Component(
        name=name,
        layer=layer,
        width=width,
        row_format=stored.name,
        packed_bytes=stored.row_bytes(width),
        kind="ring" if window else "paged",
        ratio=ratio,
        window=window,
    )


@dataclass(frozen=True, kw_only=True)
class Shared:
    """What all layers of a model and of its draft are built from."""

    config: DeepSeekConfig
    attention: SparseAttention  # a draft may have a backend of its own
    formats: Formats
    window_rotary: Tensor
    compressed_rotary: Tensor


@dataclass
class RatioState(OutlivesCuts):
    """What the latest sources of one ratio have left for the layers after them."""

    entries: RowCache | None = None
    index_keys: RowCache | None = None
    raw_indices: Tensor | None = None  # [rows, topk], counted within each request
    candidates: Candidates | None = None
    selection: Selection | None = None  # addresses and lengths, kept until `raw_indices` change

    def cut(self, take: Take) -> Self:
        indices, candidates = self.raw_indices, self.candidates
        return replace(
            self,
            raw_indices=None if indices is None else take(indices),
            candidates=candidates and replace(candidates, blocks=take(candidates.blocks)),
            selection=None,
        )


def ratio_state(context: ForwardContext, ratio: int) -> RatioState:
    """The state of this forward pass for one ratio. Ratio 0 is that of the window alone."""
    return context.shared((RatioState, ratio), RatioState)
