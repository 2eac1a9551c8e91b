"""Paged attention: plans a step's work, and launches the kernels that suit the GPU and the cache."""

import math
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from pdserve_kernels.cuda.triton.attention.paged_hopper import hopper_attention_kernel
from pdserve_kernels.cuda.triton.attention.paged_kernels import attention_kernel, merge_segments_kernel
from pdserve_kernels.cuda.triton.attention.rope_and_cache import cache_shape
from pdserve_kernels.cuda.triton.attention.work import Work, list_work
from pdserve_kernels.cuda.triton.e4m3 import as_argument
from pdserve_kernels.cuda.triton.launch import capability, has_large_shared_memory, launch, multiprocessors
from pdserve_kernels.interface import Batch, KVCache

_NO_WINDOW = 2**30
_MERGED_HEADS = 4  # by one program
_MERGERS = 8  # on one multiprocessor


class _Tiling(NamedTuple):
    lines: int
    keys: int  # decides the bits, so it is the same for short and long sequences
    warps: int
    stages: int
    resident: int  # programs on one multiprocessor
    registers: int | None = None


_HOPPER_SHORT, _HOPPER_LONG = _Tiling(64, 64, 4, 2, 2, 128), _Tiling(128, 64, 4, 4, 1)
_HOPPER_HALF = _Tiling(32, 64, 4, 3, 2, 128)
_HOPPER_WIDE = _Tiling(64, 32, 4, 4, 1)  # heads of 256 take all registers
_RING = _Tiling(16, 64, 4, 3, 4, 128)  # its addresses take registers, so more lines would halve the programs


