"""Chooses the entries that each row attends to."""

from torch import Tensor

from pdserve_api.layout import Component
from pdserve_kernels.interface import Blocks, RowCache
from pdserve_worker.models.deepseek.compressor import Compressor, store_entries
from pdserve_worker.models.deepseek.config import LayerPlan
from pdserve_worker.models.deepseek.state import Shared, formatted, ratio_state
from pdserve_worker.models.layers.context import ForwardContext
from pdserve_worker.models.layers.weights import Weights


class IndexKeys:
    """Caches the indexer's keys. V4 pools them with their own compressor, and V4.1 projects the entries."""

    def __init__(self, weights: Weights, shared: Shared, plan: LayerPlan) -> None:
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

    def pool(self, x: Tensor, context: ForwardContext) -> Tensor | None:
        """V4's keys, which need not wait for the entries."""
        return None if self._shared.config.is_v41 else self._compressor(x, context)

    def __call__(self, latents: Tensor, pooled: Tensor | None, context: ForwardContext) -> RowCache:
        if pooled is None:
            keys = self._ops.linear(latents, self._projection)
            return store_entries(self._ops, keys, self._keys, self._shared, context, self._norm)
        return store_entries(self._ops, pooled, self._keys, self._shared, context)


class Indexer:
    def __init__(self, weights: Weights, shared: Shared, plan: LayerPlan) -> None:
        config = shared.config
        self._ops = weights.ops
        self._shared = shared
        self._plan = plan
        self._query = weights.matrix(
            "wq_b", config.index_n_heads * config.index_head_dim, config.q_lora_rank, quantisable=True
        )
        self._head_weights = weights.matrix("weights_proj", config.index_n_heads, config.hidden_size)
        self._blocks = Blocks(config.candidate_block_size, config.candidate_topk_blocks)

    def head_weights(self, x: Tensor) -> Tensor:
        return self._ops.logits(x, self._head_weights)

    def queries(self, latents: Tensor, context: ForwardContext) -> Tensor:
        return self._ops.caches.rotate(
            self._ops.linear(latents, self._query),
            self._shared.compressed_rotary,
            context.own.batch.positions,
            width=self._shared.config.index_head_dim,
            row_format=self._shared.formats.index_keys,
        )

    def __call__(self, queries: Tensor, head_weights: Tensor, context: ForwardContext) -> None:
        """Leaves its choice in the ratio's state. The scores' constant scale would change no ranking."""
        plan, state = self._plan, ratio_state(context, self._plan.ratio)
        keys = state.index_keys
        assert keys is not None
        state.raw_indices, candidates = self._ops.indexer.index_topk(
            queries,
            head_weights,
            keys,
            context.own.batch,
            ratio=plan.ratio,
            topk=self._shared.config.index_topk,
            within=state.candidates if plan.uses_candidates else None,
            nominate=self._blocks if plan.nominates else None,
        )
        state.candidates = candidates or state.candidates
        state.selection = None
