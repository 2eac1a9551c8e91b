"""Sparse attention over a window of recent tokens, and pooled entries for older ones.

Each token has one row, which is key and value for all heads.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from pdserve_kernels.interface import Norm, Rotation, Selection
from pdserve_worker.distributed.group import widen
from pdserve_worker.models.deepseek.compressor import Compressor, store_entries
from pdserve_worker.models.deepseek.config import LayerPlan
from pdserve_worker.models.deepseek.indexer import Indexer, IndexKeys
from pdserve_worker.models.deepseek.state import Shared, formatted, ratio_state
from pdserve_worker.models.layers.context import ForwardContext
from pdserve_worker.models.layers.stack import Sublayer
from pdserve_worker.models.layers.weights import Weights


class Attention(Sublayer):
    """Fills this layer's caches, and attends to them. TP ranks split the heads."""

    def __init__(self, weights: Weights, shared: Shared, plan: LayerPlan) -> None:
        config, formats = shared.config, shared.formats
        hidden, width, eps = config.hidden_size, config.head_dim, config.rms_norm_eps
        all_heads, all_groups = config.num_attention_heads * width, config.o_groups * config.o_lora_rank
        heads = weights.mesh.tensor.part(config.num_attention_heads, "attention heads")
        groups = weights.mesh.kv_heads(config.o_groups, "output groups")
        # The output is linear in the heads, so ranks that share a group can each take some of its columns.
        group_heads = config.num_attention_heads // config.o_groups
        in_group = range(group_heads)[heads.start % group_heads :][: len(heads)]
        latents = widen(groups, config.o_lora_rank)
        self._ops = weights.ops
        self._shared = shared
        self._plan = plan
        self._rotary = shared.compressed_rotary if plan.ratio else shared.window_rotary
        self._query_down = weights.matrix("wq_a", config.q_lora_rank, hidden, quantisable=True)
        self._query_norm = weights.norm("q_norm", config.q_lora_rank, eps)
        self._query_up = weights.matrix(
            "wq_b", all_heads, config.q_lora_rank, rows=widen(heads, width), quantisable=True
        )
        self._head_norm = None if config.is_v41 else Norm(torch.ones(width, device=weights.ops.device), eps)
        self._row = weights.matrix("wkv", width, hidden, quantisable=True)
        self._row_norm = weights.norm("kv_norm", width, eps)
        self._sinks = weights.tensor("attn_sink", config.num_attention_heads, spread=1)[list(heads)]
        self._output_down = weights.matrix(
            "wo_a",
            all_groups,
            group_heads * width,
            rows=latents,
            columns=widen(in_group, width),
            groups=len(groups),
            quantisable=True,
        )
        self._output_up = weights.row_parallel("wo_b", hidden, all_groups, columns=latents)

        name = "draft_window" if plan.is_draft else "window"
        self._window = formatted(name, plan.index, width, formats.window, window=config.sliding_window)
        self.components = (self._window,)
        self.reach = None if plan.compresses else config.sliding_window
        if plan.compresses:
            self._entries = formatted("entries", plan.index, width, formats.entries, ratio=plan.ratio)
            self._compressor = Compressor(weights.under("compressor"), shared, plan, width, "compressor_ring")
            self.components += (self._entries, *self._compressor.components)
        if plan.compresses and plan.indexes:
            self._index_keys = IndexKeys(weights.under("indexer"), shared, plan)
            self.components += self._index_keys.components
        if plan.indexes:
            self._indexer = Indexer(weights.under("indexer"), shared, plan)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        ops, plan, state = self._ops, self._plan, ratio_state(context, self._plan.ratio)
        ring = context.cache(self._window)
        every_x = context.own.gather(x)  # each rank writes every row's state
        making_rows = ops.beside(self._rows, every_x, context)
        compressing = ops.beside(self._compress, every_x, context)
        weighing = ops.beside(self._indexer.head_weights, x) if plan.indexes else None
        latents = ops.rms_norm(ops.linear(x, self._query_down), self._query_norm)
        selecting = ops.beside(self._select, latents, weighing, compressing, context)
        queries = ops.linear(latents, self._query_up)
        selection, own = selecting(), making_rows()

        rotation = Rotation(self._rotary, context.own.batch.positions, self._head_norm)
        attended = self._shared.attention.run(
            queries,
            own,
            ring,
            state.entries,
            selection,
            sinks=self._sinks,
            scale=ring.width**-0.5,
            rotation=rotation,
        )
        writing = ops.beside(self._write_window, own, context)
        result = ops.linear(ops.linear(attended, self._output_down), self._output_up)
        writing()
        return result

    def store(self, x: Tensor, context: ForwardContext) -> None:
        """Fills a draft's window from the target's taps."""
        self._ops.caches.write_ring(self._rows(x, context), context.view(self._window), context.batch)

    def _compress(self, x: Tensor, context: ForwardContext) -> None:
        if not self._plan.compresses:
            return
        state = ratio_state(context, self._plan.ratio)
        pooling = self._ops.beside(self._index_keys.pool, x, context) if self._plan.indexes else None
        latents = self._compressor(x, context)
        storing = self._ops.beside(store_entries, self._ops, latents, self._entries, self._shared, context)
        state.index_keys = self._index_keys(latents, pooling(), context) if pooling else None
        state.entries = storing()

    def _write_window(self, rows: Tensor, context: ForwardContext) -> None:
        if not self._plan.is_block:
            self._ops.caches.write_ring(rows, context.view(self._window), context.batch)

    def _rows(self, x: Tensor, context: ForwardContext) -> Tensor:
        return self._ops.caches.rotate(
            self._ops.linear(x, self._row),
            self._rotary,
            context.batch.positions,
            width=self._window.width,
            norm=self._row_norm,
            row_format=self._shared.formats.window,
        )

    def _select(
        self,
        latents: Tensor,
        weighing: Callable[[], Tensor] | None,
        compressing: Callable[[], None],
        context: ForwardContext,
    ) -> Selection:
        queries = self._indexer.queries(latents, context) if weighing else None
        compressing()
        if weighing and queries is not None:
            self._indexer(queries, weighing(), context)
        state = ratio_state(context, self._plan.ratio)
        if state.selection is None:
            state.selection = self._shared.attention.plan(
                context.batch,
                state.raw_indices,
                context.own.batch.positions,
                context.own.batch.row_sequences,
                ring=context.cache(self._window),
                window=self._window.window,
                compressed=state.entries,
                ratio=self._plan.ratio or 1,
                causal=not self._plan.is_block,
            )
        return state.selection
