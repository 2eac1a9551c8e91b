"""Attention over gathered rows. A query's heads form the rows of the products, and share each decoded row.

As in dense attention, a small batch splits each query's rows among programs, whose parts are then merged.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdserve_kernels.cuda.triton.attention.selection import Selector
from pdserve_kernels.cuda.triton.attention.splits import MOST_SPLITS, merge_splits
from pdserve_kernels.cuda.triton.formats import load_rows, row_layout
from pdserve_kernels.cuda.triton.launch import launch
from pdserve_kernels.cuda.triton.tiles import splits_for
from pdserve_kernels.interface import RowCache, Selection

_TILE_KEYS = 32  # with fewer, Triton's product with 4-bit rows counts each key twice
_LEAST_SPLIT_KEYS = tl.constexpr(64)
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _row_of(cache, index, unit_rows, unit_stride, layout: tl.constexpr):
    return cache + (index // unit_rows).to(tl.int64) * unit_stride + index % unit_rows * layout.row_bytes


@triton.jit
def _attend(query, rows, is_row, peak, total, mixed, scale, layout: tl.constexpr):
    keys = load_rows(rows, is_row, layout).to(query.dtype)
    scores = tl.dot(query, tl.trans(keys), input_precision="tf32x3") * scale
    scores = tl.where(is_row[None, :], scores, -float("inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
    mixed = tl.dot(weights.to(query.dtype), keys, mixed * decay[:, None], input_precision="tf32x3")
    return new_peak, total * decay + tl.sum(weights, 1), mixed


@triton.jit(do_not_specialize=["address_stride", "ring_base", "ring_rows", "entry_base", "page_rows"])
def sparse_attention_kernel(
    queries,
    own,
    ring,
    compressed,
    addresses,
    topk_lengths,
    lengths,
    sinks,
    result,
    parts,
    log_sums,
    query_stride,
    slot_stride,
    page_stride,
    address_stride,
    ring_base,
    ring_rows,
    entry_base,
    page_rows,
    heads,
    scale,
    window_layout: tl.constexpr,
    entry_layout: tl.constexpr,
    tile_heads: tl.constexpr,
    tile_keys: tl.constexpr,
):
    # A query's programs are neighbours, so all but one find its rows in the L2 cache.
    head_tiles = tl.cdiv(heads, tile_heads)
    row = (tl.program_id(0) // head_tiles).to(tl.int64)
    head = tl.program_id(0) % head_tiles * tile_heads + tl.arange(0, tile_heads)
    split, splits, length = tl.program_id(1), tl.num_programs(1), tl.load(lengths + row)
    share = tl.cdiv(length, splits * _LEAST_SPLIT_KEYS) * _LEAST_SPLIT_KEYS
    start, stop = split * share, tl.minimum((split + 1) * share, length)
    part = (row * heads + head) * splits + split
    if (start >= stop) & (split > 0):
        tl.store(log_sums + part, -float("inf"), head < heads)
        return

    width: tl.constexpr = window_layout.width
    column = tl.arange(0, window_layout.tile)[None, :]
    inside = (head < heads)[:, None] & (column < width)
    query = tl.load(queries + row * query_stride + head[:, None] * width + column, inside, 0.0)
    sink = tl.load(sinks + head, head < heads, 0.0) * _LOG2_E
    peak = tl.maximum(sink, -1e30)  # finite, so a tile of holes makes no NaN
    total = tl.where(split == 0, tl.exp2(sink - peak), 0.0)
    mixed = tl.zeros(query.shape, tl.float32)
    listed, lane = addresses + row * address_stride, tl.arange(0, tile_keys)
    entries = tl.load(topk_lengths + row)
    # The sums take half of all registers. Hoisting, or pipelining the short second loop, would spill.
    if compressed is not None:
        for first in tl.range(start, tl.minimum(stop, entries), tile_keys, disable_licm=True):
            address = tl.load(listed + first + lane, first + lane < tl.minimum(stop, entries), -1)
            rows = _row_of(compressed, address - entry_base, page_rows, page_stride, entry_layout)
            peak, total, mixed = _attend(query, rows, address >= 0, peak, total, mixed, scale, entry_layout)
    for first in tl.range(tl.maximum(start, entries), stop, tile_keys, num_stages=1, disable_licm=True):
        address = tl.load(listed + first + lane, first + lane < stop, -1)
        rows = _row_of(ring, address - ring_base, ring_rows, slot_stride, window_layout)
        rows = tl.where(address < ring_base, own + address.to(tl.int64) * window_layout.row_bytes, rows)
        peak, total, mixed = _attend(query, rows, address >= 0, peak, total, mixed, scale, window_layout)

    mixed *= (1 / tl.where(total == 0, 1.0, total))[:, None]
    if splits == 1:
        tl.store(result + part[:, None] * width + column, mixed, inside)
    else:
        tl.store(parts + part[:, None] * width + column, mixed, inside)
        tl.store(log_sums + part, peak + tl.log2(total), head < heads)


class SparseAttention(Selector):
    """Implements `Ops.sparse_attention`."""

    def run(
        self,
        queries: Tensor,
        own: Tensor,
        ring: RowCache,
        compressed: RowCache | None,
        selection: Selection,
        *,
        sinks: Tensor,
        scale: float,
    ) -> Tensor:
        rows, heads, width, addresses = len(queries), len(sinks), ring.width, selection.addresses
        # Even for fewer heads a full tile is cheaper: with a lower one, Triton decodes each row thrice.
        tile_heads, stages = (16, 1) if queries.dtype == torch.float32 else (64, 2)
        programs = rows * triton.cdiv(heads, tile_heads)
        most_splits = min(MOST_SPLITS.value, addresses.shape[1] // _LEAST_SPLIT_KEYS.value)
        splits = splits_for(programs, most_splits, resident=1)
        result = queries.new_empty(rows, heads * width)
        log_sums = queries.new_empty(rows * heads * splits, dtype=torch.float32)
        parts = log_sums.new_empty(len(log_sums) if splits > 1 else 0, width)
        pages, (slots, ring_rows, _) = compressed or ring, ring.rows.shape
        launch(
            sparse_attention_kernel,
            (programs, splits),
            *(queries, own.contiguous(), ring.rows, compressed and compressed.rows),
            *(addresses, selection.topk_lengths, selection.lengths, sinks, result, parts, log_sums),
            *(queries.stride(0), ring.rows.stride(0), pages.rows.stride(0), addresses.stride(0)),
            *(len(own), ring_rows, len(own) + slots * ring_rows, pages.rows.shape[1], heads),
            scale * _LOG2_E.value,
            *(
                row_layout(ring.row_format, width),
                row_layout(pages.row_format, width),
                tile_heads,
                _TILE_KEYS,
            ),
            num_warps=8,
            num_stages=stages,
        )
        if splits > 1:
            merge_splits(parts, log_sums, result, splits)
        return result
