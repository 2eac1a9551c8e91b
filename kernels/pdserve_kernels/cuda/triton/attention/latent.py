"""Multi-head latent attention.

A *line* is one head of one row. Lines form the rows of the products, and share each cached row, which is
read once to be both key and value. Where a rank has few heads, neighbouring rows of a sequence fill the
tile, unless each has chosen its own positions. A small batch splits each context, as dense attention does.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdserve_kernels.cuda.triton.attention.splits import MOST_SPLITS, merge_splits
from pdserve_kernels.cuda.triton.launch import launch
from pdserve_kernels.cuda.triton.tiles import splits_for
from pdserve_kernels.errors import KernelError
from pdserve_kernels.formats.rows import PlainRows
from pdserve_kernels.interface import Batch, RowCache

_LEAST_SPLIT_KEYS = tl.constexpr(128)
_CHOICES_AT_ONCE = tl.constexpr(1024)
_WIDEST_LATENT, _WIDEST_TAIL = 512, 64  # the sums of a tile take half of all registers


@triton.jit
def _end_of_choices(choices, count):
    """A short context fills few of a row's choices, and then need not pay for the rest."""
    ends = tl.zeros([_CHOICES_AT_ONCE], tl.int32)
    for first in range(0, count, _CHOICES_AT_ONCE):
        place = first + tl.arange(0, _CHOICES_AT_ONCE)
        ends = tl.where(tl.load(choices + place, place < count, -1) >= 0, place + 1, ends)
    return tl.max(ends)


