"""Declares the state of a layer with a delta rule, and finds it in the pool."""

import torch
from msgspec import structs

from pdserve_api.layout import Component, RowFormat
from pdserve_kernels.interface.recurrent import DeltaState, record_width
from pdserve_worker.cache.pool import Pool

_END_WIDTH = 32  # one number, padded so that the matrices after it start on a cache line


def delta_components(
    layer: int, heads: range, width: int, taps: int, row_format: RowFormat
) -> tuple[Component, ...]:
    end = Component(name="delta_end", layer=layer, width=_END_WIDTH, row_format="int32", kind="recurrent")
    split = structs.replace(end, first_head=heads.start, heads=len(heads))
    return (
        end,
        structs.replace(split, name="delta_matrix", width=width * width, row_format="float32"),
        structs.replace(
            split,
            name="delta_ring",
            width=record_width(width),
            row_format=row_format,
            kind="ring",
            window=taps - 1,
        ),
    )


def delta_state(pool: Pool, components: tuple[Component, ...], width: int) -> DeltaState:
    ends, matrices, ring = (pool[component] for component in components)
    return DeltaState(torch.unflatten(matrices[:, :, 0], 2, (width, width)), ends[:, 0, 0, 0], ring)
