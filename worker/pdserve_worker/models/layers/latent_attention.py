"""Multi-head latent attention, always folded: keys and values are never expanded from their latents."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pdserve_kernels.formats import PackedMatrix, row_format
from pdserve_kernels.interface import Matrix, RowCache
from pdserve_worker.distributed.group import widen
from pdserve_worker.models.layers.context import ForwardContext
from pdserve_worker.models.layers.indexer import Indexer
from pdserve_worker.models.layers.stack import Sublayer
from pdserve_worker.models.layers.token_cache import TokenCache
from pdserve_worker.models.layers.weights import NO_FP8, Weights


@dataclass(frozen=True, kw_only=True)
class LatentShape:
    """The sizes of a latent attention layer."""

    hidden: int
    heads: int
    q_lora_rank: int | None  # None projects the queries in one go
    latent: int
    key: int  # a head's key values that come from the latent
    tail: int  # and those that all heads share, which carry the rotation
    value: int
    scale: float
    eps: float = 1e-6  # as in transformers, the two norms inside MLA ignore `rms_norm_eps`
    gated: bool = False  # `sigmoid(g_proj(x))` multiplies the heads' outputs


def no_rotation(positions: int, device: torch.device) -> Tensor:
    """A rotary table whose one angle is always zero."""
    return torch.tensor([1.0, 0.0], device=device).expand(positions, 2)


class LatentAttention(Sublayer):
    """Projects, caches and attends. TP ranks split the heads, and each keeps the whole cache.

    `name` is that of the cache's component. With `reuses_topk` it attends to the context's `topk_indices`,
    if there are any. An indexer always stores its keys, but chooses only if nothing is reused.
    """

    def __init__(
        self,
        weights: Weights,
        shape: LatentShape,
        rotary: Tensor,
        layer: int,
        *,
        name: str = "latents",
        indexer: Indexer | None = None,
        reuses_topk: bool = False,
    ) -> None:
        hidden, q_lora_rank, width = shape.hidden, shape.q_lora_rank, shape.key + shape.tail
        heads = weights.mesh.tensor.part(shape.heads, "attention heads")
        outputs, own_outputs = shape.heads * shape.value, widen(heads, shape.value)
        self._ops = weights.ops
        self._attention = weights.ops.latent_attention
        self._reuses_topk = reuses_topk
        self._shape = shape
        self._heads = len(heads)
        self._rotary = rotary
        self._indexer = indexer
        if q_lora_rank:
            self._query_down = weights.matrix("q_a_proj", q_lora_rank, hidden, quantisable=True)
            self._query_norm = weights.norm("q_a_layernorm", q_lora_rank, shape.eps)
        self._query_up = weights.matrix(
            "q_b_proj" if q_lora_rank else "q_proj",
            shape.heads * width,
            q_lora_rank or hidden,
            rows=widen(heads, width),
            quantisable=True,
        )
        self._row = weights.matrix("kv_a_proj_with_mqa", shape.latent + shape.tail, hidden, quantisable=True)
        self._latent_norm = weights.norm("kv_a_layernorm", shape.latent, shape.eps)
        self._key_fold, self._value_fold = _folds(weights, shape, heads)
        if shape.gated:
            self._gate = weights.matrix("g_proj", outputs, hidden, rows=own_outputs, quantisable=True)
        self._output = weights.row_parallel("o_proj", hidden, outputs, columns=own_outputs)
        self._cache = TokenCache(
            weights.ops, name, layer, shape.latent + shape.tail, row_format(weights.dtype)
        )
        self.components = (self._cache.component,)
        if indexer is not None:
            self.components += (indexer.component,)
        self.fill_caches = self._fill_caches

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        return self.add_to(None, x, context)

    def add_to(self, residual: Tensor | None, x: Tensor, context: ForwardContext) -> Tensor:
        """Leaves the positions that it attended to in the context. None stands for all."""
        ops, shape, batch, pool = self._ops, self._shape, context.batch, context.pool
        chosen = context.topk_indices if self._reuses_topk else None
        storing = ops.beside(self._store, x, context)
        indexing = self._indexer and ops.beside(self._indexer.store_keys, x, batch, pool)
        reduced = ops.rms_norm(ops.linear(x, self._query_down), self._query_norm) if shape.q_lora_rank else x
        choosing = None
        if self._indexer and indexing and chosen is None:
            choosing = ops.beside(self._indexer, x, reduced, indexing, batch)
        elif indexing:
            indexing()
        folded, query_tails = self._queries(reduced, context)
        gating = ops.beside(ops.linear, x, self._gate) if shape.gated else None

        cache, chosen = storing(), choosing() if choosing else chosen
        plan = context.plan(self._attention)
        mixed = self._attention.run(folded, query_tails, cache, plan, scale=shape.scale, chosen=chosen)
        values = ops.linear(mixed, self._value_fold)
        if gating:
            values = ops.sigmoid_gate(values, gating())
        context.topk_indices = chosen
        return ops.linear(values, self._output, residual=residual)

    def _fill_caches(self, x: Tensor, context: ForwardContext) -> None:
        self._store(x, context)
        if self._indexer:
            self._indexer.store_keys(x, context.batch, context.pool)

    def _store(self, x: Tensor, context: ForwardContext) -> RowCache:
        ops = self._ops
        latents, tails = ops.linear(x, self._row).tensor_split([self._shape.latent], dim=1)
        rows = ops.concat([ops.rms_norm(latents, self._latent_norm), tails])
        return self._cache.store(rows, self._rotary, context.batch, context.pool)

    def _queries(self, reduced: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        """Each head's part in the latent space, and its rotated tail."""
        ops, shape = self._ops, self._shape
        queries = ops.linear(reduced, self._query_up)
        folded = ops.linear(queries, self._key_fold)
        ops.caches.rotate_tails(queries, self._rotary, context.batch.positions, width=shape.key + shape.tail)
        return self._by_head(folded), self._by_head(queries)[:, :, shape.key :]

    def _by_head(self, x: Tensor) -> Tensor:
        return torch.unflatten(x, 1, (self._heads, -1))


def _folds(weights: Weights, shape: LatentShape, heads: range) -> tuple[Matrix, Matrix]:
    """Loads the matrices that take each head's query into the latent space, and its result out of it.

    They are unpacked, because a quantised block may straddle keys, values and heads. The first has zeros for
    a query's tail, so that it takes whole queries, and nothing copies their other part.
    """
    stored = replace(weights, fp8=NO_FP8).stored(
        "kv_b_proj", shape.heads * (shape.key + shape.value), shape.latent
    )
    own = stored.dequantise().view(shape.heads, -1, shape.latent)[heads.start : heads.stop]
    keys, values = own.tensor_split([shape.key], dim=1)
    key_fold, value_fold = (
        weights.ops.pack(
            PackedMatrix(part.flatten(0, 1).contiguous().to(getattr(torch, weights.dtype), copy=True)),
            groups=len(heads),
        )
        for part in (torch.nn.functional.pad(keys.mT, (0, shape.tail)), values)
    )
    return key_fold, value_fold
