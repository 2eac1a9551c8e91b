"""Attention over a residual's saved sums, with a running softmax so that each is read once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdserve_kernels.cuda.triton.chain import let_next_start, wait_for_previous
from pdserve_kernels.cuda.triton.launch import launch
from pdserve_kernels.cuda.triton.rowwise import normalised
from pdserve_kernels.cuda.triton.tiles import span, whole_rows
from pdserve_kernels.interface import Norm


@triton.jit(do_not_specialize=["rows", "count"])
def mix_depths_kernel(
    saved,
    current,
    query,
    weight,
    result,
    saved_stride,
    current_stride,
    rows,
    count,
    width,
    eps,
    tile_rows: tl.constexpr,
    tile_width: tl.constexpr,
    chained: tl.constexpr,
):
    wait_for_previous(chained)
    let_next_start(chained)
    row, column = span(0, tile_rows)[:, None], tl.arange(0, tile_width)[None, :]
    inside = (row < rows) & (column < width)
    queries = tl.load(query + column, column < width, 0.0)
    mixed = tl.load(current + row * current_stride + column, inside, 0.0).to(tl.float32)
    peak = tl.sum(normalised(mixed, queries, eps, width), 1)
    total = tl.full([tile_rows], 1.0, tl.float32)
    for depth in range(count):
        part = tl.load(saved + row * saved_stride + depth * width + column, inside, 0.0).to(tl.float32)
        logit = tl.sum(normalised(part, queries, eps, width), 1)
        new_peak = tl.maximum(peak, logit)
        share, decay = tl.exp(logit - new_peak), tl.exp(peak - new_peak)
        mixed = mixed * decay[:, None] + part * share[:, None]
        total, peak = total * decay + share, new_peak
    scales = tl.load(weight + column, column < width, 0.0)
    tl.store(result + row * width + column, normalised(mixed / total[:, None], scales, eps, width), inside)


class Depths:
    activation_dtype: torch.dtype

    def mix_depths(self, saved: Tensor, current: Tensor, query: Tensor, norm: Norm) -> Tensor:
        rows, width = current.shape
        result = current.new_empty(rows, width, dtype=self.activation_dtype)
        grid, tiles = whole_rows(rows, width)
        launch(
            mix_depths_kernel,
            grid,
            *(saved, current, query, norm.weight, result, saved.stride(0), current.stride(0)),
            *(rows, saved.shape[1] // width, width, float(norm.eps)),
            **tiles,
        )
        return result
