"""Sparse attention's indexer: cheap scores choose the positions that each row attends to."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from pdserve_kernels.formats import RowFormat
from pdserve_kernels.interface import Batch, RowCache
from pdserve_worker.cache.pool import Pool
from pdserve_worker.models.layers.token_cache import TokenCache
from pdserve_worker.models.layers.weights import Weights

_KEY_NORM_EPS = 1e-6  # whatever the config says of the other norms


@dataclass(frozen=True, kw_only=True)
class IndexerShape:
    """The sizes of an indexer."""

    hidden: int
    q_lora_rank: int | None  # None projects the queries from the hidden state
    heads: int
    width: int  # of a head
    rotated: int  # values in a head
    in_halves: bool  # a rotated pair has one value in each half, not two neighbours
    topk: int
    row_format: RowFormat  # of its keys and queries


class Indexer:
    """Caches keys, and picks each row's best positions. Every TP rank runs all of it, so all choose alike."""

    def __init__(self, weights: Weights, shape: IndexerShape, rotary: Tensor, layer: int, name: str) -> None:
        hidden, heads, width = shape.hidden, shape.heads, shape.width
        self._ops = weights.ops
        self._shape = shape
        self._rotary = rotary
        self._query = weights.matrix("wq_b", heads * width, shape.q_lora_rank or hidden, quantisable=True)
        self._key = weights.matrix("wk", width, hidden, quantisable=True)
        self._key_norm = weights.norm("k_norm", width, _KEY_NORM_EPS)
        self._key_bias = weights.bias({"k_norm": width})
        self._head_weights = weights.matrix("weights_proj", heads, hidden)
        self._cache = TokenCache(weights.ops, name, layer, width, shape.row_format)
        self.component = self._cache.component

    def store_keys(self, x: Tensor, batch: Batch, pool: Pool) -> RowCache:
        keys = self._ops.layer_norm(self._ops.linear(x, self._key), self._key_norm, self._key_bias)
        return self._cache.store(self._rotary_last(keys), self._rotary, batch, pool)

    def __call__(
        self, x: Tensor, query_latents: Tensor, storing: Callable[[], RowCache], batch: Batch
    ) -> Tensor:
        """`[rows, topk]`: ascending, then -1. The scores' constant scale would change no ranking."""
        ops, shape = self._ops, self._shape
        weighing = ops.beside(ops.logits, x, self._head_weights)
        queries = self._rotary_last(ops.linear(query_latents, self._query))
        queries = ops.caches.rotate(
            queries, self._rotary, batch.positions, width=shape.width, row_format=shape.row_format
        )
        return ops.indexer.index_topk(queries, weighing(), storing(), batch, ratio=1, topk=shape.topk)[0]

    def _rotary_last(self, x: Tensor) -> Tensor:
        """Checkpoints rotate a head's first values, and the ops its last. Scores do not see the order."""
        heads = torch.unflatten(x, 1, (-1, self._shape.width))
        if self._shape.in_halves:
            turned, rest = heads.tensor_split([self._shape.rotated], dim=2)
            return torch.cat([rest, torch.stack(turned.chunk(2, dim=2), dim=3).flatten(2)], dim=2).flatten(1)
        return heads.roll(-self._shape.rotated, dims=2).flatten(1)
