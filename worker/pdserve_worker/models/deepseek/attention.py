"""One row for each token, which is key and value for all heads: recent ones raw, and older ones pooled."""

import functools

import torch
from torch import Tensor, nn

from pdserve_api.layout import Component
from pdserve_kernels.interface.ops import Norm
from pdserve_kernels.interface.sparse_ops import RowCache, Selection
from pdserve_worker.distributed.group import widen
from pdserve_worker.models.deepseek.compressor import Compressor, store_entries
from pdserve_worker.models.deepseek.config import LayerPlan
from pdserve_worker.models.deepseek.indexer import Indexer, IndexKeys
from pdserve_worker.models.deepseek.state import Pass, Shared, formatted
from pdserve_worker.models.layers.weights import Weights


class Attention(nn.Module):
    def __init__(self, weights: Weights, shared: Shared, plan: LayerPlan) -> None:
        super().__init__()
        config, formats = shared.config, shared.formats
        hidden, width, eps = config.hidden_size, config.head_dim, config.rms_norm_eps
        all_heads, all_groups = config.num_attention_heads * width, config.o_groups * config.o_lora_rank
        heads = weights.mesh.tensor.part(config.num_attention_heads, "attention heads")
        groups = weights.mesh.kv_heads(config.o_groups, "output groups")
        # The output is linear in the heads, so ranks that share a group can each take some of its columns.
        group_heads = config.num_attention_heads // config.o_groups
        in_group = range(group_heads)[heads.start % group_heads :][: len(heads)]
        latents = widen(groups, config.o_lora_rank)
        self._groups = len(groups)
        self._tensor_ranks = weights.mesh.tensor
        self._ops = weights.ops
        self._shared = shared
        self._plan = plan
        self._rotary = shared.compressed_rotary if plan.ratio else shared.window_rotary
        self._query_down = weights.packed("wq_a", config.q_lora_rank, hidden)
        self._query_norm = weights.norm("q_norm", config.q_lora_rank, eps)
        self._query_up = weights.packed("wq_b", all_heads, config.q_lora_rank, rows=widen(heads, width))
        self._head_norm = None if config.is_v41 else Norm(torch.ones(width, device=weights.ops.device), eps)
        self._row = weights.packed("wkv", width, hidden)
        self._row_norm = weights.norm("kv_norm", width, eps)
        self._sinks = weights.tensor("attn_sink", config.num_attention_heads, spread=1)[list(heads)]
        self._output_down = weights.packed(
            "wo_a", all_groups, group_heads * width, rows=latents, columns=widen(in_group, width)
        )
        self._output_up = weights.packed("wo_b", hidden, all_groups, columns=latents)

        name = "draft_window" if plan.is_draft else "window"
        self._window = formatted(name, plan.index, width, formats.window, window=config.sliding_window)
        self.components: tuple[Component, ...] = (self._window,)
        if plan.compresses:
            self._entries = formatted("entries", plan.index, width, formats.entries, ratio=plan.ratio)
            self._compressor = Compressor(weights.under("compressor"), shared, plan, width, "compressor_ring")
            self.components += (self._entries, *self._compressor.components)
        if plan.compresses and plan.indexes:
            self._index_keys = IndexKeys(weights.under("indexer"), shared, plan)
            self.components += self._index_keys.components
        if plan.indexes:
            self._indexer = Indexer(weights.under("indexer"), shared, plan)

    def forward(self, x: Tensor, step: Pass) -> Tensor:
        shared, plan, state = self._shared, self._plan, step.ratios[self._plan.ratio]
        sparse, ring = shared.sparse, step.cache(self._window)
        rotate = functools.partial(
            sparse.rotate, rotary=self._rotary, positions=step.own.batch.positions, width=ring.width
        )
        query_latents = self._ops.rms_norm(sparse.project(x, self._query_down), self._query_norm)
        every_x = step.own.gather(x)  # each rank writes every row's state
        if plan.compresses:
            latents = self._compressor(every_x, step)
            state.entries = store_entries(latents, self._entries, shared, step)
            state.index_keys = self._index_keys(every_x, latents, step) if plan.indexes else None
        if plan.indexes:
            self._indexer(x, query_latents, step)

        own = self._rows(every_x, step)
        attended = shared.attention.sparse_attention(
            rotate(sparse.project(query_latents, self._query_up), norm=self._head_norm),
            own,
            ring,
            state.entries,
            self._selection(ring, step),
            sinks=self._sinks,
            scale=ring.width**-0.5,
        )
        if not plan.is_block:
            sparse.write_ring(own, ring.rows, step.batch)
        # The rows are values too, so the output carries a rotation.
        attended = rotate(attended, inverse=True)
        grouped = sparse.project(attended, self._output_down, groups=self._groups)
        return self._tensor_ranks.sum(sparse.project(grouped, self._output_up))

    def remember(self, context: Tensor, step: Pass) -> None:
        """Fills a draft's window from the target's taps."""
        self._shared.sparse.write_ring(self._rows(context, step), step.view(self._window), step.batch)

    def _rows(self, x: Tensor, step: Pass) -> Tensor:
        return self._shared.sparse.rotate(
            self._shared.sparse.project(x, self._row),
            self._rotary,
            step.batch.positions,
            width=self._window.width,
            norm=self._row_norm,
            row_format=self._shared.formats.window,
        )

    def _selection(self, ring: RowCache, step: Pass) -> Selection:
        state = step.ratios[self._plan.ratio]
        if state.selection is None:
            state.selection = self._shared.sparse.combine_topk_swa_indices(
                state.raw_indices,
                step.own.batch.positions,
                step.own.batch.row_sequences,
                step.batch,
                ring=ring,
                window=self._window.window,
                compressed=state.entries,
                ratio=self._plan.ratio or 1,
                causal=not self._plan.is_block,
            )
        return state.selection
