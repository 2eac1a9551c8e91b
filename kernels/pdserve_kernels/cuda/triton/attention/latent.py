"""Launches multi-head latent attention."""

import math

import torch
import triton
from torch import Tensor

from pdserve_kernels.cuda.triton.attention import latent_hopper, latent_kernel, splits, spread_hopper
from pdserve_kernels.cuda.triton.attention.shared_rows_hopper import aligned
from pdserve_kernels.cuda.triton.launch import capability, has_large_shared_memory, launch
from pdserve_kernels.errors import KernelError
from pdserve_kernels.formats.rows import PlainRows
from pdserve_kernels.interface import Batch, RowCache

_WIDEST_LATENT, _WIDEST_TAIL = 512, 64  # the sums of a tile take half of all registers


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
        cached, result = cache.rows.view(stored.dtype), folded.new_empty(rows, heads * latent)
        scale *= math.log2(math.e)
        keys = plan.page_table.shape[1] * cached.shape[1] if chosen is None else chosen.shape[1]
        lines = 64 if has_large_shared_memory(folded.device) else 32
        tile_lines, tile_keys, stages = (16, 16, 1) if folded.dtype == torch.float32 else (lines, 32, 2)
        latest_start = tile_lines - math.gcd(heads, tile_lines) if chosen is None else 0  # of a row in a tile
        head_tiles = triton.cdiv(latest_start + heads, tile_lines)

        def start(
            kernel: object,
            own: slice,
            programs: int,
            parts: tuple[object, ...],
            *more: object,
            warps: int = 8,
        ) -> None:
            count = len(result[own])
            launch(
                kernel,
                (count * head_tiles, programs),
                *(folded[own], tails[own], cached, None if chosen is None else chosen[own], *parts),
                *(plan.positions[own], plan.row_sequences[own], plan.page_table),
                *(*folded.stride()[:2], *tails.stride()[:2], cached.stride(0), plan.page_table.stride(0)),
                *((0, 0) if chosen is None else (chosen.stride(0), chosen.shape[1])),
                *(count, heads, head_tiles, scale, cached.shape[1], *more),
                num_warps=warps,
                num_stages=stages,
            )

        is_bfloat16 = cached.dtype == folded.dtype == torch.bfloat16
        if (
            capability(folded.device) == 90
            and is_bfloat16
            and (latent, tail) == (_WIDEST_LATENT, _WIDEST_TAIL)
        ):
            kernel = latent_hopper.hopper_latent_attention_kernel
            folded, tails = aligned(folded), aligned(tails)
            if chosen is not None:
                if spread := spread_hopper.plan_spread(rows * head_tiles, keys, folded):
                    start(
                        latent_hopper.hopper_latent_scores_kernel, slice(None), spread.shares, spread, warps=4
                    )
                    spread_hopper.finish_spread(spread, result, scale)
                else:
                    start(kernel, slice(None), 1, (None, None, None, 0), result, warps=4)
                return result
            segments = splits.most_segments(keys, latent_hopper.LEAST_SEGMENT.value)
            tiles = max(
                min(rows, len(plan.lengths)) * triton.cdiv(heads, tile_lines), rows * heads // tile_lines
            )
            programs, parts = splits.share(tiles, rows * heads, segments, latent, folded)
            start(kernel, slice(None), programs, parts, result, warps=4)
            if programs > 1:
                splits.merge_splits(parts, result)
            return result

        segments = splits.most_segments(keys, latent_kernel.LEAST_SEGMENT.value)
        at_once = max(1, min(rows, splits.lines_that_fit(segments, latent) // heads))
        parts = splits.new_parts(at_once * heads, segments, latent, folded)
        sizes = (
            latent,
            tail,
            tile_lines,
            tile_keys,
            *(max(16, triton.next_power_of_2(width)) for width in (latent, tail)),
        )
        for first in range(0, rows, at_once):
            start(
                latent_kernel.latent_attention_kernel, slice(first, first + at_once), segments, parts, *sizes
            )
            splits.merge_splits(parts, result[first : first + at_once])
        return result
