"""Multi-head latent attention, always folded: keys and values are never expanded from their latents."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from pdserve_api.layout import Component
from pdserve_kernels.formats import PackedMatrix, row_format
from pdserve_kernels.interface.ops import Batch
from pdserve_kernels.interface.sparse_ops import SparseOps
from pdserve_worker.cache.pool import Pool
from pdserve_worker.distributed.group import widen
from pdserve_worker.models.layers.weights import Weights
from pdserve_worker.models.mla.cache import TokenCache
from pdserve_worker.models.mla.indexer import Indexer


@dataclass(frozen=True, kw_only=True)
class LatentShape:
    hidden: int
    heads: int
    query_rank: int | None  # None projects the queries in one go
    latent: int
    key: int  # a head's key values that come from the latent
    tail: int  # and those that all heads share, which carry the rotation
    value: int
    eps: float
    scale: float
    gated: bool = False  # `sigmoid(g_proj(x))` multiplies the heads' outputs


def no_rotation(positions: int, device: torch.device) -> Tensor:
    """A rotary table whose one angle is always zero."""
    return torch.tensor([1.0, 0.0], device=device).expand(positions, 2)


class LatentAttention(nn.Module):
    """TP ranks split the heads, and each keeps the whole cache. `name` is that of the cache's component."""

    def __init__(
        self,
        weights: Weights,
        sparse: SparseOps,
        shape: LatentShape,
        rotary: Tensor,
        layer: int,
        *,
        name: str = "latents",
        indexer: Indexer | None = None,
    ) -> None:
        super().__init__()
        hidden, rank, width = shape.hidden, shape.query_rank, shape.key + shape.tail
        heads = weights.mesh.tensor.part(shape.heads, "attention heads")
        outputs, own_outputs = shape.heads * shape.value, widen(heads, shape.value)
        self._ops = weights.ops
        self._sparse = sparse
        self._tensor_ranks = weights.mesh.tensor
        self._shape = shape
        self._heads = len(heads)
        self._rotary = rotary
        self._indexer = indexer
        if rank:
            self._query_down = weights.packed("q_a_proj", rank, hidden)
            self._query_norm = weights.norm("q_a_layernorm", rank, shape.eps)
        self._query_up = weights.packed(
            "q_b_proj" if rank else "q_proj", shape.heads * width, rank or hidden, rows=widen(heads, width)
        )
        self._row = weights.packed("kv_a_proj_with_mqa", shape.latent + shape.tail, hidden)
        self._latent_norm = weights.norm("kv_a_layernorm", shape.latent, shape.eps)
        self._key_fold, self._value_fold = _folds(weights, shape, heads)
        if shape.gated:
            self._gate = weights.packed("g_proj", outputs, hidden, rows=own_outputs)
        self._output = weights.packed("o_proj", hidden, outputs, columns=own_outputs)
        self._cache = TokenCache(sparse, name, layer, shape.latent + shape.tail, row_format(weights.dtype))
        self.components: tuple[Component, ...] = (self._cache.component,)
        if indexer is not None:
            self.components += (indexer.component,)

    def forward(
        self, x: Tensor, batch: Batch, pool: Pool, chosen: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the output, and the positions that it attended to. None stands for all.

        An indexer always stores its keys, but chooses only if nothing is `chosen` yet.
        """
        ops, sparse, shape = self._ops, self._sparse, self._shape
        reduced = (
            ops.rms_norm(sparse.project(x, self._query_down), self._query_norm) if shape.query_rank else x
        )
        if self._indexer is not None:
            index_keys = self._indexer.store_keys(x, batch, pool)
            chosen = self._indexer(x, reduced, index_keys, batch) if chosen is None else chosen

        latents, tails = sparse.project(x, self._row).tensor_split([shape.latent], dim=1)
        rows = ops.concat([ops.rms_norm(latents, self._latent_norm), tails])
        cache = self._cache.store(rows, self._rotary, batch, pool)

        queries = sparse.project(reduced, self._query_up)
        queries = sparse.rotate(queries, self._rotary, batch.positions, width=shape.key + shape.tail)
        bodies, query_tails = self._by_head(queries).tensor_split([shape.key], dim=2)
        folded = self._by_head(sparse.project(bodies.flatten(1), self._key_fold, groups=self._heads))
        mixed = sparse.latent_attention(folded, query_tails, cache, batch, scale=shape.scale, chosen=chosen)
        values = sparse.project(mixed, self._value_fold, groups=self._heads)
        if shape.gated:
            values = sparse.sigmoid_gate(values, sparse.project(x, self._gate))
        return self._tensor_ranks.sum(sparse.project(values, self._output)), chosen

    def _by_head(self, x: Tensor) -> Tensor:
        return torch.unflatten(x, 1, (self._heads, -1))


def _folds(weights: Weights, shape: LatentShape, heads: range) -> tuple[PackedMatrix, PackedMatrix]:
    """What takes each head's query into the latent space, and its result out of it.

    They are unpacked, because a quantised block may straddle keys, values and heads.
    """
    stored = weights.packed("kv_b_proj", shape.heads * (shape.key + shape.value), shape.latent)
    own = stored.dequantise().view(shape.heads, -1, shape.latent)[heads.start : heads.stop]
    keys, values = own.tensor_split([shape.key], dim=1)
    key_fold, value_fold = (
        PackedMatrix(part.flatten(0, 1).contiguous().to(getattr(torch, weights.dtype), copy=True))
        for part in (keys.mT, values)
    )
    return key_fold, value_fold
