"""Pools the tokens of a group into an entry, with a running softmax for each column."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdserve_kernels.cuda.triton.chain import let_next_start, wait_for_previous
from pdserve_kernels.cuda.triton.launch import launch
from pdserve_kernels.cuda.triton.rowwise import normalised
from pdserve_kernels.cuda.triton.tiles import BRIEF_WARPS
from pdserve_kernels.interface import Batch, Pooling

_TOKENS_AT_ONCE = tl.constexpr(8)


@triton.jit(
    do_not_specialize=[
        *("positions", "row_sequences", "row_starts", "request_slots", "ring_rows", "ratio", "groups")
    ]
)
def compress_kernel(
    projected,
    ring,
    gate_bias,
    weight,
    result,
    positions,
    row_sequences,
    row_starts,
    request_slots,
    projected_stride,
    slot_stride,
    ring_rows,
    ratio,
    groups,  # 2 with overlap
    width,
    eps,
    tile_width: tl.constexpr,
    chained: tl.constexpr,
):
    wait_for_previous(chained)
    let_next_start(chained)
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, tile_width)[None, :]
    position = tl.load(positions + row)
    if position % ratio != ratio - 1:
        tl.store(result + row * width + column, 0.0, column < width)
        return

    sequence, columns, tokens = tl.load(row_sequences + row), groups * width, groups * ratio
    history = ring + tl.load(request_slots + sequence).to(tl.int64) * slot_stride
    earlier_rows = row - tl.load(row_starts + sequence)
    peak = tl.full([1, tile_width], -float("inf"), tl.float32)
    total, pooled = tl.zeros_like(peak), tl.zeros_like(peak)
    for first in range(0, tl.minimum(tokens, position + 1), _TOKENS_AT_ONCE):
        back = first + tl.arange(0, _TOKENS_AT_ONCE)[:, None]
        inside = (back < tokens) & (back <= position) & (column < width)
        record = tl.where(
            back <= earlier_rows,
            projected + (row - back) * projected_stride,
            history + (position - back) % ring_rows * 2 * columns,
        )
        place = tl.where(back < ratio, columns - width, 0) + column  # this group gives the last half
        gates = tl.load(record + columns + place, inside, -float("inf"))
        if gate_bias is not None:
            gates += tl.load(gate_bias + (position - back) % ratio * columns + place, inside, 0.0)
        new_peak = tl.maximum(peak, tl.max(gates, 0)[None, :])
        shares, decay = tl.exp(gates - new_peak), tl.exp(peak - new_peak)
        pooled = pooled * decay + tl.sum(shares * tl.load(record + place, inside, 0.0), 0)[None, :]
        total = total * decay + tl.sum(shares, 0)[None, :]
        peak = new_peak
    pooled = tl.where(column < width, pooled / total, 0.0)
    entry = normalised(pooled, tl.load(weight + column, column < width, 0.0), eps, width)
    tl.store(result + row * width + column, entry, column < width)


@dataclass(frozen=True)
class Compressor:
    """The part of `Ops.caches` that pools tokens into entries."""

    activation_dtype: torch.dtype

    def compress(self, projected: Tensor, ring: Tensor, batch: Batch, pooling: Pooling) -> Tensor:
        norm, width = pooling.norm, len(pooling.norm.weight)
        result = projected.new_empty(len(projected), width, dtype=self.activation_dtype)
        launch(
            compress_kernel,
            (len(projected),),
            *(projected, ring, pooling.gate_bias, norm.weight, result),
            *(batch.positions, batch.row_sequences, batch.row_starts, batch.request_slots),
            *(projected.stride(0), ring.stride(0), ring.shape[1], pooling.ratio, 1 + pooling.overlap),
            *(width, float(norm.eps), triton.next_power_of_2(width)),
            num_warps=BRIEF_WARPS,
        )
        return result
