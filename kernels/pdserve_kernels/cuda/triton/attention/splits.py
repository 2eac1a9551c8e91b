"""Merges the parts of latent or sparse attention, whose contexts are split to fill the GPU."""

import triton
import triton.language as tl
from torch import Tensor

from pdserve_kernels.cuda.triton.launch import launch

MOST_SPLITS = tl.constexpr(32)
_MERGE_TILE = 4096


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
