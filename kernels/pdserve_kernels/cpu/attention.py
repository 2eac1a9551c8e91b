"""Paged attention in C. It lists the fields of its struct in csrc/commands.h, in order."""

import torch
from torch import Tensor

from pdserve_kernels.cpu import commands
from pdserve_kernels.cpu.commands import Opcode
from pdserve_kernels.cpu.runner import Runner
from pdserve_kernels.interface import Batch, KVCache


class PagedAttention:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner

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
        sinks: Tensor | None = None,
        staged: KVCache | None = None,
    ) -> Tensor:
        if window is not None and window < 1:
            raise ValueError(f"a window must be at least 1, not {window}")
        cache_fields = commands.cache(cache)
        _, kv_heads, _, head_dim = cache.keys.shape
        count, heads = queries.shape[0], queries.shape[1] // (kv_heads * head_dim) * kv_heads
        table = plan.page_table if staged is None else plan.request_slots[:, None]
        sequences, table_width = table.shape
        out = self._runner.empty(count, heads * head_dim)
        self._runner.run(
            Opcode.ATTENTION,
            *(out, heads * head_dim),
            *commands.rows(queries, count, heads * head_dim),
            commands.vector(plan.row_starts, sequences + 1, torch.int32),
            commands.vector(plan.lengths, sequences, torch.int32),
            *commands.rows(table, sequences, table_width, torch.int32),
            *(table_width, sequences, count, heads),
            *cache_fields,
            *(float(scale), window or 0, causal, anchored),
            commands.vector(sinks, heads, torch.float32),
            *commands.staged(staged, cache, count),
        )
        return out
