"""Paged attention. One kernel serves prefill, decode and verification, with tiles of different heights.

A *line* is one query head of one row. The lines that share a KV head form the rows of a matrix product,
so even a decode step uses tensor cores, and reads each key once. Where that makes too few programs to
fill a GPU, each context is split as well, and a second kernel merges the parts.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdserve_kernels.cuda.triton.attention.rope_and_cache import cache_shape
from pdserve_kernels.cuda.triton.launch import launch
from pdserve_kernels.interface import Batch, KVCache

_ENOUGH_PROGRAMS = 512  # a few for each multiprocessor
MOST_SPLITS = tl.constexpr(32)
_LEAST_SPLIT_KEYS = tl.constexpr(256)
_SEQUENCES_AT_ONCE = tl.constexpr(256)
_NO_WINDOW = 2**30
_MERGE_TILE = 4096


class _Tiling(NamedTuple):
    lines: int
    keys: int
    warps: int
    stages: int


@triton.jit
def _sequence_of(tile, row_starts, sequences, group, tile_lines):
    """Sequence `s` owns the tiles from `row_starts[s] * group // tile_lines + s`: enough, and one spare."""
    found = -1
    for first in range(0, sequences, _SEQUENCES_AT_ONCE):
        sequence = first + tl.arange(0, _SEQUENCES_AT_ONCE)
        start = tl.load(row_starts + sequence, sequence < sequences, 0)
        found += tl.sum(
            ((sequence < sequences) & (start * group // tile_lines + sequence <= tile)).to(tl.int32)
        )
    return found


@triton.jit(
    do_not_specialize=[
        *("row_starts", "lengths", "page_table", "table_stride", "sequences"),
        *("group", "window", "causal", "anchored"),
    ]
)
def attention_kernel(
    queries,
    keys,
    values,
    result,
    parts,  # float32 [rows * heads, splits, head_dim]
    log_sums,  # float32 [rows * heads, splits]: the weight of each part, as a base-2 logarithm
    row_starts,
    lengths,
    page_table,
    query_stride,
    page_stride,
    table_stride,
    sequences,
    group,
    scale,  # includes log2(e)
    window,
    causal,
    anchored,
    page_tokens: tl.constexpr,
    head_dim: tl.constexpr,
    tile_lines: tl.constexpr,
    tile_keys: tl.constexpr,
    tile_dim: tl.constexpr,
):
    # A causal chunk's last tiles have the most keys, so they start first.
    tile, kv_head, split = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1), tl.program_id(2)
    heads, splits = tl.num_programs(1) * group, tl.num_programs(2)
    sequence = _sequence_of(tile, row_starts, sequences, group, tile_lines)
    first_row = tl.load(row_starts + sequence)
    lines = (tl.load(row_starts + sequence + 1) - first_row) * group
    first_line = (tile - first_row * group // tile_lines - sequence) * tile_lines
    if first_line >= lines:
        return

    line = first_line + tl.arange(0, tile_lines)
    is_line = line < lines
    step = tl.minimum(line, lines - 1) // group  # spare lines repeat the last row's bounds
    row, head = (first_row + step).to(tl.int64), kv_head * group + line % group
    length = tl.load(lengths + sequence)
    first_position = length - lines // group
    # Each line sees the keys in [lowest, beyond).
    lowest = tl.maximum(first_position + tl.where(anchored != 0, 0, step) - window + 1, 0)
    beyond = tl.where(causal != 0, first_position + step + 1, length)

    start, stop = tl.min(lowest), tl.max(beyond)
    share = tl.cdiv(tl.maximum(tl.cdiv(stop - start, splits), _LEAST_SPLIT_KEYS), tile_keys) * tile_keys
    start += split * share
    stop = tl.minimum(stop, start + share)
    part = (row * heads + head) * splits + split
    if start >= stop:
        tl.store(log_sums + part, -float("inf"), is_line)
        return

    column = tl.arange(0, tile_dim)[None, :]
    inside = is_line[:, None] & (column < head_dim)
    query = tl.load(queries + (row * query_stride + head * head_dim)[:, None] + column, inside, 0.0)
    pages = page_table + sequence.to(tl.int64) * table_stride
    peak = tl.full([tile_lines], -float("inf"), tl.float32)
    total = tl.zeros([tile_lines], tl.float32)
    mixed = tl.zeros([tile_lines, tile_dim], tl.float32)
    for first_key in range(start, stop, tile_keys):
        key = first_key + tl.arange(0, tile_keys)
        page = tl.load(pages + key // page_tokens, key < stop, 0).to(tl.int64)
        place = (page * page_stride + (kv_head * page_tokens + key % page_tokens) * head_dim)[
            :, None
        ] + column
        is_written = (key < stop)[:, None] & (column < head_dim)  # the rest may hold NaN
        key_rows = tl.load(keys + place, is_written, 0.0).to(query.dtype)
        scores = tl.dot(query, tl.trans(key_rows), input_precision="tf32x3") * scale
        is_seen = (key[None, :] >= lowest[:, None]) & (key[None, :] < beyond[:, None])
        scores = tl.where(is_seen, scores, -float("inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shift = tl.where(new_peak == -float("inf"), 0.0, new_peak)  # a line may have seen no key yet
        weights, decay = tl.exp2(scores - shift[:, None]), tl.exp2(peak - shift)
        value_rows = tl.load(values + place, is_written, 0.0).to(query.dtype)
        mixed = tl.dot(weights.to(query.dtype), value_rows, mixed * decay[:, None], input_precision="tf32x3")
        total = total * decay + tl.sum(weights, 1)
        peak = new_peak

    mixed *= (1 / tl.where(total == 0, 1.0, total))[:, None]
    if splits == 1:
        tl.store(result + part[:, None] * head_dim + column, mixed, inside)
    else:
        tl.store(parts + part[:, None] * head_dim + column, mixed, inside)
        tl.store(log_sums + part, peak + tl.log2(total), is_line)


@triton.jit(do_not_specialize=["lines", "splits"])
def merge_splits_kernel(
    parts,
    log_sums,
    result,
    lines,
    splits,
    head_dim: tl.constexpr,
    tile_lines: tl.constexpr,
    tile_dim: tl.constexpr,
):
    line = (tl.program_id(0).to(tl.int64) * tile_lines + tl.arange(0, tile_lines))[:, None]
    split, column = tl.arange(0, MOST_SPLITS)[None, :], tl.arange(0, tile_dim)[None, :]
    part = line * splits + split
    log_sum = tl.load(log_sums + part, (line < lines) & (split < splits), -float("inf"))
    weight = tl.exp2(log_sum - tl.max(log_sum, 1)[:, None])
    is_written = (log_sum > -float("inf"))[:, :, None] & (column < head_dim)[:, None, :]
    mixed = tl.load(parts + part[:, :, None] * head_dim + column[:, None, :], is_written, 0.0)
    merged = tl.sum(mixed * weight[:, :, None], 1) / tl.sum(weight, 1)[:, None]
    tl.store(result + line * head_dim + column, merged, (line < lines) & (column < head_dim))


def attention(
    queries: Tensor,
    cache: KVCache,
    batch: Batch,
    scale: float,
    window: int | None,
    causal: bool,
    anchored: bool,
) -> Tensor:
    if window is not None and window < 1:
        raise ValueError(f"a window must be at least 1, not {window}")
    kv_heads, page_tokens, head_dim = cache_shape(cache)
    rows, heads = len(queries), queries.shape[1] // head_dim
    result = queries.new_empty(rows, heads * head_dim)
    if not rows:
        return result
    group, (sequences, table_width) = heads // kv_heads, batch.page_table.shape
    tile_dim = triton.next_power_of_2(head_dim)
    tiling = _tiling(batch.most_rows * group, tile_dim, queries.dtype)
    tiles = rows * group // tiling.lines + sequences
    window = min(window or _NO_WINDOW, _NO_WINDOW)
    most_keys = min(table_width * page_tokens, window + batch.most_rows)
    splits = min(_ENOUGH_PROGRAMS // (tiles * kv_heads), most_keys // _LEAST_SPLIT_KEYS.value)
    splits = max(1, min(splits, MOST_SPLITS.value))

    log_sums = queries.new_empty(rows * heads * splits, dtype=torch.float32)
    parts = log_sums.new_empty(len(log_sums) if splits > 1 else 0, head_dim)
    launch(
        attention_kernel,
        (tiles, kv_heads, splits),
        *(queries, cache.keys, cache.values, result, parts, log_sums),
        *(batch.row_starts, batch.lengths, batch.page_table),
        *(queries.stride(0), cache.keys.stride(0), batch.page_table.stride(0), sequences, group),
        *(scale * math.log2(math.e), window, int(causal), int(anchored)),
        *(page_tokens, head_dim, tiling.lines, tiling.keys, tile_dim),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    if splits > 1:
        merge_splits(parts, log_sums, result, splits)
    return result


def merge_splits(parts: Tensor, log_sums: Tensor, result: Tensor, splits: int) -> None:
    """Takes contiguous `[lines * splits, head_dim]` and `[lines * splits]`. Weightless parts are not read."""
    lines, head_dim = log_sums.numel() // splits, parts.shape[-1]
    tile_dim = triton.next_power_of_2(head_dim)
    tile_lines = max(1, _MERGE_TILE // (tile_dim * MOST_SPLITS.value))
    launch(
        merge_splits_kernel,
        (triton.cdiv(lines, tile_lines),),
        *(parts, log_sums, result, lines, splits, head_dim, tile_lines, tile_dim),
        num_warps=4 if tile_dim <= 256 else 8,
    )


def _tiling(most_lines: int, tile_dim: int, dtype: torch.dtype) -> _Tiling:
    if dtype == torch.float32:  # three TF32 products for each, which takes many registers
        return _Tiling(16, 32, 4, 2)
    keys = 64 if tile_dim <= 128 else 32
    if most_lines <= 16:
        return _Tiling(16, keys, 4, 3)
    if tile_dim > 128:
        return _Tiling(64, keys, 8, 3)
    if most_lines <= 64:
        return _Tiling(64, keys, 4, 3)
    return _Tiling(128, keys, 8, 3)


class PagedAttention:
    """Implements `Ops.paged_attention`."""

    def plan(self, batch: Batch) -> Batch:
        return batch

    def run(
        self,
        queries: Tensor,
        cache: KVCache,
        plan: Batch,
        *,
        scale: float,
        window: int | None = None,
        causal: bool = True,
        anchored: bool = False,
    ) -> Tensor:
        return attention(queries, cache, plan, scale, window, causal, anchored)