@triton.jit(
    do_not_specialize=[
        *("chosen", "positions", "row_sequences", "page_table", "table_stride", "chosen_stride"),
        *("choices", "rows", "heads", "tile_rows"),
    ]
)
def latent_attention_kernel(
    folded,
    tails,
    cache,
    chosen,
    result,
    parts,  # float32 [rows * heads, splits, latent]
    log_sums,  # float32 [rows * heads, splits]
    positions,
    row_sequences,
    page_table,
    folded_stride,
    folded_head_stride,
    tail_stride,
    tail_head_stride,
    page_stride,
    table_stride,
    chosen_stride,
    choices,
    rows,
    heads,
    tile_rows,  # how many rows may share a tile
    scale,  # includes log2(e)
    page_rows: tl.constexpr,
    latent: tl.constexpr,
    tail: tl.constexpr,
    tile_lines: tl.constexpr,
    tile_keys: tl.constexpr,
    tile_latent: tl.constexpr,
    tile_tail: tl.constexpr,
):
    # A chunk's last rows have the most keys, so they start first. Of rows that share a tile, the first works.
    program, head_tiles = tl.num_programs(0) - 1 - tl.program_id(0), tl.cdiv(heads, tile_lines)
    leader, split, splits = program // head_tiles, tl.program_id(1), tl.num_programs(1)
    sequence = tl.load(row_sequences + leader)
    if tl.load(row_sequences + leader - 1, leader % tile_rows != 0, -1) == sequence:
        return
    lane = tl.arange(0, tile_lines)
    line = program % head_tiles * tile_lines + lane
    row, head = (leader + line // heads).to(tl.int64), (line % heads).to(tl.int64)
    in_tile = row < tl.minimum(rows, (leader // tile_rows + 1) * tile_rows)
    is_own = tl.load(row_sequences + row, in_tile, -1) == sequence
    is_line = lane < tl.min(tl.where(is_own, tile_lines, lane))
    position = tl.load(positions + row, is_line, -1)
    last = tl.max(position)

    length = last + 1
    if chosen is not None:
        chosen += leader.to(tl.int64) * chosen_stride
        length = _end_of_choices(chosen, choices)
    share = tl.cdiv(length, splits * _LEAST_SPLIT_KEYS) * _LEAST_SPLIT_KEYS
    start, stop = split * share, tl.minimum((split + 1) * share, length)
    part = (leader.to(tl.int64) * heads + line) * splits + split
    if (start >= stop) & (split > 0):
        tl.store(log_sums + part, -float("inf"), is_line)
        return

    column, tail_column = tl.arange(0, tile_latent)[None, :], tl.arange(0, tile_tail)[None, :]
    inside = is_line[:, None] & (column < latent)
    query = tl.load(folded + (row * folded_stride + head * folded_head_stride)[:, None] + column, inside, 0.0)
    tails += (row * tail_stride + head * tail_head_stride)[:, None] + tail_column
    query_tail = tl.load(tails, is_line[:, None] & (tail_column < tail), 0.0)
    pages = page_table + sequence.to(tl.int64) * table_stride
    peak = tl.full([tile_lines], -1e30, tl.float32)  # finite, so a line that sees no key makes no NaN
    total = tl.zeros([tile_lines], tl.float32)
    mixed = tl.zeros([tile_lines, tile_latent], tl.float32)
    for first in tl.range(start, stop, tile_keys, disable_licm=True):
        key = first + tl.arange(0, tile_keys)
        is_key = key < stop
        if chosen is not None:
            key = tl.load(chosen + key, is_key, -1)
            is_key = (key >= 0) & (key <= last)
        page = tl.load(pages + key // page_rows, is_key, 0).to(tl.int64)
        cached = (cache + page * page_stride + key % page_rows * (latent + tail))[:, None]
        values = tl.load(cached + column, is_key[:, None] & (column < latent), 0.0).to(query.dtype)
        key_tails = tl.load(cached + latent + tail_column, is_key[:, None] & (tail_column < tail), 0.0)
        scores = tl.dot(query_tail, tl.trans(key_tails.to(query.dtype)), input_precision="tf32x3")
        scores = tl.dot(query, tl.trans(values), scores, input_precision="tf32x3") * scale
        # A split ends with a tile or with the last row's keys, so no position lies beyond `stop` in its tile.
        is_seen = key[None, :] <= position[:, None] if chosen is None else is_key[None, :]
        scores = tl.where(is_seen, scores, -float("inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        mixed = tl.dot(weights.to(query.dtype), values, mixed * decay[:, None], input_precision="tf32x3")
        peak, total = new_peak, total * decay + tl.sum(weights, 1)

    total = tl.where(total == 0, 1.0, total)
    mixed *= (1 / total)[:, None]
    if splits == 1:
        tl.store(result + part[:, None] * latent + column, mixed, inside)
    else:
        tl.store(parts + part[:, None] * latent + column, mixed, inside)
        tl.store(log_sums + part, peak + tl.log2(total), is_line)


class LatentAttention:
    """Implements `Ops.latent_attention`."""

    def plan(self, batch: Batch) -> Batch:
        return batch

    def run(
        self,
        folded: Tensor,
        tails: Tensor,
        cache: RowCache,
        plan: Batch,
        *,
        scale: float,
        chosen: Tensor | None = None,
    ) -> Tensor:
        (rows, heads, latent), tail, stored = folded.shape, tails.shape[2], cache.row_format
        if latent > _WIDEST_LATENT or tail > _WIDEST_TAIL or not isinstance(stored, PlainRows):
            raise KernelError(
                f"triton's latent attention takes unquantised rows of up to {_WIDEST_LATENT} + "
                f"{_WIDEST_TAIL} values, not {latent} + {tail} in {stored.name}: "
                "set PDSERVE_KERNELS=reference"
            )
        cached, (sequences, table_width) = cache.rows.view(stored.dtype), plan.page_table.shape
        tile_lines, tile_keys, stages = (16, 16, 1) if folded.dtype == torch.float32 else (64, 32, 2)
        tile_rows = max(1, tile_lines // heads) if chosen is None else 1
        head_tiles = triton.cdiv(heads, tile_lines)
        most_keys = table_width * cached.shape[1] if chosen is None else chosen.shape[1]
        most_splits = min(MOST_SPLITS.value, most_keys // _LEAST_SPLIT_KEYS.value)
        splits = splits_for(max(sequences, rows // tile_rows) * head_tiles, most_splits, resident=1)
        result = folded.new_empty(rows, heads * latent)
        log_sums = folded.new_empty(rows * heads * splits, dtype=torch.float32)
        parts = log_sums.new_empty(len(log_sums) if splits > 1 else 0, latent)
        launch(
            latent_attention_kernel,
            (rows * head_tiles, splits),
            *(folded, tails, cached, chosen, result, parts, log_sums),
            *(plan.positions, plan.row_sequences, plan.page_table),
            *(*folded.stride()[:2], *tails.stride()[:2], cached.stride(0), plan.page_table.stride(0)),
            *((0, 0) if chosen is None else (chosen.stride(0), chosen.shape[1])),
            *(rows, heads, tile_rows, scale * math.log2(math.e), cached.shape[1], latent, tail),
            *(tile_lines, tile_keys, *(max(16, triton.next_power_of_2(width)) for width in (latent, tail))),
            num_warps=8,
            num_stages=stages,
        )
        if splits > 1:
            merge_splits(parts, log_sums, result, splits)
        return result
