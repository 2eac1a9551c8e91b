"""Sparse attention's indexer: cheap scores choose the positions that each row attends to."""

import torch
from torch import Tensor, nn

from pdserve_kernels.interface.ops import Batch
from pdserve_kernels.interface.sparse_ops import RowCache
from pdserve_worker.cache.pool import Pool
from pdserve_worker.models.layers.weights import Weights
from pdserve_worker.models.mla.cache import TokenCache
from pdserve_worker.models.mla.shared import Shared

_KEY_NORM_EPS = 1e-6  # whatever the config says of the other norms


class Indexer(nn.Module):
    """Every TP rank runs all of it, so they choose alike without a word."""

    def __init__(self, weights: Weights, shared: Shared, layer: int, name: str) -> None:
        super().__init__()
        config = shared.config
        hidden, heads, width = config.hidden_size, config.index_n_heads, config.index_head_dim
        self._ops = weights.ops
        self._sparse = shared.sparse
        self._config = config
        self._rotary = shared.rotary
        self._query = weights.packed("wq_b", heads * width, config.q_lora_rank or hidden)
        self._key = weights.packed("wk", width, hidden)
        self._key_norm = weights.norm("k_norm", width, _KEY_NORM_EPS)
        self._key_bias = weights.bias({"k_norm": width})
        self._head_weights = weights.matrix("weights_proj", heads, hidden)
        self._cache = TokenCache(shared.sparse, name, layer, width, shared.index_format)
        self.component = self._cache.component

    def store_keys(self, x: Tensor, batch: Batch, pool: Pool) -> RowCache:
        keys = self._sparse.layer_norm(self._sparse.project(x, self._key), self._key_norm, self._key_bias)
        return self._cache.store(self._rotary_last(keys), self._rotary, batch, pool)

    def forward(self, x: Tensor, query_latents: Tensor, keys: RowCache, batch: Batch) -> Tensor:
        """`[rows, index_topk]`: ascending, then -1. The scores' constant scale would change no ranking."""
        sparse = self._sparse
        queries = self._rotary_last(sparse.project(query_latents, self._query))
        queries = sparse.rotate(
            queries, self._rotary, batch.positions, width=keys.width, row_format=keys.row_format
        )
        head_weights = self._ops.logits(x, self._head_weights)
        return sparse.index_topk(queries, head_weights, keys, batch, ratio=1, topk=self._config.index_topk)[0]

    def _rotary_last(self, x: Tensor) -> Tensor:
        """Checkpoints rotate a head's first values, and the ops its last. Scores do not see the order."""
        heads = torch.unflatten(x, 1, (-1, self._config.index_head_dim))
        return heads.roll(-self._config.qk_rope_head_dim, dims=2).flatten(1)
