"""Chooses the entries that each row attends to."""

from torch import Tensor, nn

from pdserve_api.layout import Component
from pdserve_kernels.interface.sparse_ops import Blocks, RowCache
from pdserve_worker.models.deepseek.compressor import Compressor, store_entries
from pdserve_worker.models.deepseek.config import LayerPlan
from pdserve_worker.models.deepseek.state import Pass, Shared, formatted
from pdserve_worker.models.layers.weights import Weights


class IndexKeys(nn.Module):
    """V4 pools its keys with a compressor of their own. V4.1 projects them from the layer's entries."""

    def __init__(self, weights: Weights, shared: Shared, plan: LayerPlan) -> None:
        super().__init__()
        config, width = shared.config, shared.config.index_head_dim
        self._ops = weights.ops
        self._shared = shared
        self._keys = formatted("index_keys", plan.index, width, shared.formats.index_keys, ratio=plan.ratio)
        self.components: tuple[Component, ...] = (self._keys,)
        if config.is_v41:
            self._projection = weights.matrix("wk", width, config.head_dim)
            self._norm = weights.norm("k_norm", width, config.rms_norm_eps)
        else:
            self._compressor = Compressor(weights.under("compressor"), shared, plan, width, "indexer_ring")
            self.components += self._compressor.components

    def forward(self, x: Tensor, latents: Tensor, step: Pass) -> RowCache:
        if self._shared.config.is_v41:
            keys = self._ops.linear(latents, self._projection)
            return store_entries(keys, self._keys, self._shared, step, self._norm)
        return store_entries(self._compressor(x, step), self._keys, self._shared, step)


class Indexer(nn.Module):
    def __init__(self, weights: Weights, shared: Shared, plan: LayerPlan) -> None:
        super().__init__()
        config = shared.config
        self._ops = weights.ops
        self._shared = shared
        self._plan = plan
        self._query = weights.packed("wq_b", config.index_n_heads * config.index_head_dim, config.q_lora_rank)
        self._head_weights = weights.matrix("weights_proj", config.index_n_heads, config.hidden_size)
        self._blocks = Blocks(config.candidate_block_size, config.candidate_topk_blocks)

    def forward(self, x: Tensor, query_latents: Tensor, step: Pass) -> None:
        """Leaves its choice in the ratio's state. The scores' constant scale would change no ranking."""
        sparse, plan, state = self._shared.sparse, self._plan, step.ratios[self._plan.ratio]
        keys = state.index_keys
        assert keys is not None
        queries = sparse.rotate(
            sparse.project(query_latents, self._query),
            self._shared.compressed_rotary,
            step.own.batch.positions,
            width=keys.width,
            row_format=keys.row_format,
        )
        state.raw_indices, candidates = sparse.index_topk(
            queries,
            self._ops.logits(x, self._head_weights),
            keys,
            step.own.batch,
            ratio=plan.ratio,
            topk=self._shared.config.index_topk,
            within=state.candidates if plan.uses_candidates else None,
            nominate=self._blocks if plan.nominates else None,
        )
        state.candidates = candidates or state.candidates
        state.selection = None
