"""Sparse attention's kernel for any GPU, and the parts that Hopper's shares."""

import math

import triton
import triton.language as tl

from pdserve_kernels.cuda.triton.attention.softmax import add_keys, finish
from pdserve_kernels.cuda.triton.attention.splits import LEAST_PEAK
from pdserve_kernels.cuda.triton.chain import wait_for_previous
from pdserve_kernels.cuda.triton.formats import load_rows

CHANGING = ["address_stride", "ring_base", "ring_rows", "entry_base", "page_rows"]
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def row_of(cache, address, layout: tl.constexpr):
    """`cache` is its bytes, its first address, and the rows and the stride of a page or slot."""
    index = address - cache[1]
    return cache[0] + (index // cache[2]).to(tl.int64) * cache[3] + index % cache[2] * layout.row_bytes


@triton.jit
def window_rows(window, address, layout: tl.constexpr):
    """`window` is the ring's cache, and then the step's own rows."""
    own = window[4] + address.to(tl.int64) * layout.row_bytes
    return tl.where(address < window[1], own, row_of(window, address, layout))


@triton.jit
def from_sinks(sinks, head, heads):
    """The peak and the total that a softmax starts with."""
    sink = tl.load(sinks + head, head < heads, 0.0) * _LOG2_E
    peak = tl.maximum(sink, LEAST_PEAK)
    return peak, tl.exp2(sink - peak)


@triton.jit
def _attend(query, rows, is_row, peak, total, mixed, scale, layout: tl.constexpr):
    keys = load_rows(rows, is_row, layout).to(query.dtype)
    scores = tl.dot(query, tl.trans(keys), input_precision="tf32x3")
    return add_keys(tl.where(is_row[None, :], scores, -float("inf")), scale, keys, peak, total, mixed)


@triton.jit(do_not_specialize=CHANGING)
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
    chained: tl.constexpr,
):
    wait_for_previous(chained)
    # A query's programs are neighbours, so all but one find its rows in the L2 cache.
    head_tiles = tl.cdiv(heads, tile_heads)
    row = (tl.program_id(0) // head_tiles).to(tl.int64)
    head = tl.program_id(0) % head_tiles * tile_heads + tl.arange(0, tile_heads)
    width: tl.constexpr = window_layout.width
    column = tl.arange(0, window_layout.tile)[None, :]
    inside = (head < heads)[:, None] & (column < width)
    query = tl.load(queries + row * query_stride + head[:, None] * width + column, inside, 0.0)
    peak, total = from_sinks(sinks, head, heads)
    mixed = tl.zeros(query.shape, tl.float32)
    listed, lane = addresses + row * address_stride, tl.arange(0, tile_keys)
    entries, stop = tl.load(topk_lengths + row), tl.load(lengths + row)
    # The sums take half of all registers. Hoisting, or pipelining the short second loop, would spill.
    if compressed is not None:
        for first in tl.range(0, entries, tile_keys, disable_licm=True):
            address = tl.load(listed + first + lane, first + lane < entries, -1)
            rows = row_of((compressed, entry_base, page_rows, page_stride), address, entry_layout)
            peak, total, mixed = _attend(query, rows, address >= 0, peak, total, mixed, scale, entry_layout)
    for first in tl.range(entries, stop, tile_keys, num_stages=1, disable_licm=True):
        address = tl.load(listed + first + lane, first + lane < stop, -1)
        rows = window_rows((ring, ring_base, ring_rows, slot_stride, own), address, window_layout)
        peak, total, mixed = _attend(query, rows, address >= 0, peak, total, mixed, scale, window_layout)

    tl.store(result + (row * heads + head[:, None]) * width + column, finish(total, mixed), inside)