class Plan:
    """A step's batch, and its work for each shape of heads, which the first layer of that shape lists."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self._work: dict[tuple[int, ...], Work] = {}

    def work(self, *shape: int) -> Work:
        if shape not in self._work:
            self._work[shape] = list_work(self.batch, *shape)
        return self._work[shape]


class PagedAttention:
    """Implements `Ops.paged_attention`."""

    def plan(self, batch: Batch) -> Plan:
        return Plan(batch)

    def run(
        self,
        queries: Tensor,
        cache: KVCache,
        plan: Plan,
        *,
        scale: float,
        window: int | None = None,
        causal: bool = True,
        anchored: bool = False,
        sinks: Tensor | None = None,
        staged: KVCache | None = None,
    ) -> Tensor:
        if window is not None and window < 1:
            raise ValueError(f"a window must be at least 1, not {window}")
        kv_heads, page_tokens, head_dim = cache_shape(cache)
        rows, heads = len(queries), queries.shape[1] // head_dim
        result = queries.new_empty(rows, heads * head_dim)
        if not rows:
            return result
        window = min(window or _NO_WINDOW, _NO_WINDOW)
        on_hopper = staged is None and _suits_hopper(queries, cache)
        group, processors = heads // kv_heads, multiprocessors(queries.device)
        most_lines = plan.batch.most_rows * group
        general = _tiling(queries, head_dim, is_ring=staged is not None)
        short, long = _hopper_tilings(cache, most_lines) if on_hopper else (general, general)
        shape = (kv_heads, group, head_dim, cache.table_tokens or page_tokens)
        work = plan.work(*shape, short.lines, long.lines, window, short.resident * processors)
        part_sums = queries.new_empty(work.most_parts * heads, work.most_segments, 2, dtype=torch.float32)
        parts = part_sums.new_empty(*part_sums.shape[:2], head_dim)
        table = plan.batch.page_table if staged is None else plan.batch.request_slots
        shared = {
            "queries": queries,
            "values": as_argument(cache.values),
            "result": result,
            "sinks": sinks,
            "page_table": table,
            "parts": parts,
            "part_sums": part_sums,
            "most_segments": work.most_segments,
            "query_stride": queries.stride(0),
            "table_stride": table.stride(0),
            "scale": scale * math.log2(math.e),
            "window": window,
            "causal": int(causal),
            "anchored": int(anchored),
            "spacing": work.spacing,
            "kv_heads": kv_heads,
            "group": group,
            "page_tokens": page_tokens,
        }
        for items, tiling in ((work.long_items, long), (work.short_items, short)):
            launch(
                hopper_attention_kernel if on_hopper else attention_kernel,
                (min((len(items) - 1) * kv_heads, tiling.resident * processors),),
                **shared,
                **_hopper_arguments(cache, tiling) if on_hopper else _arguments(cache, staged, tiling),
                items=items,
                tile_lines=tiling.lines,
                num_warps=tiling.warps,
                maxnreg=tiling.registers,
            )
        launch(
            merge_segments_kernel,
            (min(work.most_parts * triton.cdiv(heads, _MERGED_HEADS), _MERGERS * processors),),
            *(parts, part_sums, result, work.merges, sinks, work.most_segments),
            *(heads, head_dim, _MERGED_HEADS, triton.next_power_of_2(head_dim)),
        )
        return result


def _suits_hopper(queries: Tensor, cache: KVCache) -> bool:
    """Depends on nothing that changes between steps, so a model always takes the same kernel."""
    _, _, page_tokens, head_dim = cache.keys.shape
    return (
        capability(queries.device) == 90
        and queries.dtype != torch.float32
        and cache.keys.dtype in (queries.dtype, torch.float8_e4m3fn)
        and head_dim in ((64, 128) if cache.keys.itemsize == 1 else (64, 128, 256))
        and page_tokens % _HOPPER_LONG.keys == 0
        and cache.keys.stride(0) % head_dim == 0
    )


def _hopper_tilings(cache: KVCache, most_lines: int) -> tuple[_Tiling, _Tiling]:
    if cache.keys.shape[3] == 256:
        return _HOPPER_WIDE, _HOPPER_WIDE
    short = _HOPPER_HALF if most_lines <= _HOPPER_HALF.lines else _HOPPER_SHORT
    return short._replace(stages=short.stages + (cache.keys.itemsize == 1)), _HOPPER_LONG


def _hopper_arguments(cache: KVCache, tiling: _Tiling) -> dict[str, Any]:
    """The copy engine sees the pool as rows of one head, with other layers' rows between the pages."""
    pages, kv_heads, page_tokens, head_dim = cache.keys.shape
    page_rows = cache.keys.stride(0) // head_dim
    shape = [(pages - 1) * page_rows + kv_heads * page_tokens, head_dim]
    layout = NVMMASharedLayout(min(128, head_dim * cache.keys.itemsize), 8 * cache.keys.itemsize)
    key_tiles, value_tiles = (
        TensorDescriptor(pool, shape, [head_dim, 1], [tiling.keys, head_dim], layout)
        for pool in (cache.keys, cache.values)
    )
    return {
        "key_tiles": key_tiles,
        "value_tiles": value_tiles,
        "page_rows": page_rows,
        "stages": tiling.stages,
    }


def _arguments(cache: KVCache, staged: KVCache | None, tiling: _Tiling) -> dict[str, Any]:
    head_dim = cache.keys.shape[3]
    return {
        "keys": as_argument(cache.keys),
        "staged_keys": staged and staged.keys,
        "staged_values": staged and staged.values,
        "page_stride": cache.keys.stride(0),
        "head_dim": head_dim,
        "tile_keys": tiling.keys,
        "tile_dim": triton.next_power_of_2(head_dim),
        "num_stages": tiling.stages,
    }


def _tiling(queries: Tensor, head_dim: int, *, is_ring: bool) -> _Tiling:
    """One for short and long sequences alike: with other lines, warps add a softmax in another order."""
    if head_dim > 256:
        return _Tiling(16, 16, 8, 2, 1) if queries.dtype == torch.float32 else _Tiling(16, 32, 8, 3, 1)
    if queries.dtype == torch.float32:  # three TF32 products for each, which takes many registers
        return _Tiling(16, 32, 4, 2, 2)
    if head_dim <= 64:
        return _RING if is_ring else _Tiling(32, 64, 4, 3, 4)
    stages = 5 if has_large_shared_memory(queries.device) else 3
    return _Tiling(32, 64, 4, stages, 2) if head_dim <= 128 else _Tiling(16, 32, 4, stages, 2)
