"""Declares the state of a layer with a delta rule, and finds it in the pool."""

import torch
from msgspec import structs

from pdserve_api.layout import Component, RowFormat
from pdserve_kernels.interface.recurrent import BLOCK, DeltaState, record_width
from pdserve_worker.cache.pool import Pool

_END_WIDTH = 32  # one number, padded so that the matrices after it start on a cache line


def delta_components(
    layer: int, heads: range, width: int, taps: int, row_format: RowFormat, *, by_column: bool = False
) -> tuple[Component, ...]:
    end = Component(
        name="delta_end",
        layer=layer,
        first_head=heads.start,
        heads=len(heads),
        width=_END_WIDTH,
        row_format="int32",
        kind="recurrent",
    )
    ring = structs.replace(end, row_format=row_format, kind="ring")
    return (
        end,
        structs.replace(end, name="delta_matrix", width=width * width, row_format="float32"),
        structs.replace(
            ring, name="delta_ring", width=record_width(width, by_column=by_column), window=BLOCK - 1
        ),
        structs.replace(ring, name="delta_inputs", width=3 * width, window=taps - 1),
    )


def delta_state(pool: Pool, components: tuple[Component, ...], width: int) -> DeltaState:
    ends, matrices, ring, inputs = (pool[component] for component in components)
    return DeltaState(torch.unflatten(matrices[:, :, 0], 2, (width, width)), ends[:, :, 0, 0], ring, inputs)
