"""Attention over gathered rows. A query's heads form the rows of the products, and share each decoded row."""

import math

import torch
import triton
from torch import Tensor

from pdserve_kernels.cuda.triton.attention.caches import Caches
from pdserve_kernels.cuda.triton.attention.selection import Selector
from pdserve_kernels.cuda.triton.attention.shared_rows_hopper import KEYS, LINES, WIDTH, aligned
from pdserve_kernels.cuda.triton.attention.sparse_hopper import (
    RUN,
    TAIL,
    hopper_sparse_attention_kernel,
    hopper_sparse_scores_kernel,
)
from pdserve_kernels.cuda.triton.attention.sparse_kernel import sparse_attention_kernel
from pdserve_kernels.cuda.triton.attention.spread_hopper import TURNED, finish_spread, plan_spread
from pdserve_kernels.cuda.triton.formats import RowLayout, row_layout
from pdserve_kernels.cuda.triton.launch import capability, has_large_shared_memory, launch, multiprocessors
from pdserve_kernels.interface import Rotation, RowCache, Selection

_TILE_KEYS = 32  # with fewer, Triton's product with 4-bit rows counts each key twice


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
        rotation: Rotation | None = None,
    ) -> Tensor:
        rows, heads, width, addresses = len(queries), len(sinks), ring.width, selection.addresses
        pages, (slots, ring_rows, _) = compressed or ring, ring.rows.shape
        layouts = [row_layout(cache.row_format, width) for cache in (ring, pages)]
        result, scale = queries.new_empty(rows, heads * width), scale * math.log2(math.e)
        is_hopper = (
            capability(queries.device) == 90
            and queries.dtype == torch.bfloat16
            and all(map(_suits_hopper, layouts))
        )
        tiles, caches = rows * triton.cdiv(heads, LINES.value), Caches(queries.dtype)
        spread = plan_spread(tiles, addresses.shape[1] + KEYS.value, queries) if is_hopper else None
        back = (
            rotation
            if spread and rotation and rotation.rotary.stride(0) == rotation.rotary.shape[1] == TURNED.value
            else None
        )
        forth = back if back and not back.norm else None  # the spread kernels rotate these themselves
        if rotation and rotation.norm:
            queries = caches.rotate(
                queries, rotation.rotary, rotation.positions, width=width, norm=rotation.norm
            )
        elif rotation and not forth:
            caches.rotate_tails(queries, rotation.rotary, rotation.positions, width=width)
        queries = aligned(queries) if is_hopper else queries
        arguments = (
            *(queries, own.contiguous(), ring.rows, compressed and compressed.rows),
            *(addresses, selection.topk_lengths, selection.lengths, sinks, result),
            *(queries.stride(0), ring.rows.stride(0), pages.rows.stride(0), addresses.stride(0)),
            *(len(own), ring_rows, len(own) + slots * ring_rows, pages.rows.shape[1], heads, scale, *layouts),
        )
        if spread:
            turning = (forth and forth.rotary, forth and forth.positions)
            launch(hopper_sparse_scores_kernel, (tiles, spread.shares), *arguments, *spread, *turning)
            finish_spread(spread, result, scale, sinks, back)
        elif is_hopper:
            programs = min(tiles, multiprocessors(queries.device))
            launch(hopper_sparse_attention_kernel, (programs,), *arguments, tiles)
        else:
            # Even for fewer heads a full tile is cheaper: with a lower one, Triton decodes each row thrice.
            fits = queries.dtype != torch.float32 and has_large_shared_memory(queries.device)
            tile_heads, stages = (64, 2) if fits else (16, 1)
            launch(
                sparse_attention_kernel,
                (rows * triton.cdiv(heads, tile_heads),),
                *arguments,
                tile_heads,
                _TILE_KEYS,
                num_stages=stages,
                num_warps=8,
            )
        if rotation and not back:
            caches.rotate_tails(result, rotation.rotary, rotation.positions, width=width, inverse=True)
        return result


def _suits_hopper(layout: RowLayout) -> bool:
    has_whole_runs = layout.group % RUN.value == 0 and layout.tail in (0, TAIL.value)
    return layout.width == WIDTH.value and layout.element != "float32" and has_whole_runs
