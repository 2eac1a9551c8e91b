"""Copies a step's staged keys and values into the rings of a windowed layer."""

import triton
import triton.language as tl

from pdserve_kernels.cuda.triton.attention.rope_and_cache import cache_shape
from pdserve_kernels.cuda.triton.chain import let_next_start, wait_for_previous
from pdserve_kernels.cuda.triton.launch import launch
from pdserve_kernels.cuda.triton.tiles import patches, span
from pdserve_kernels.interface import Batch, KVCache


@triton.jit(do_not_specialize=["positions", "row_sequences", "lengths", "request_slots", "rows"])
def write_kv_ring_kernel(
    staged_keys,
    staged_values,
    keys,
    values,
    positions,
    row_sequences,
    lengths,
    request_slots,
    slot_stride,
    rows,
    width: tl.constexpr,  # of all of a row's heads
    head_dim: tl.constexpr,
    ring_rows: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_width: tl.constexpr,
    chained: tl.constexpr,
):
    let_next_start(chained)
    wait_for_previous(chained)
    row, column = span(0, tile_rows)[:, None], span(1, tile_width)[None, :]
    position, sequence = tl.load(positions + row, row < rows, 0), tl.load(row_sequences + row, row < rows, 0)
    inside = (row < rows) & (position >= tl.load(lengths + sequence) - ring_rows) & (column < width)
    within = (column // head_dim * ring_rows + position % ring_rows) * head_dim + column % head_dim
    place = tl.load(request_slots + sequence).to(tl.int64) * slot_stride + within
    tl.store(keys + place, tl.load(staged_keys + row * width + column, inside), inside)
    tl.store(values + place, tl.load(staged_values + row * width + column, inside), inside)


def write_kv_ring(staged: KVCache, ring: KVCache, batch: Batch) -> None:
    (kv_heads, ring_rows, head_dim), rows = cache_shape(ring), len(staged.keys)
    grid, tiles = patches(rows, kv_heads * head_dim)
    launch(
        write_kv_ring_kernel,
        grid,
        *(staged.keys, staged.values, ring.keys, ring.values),
        *(batch.positions, batch.row_sequences, batch.lengths, batch.request_slots),
        *(ring.keys.stride(0), rows, kv_heads * head_dim, head_dim, ring_rows),
        **tiles,
    )
