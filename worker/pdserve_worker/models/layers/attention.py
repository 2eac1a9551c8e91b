"""Grouped-query attention over paged keys and values, as in Llama, Qwen and DSpark drafts."""

from dataclasses import dataclass

from torch import Tensor

from pdserve_api.layout import Component
from pdserve_kernels.interface import Batch, KVCache, Ops
from pdserve_worker.cache.pool import Pool
from pdserve_worker.distributed.group import widen
from pdserve_worker.models.layers.context import ForwardContext
from pdserve_worker.models.layers.decoder_config import DecoderConfig
from pdserve_worker.models.layers.stack import Sublayer
from pdserve_worker.models.layers.weights import Weights


@dataclass(frozen=True, kw_only=True)
class AttentionStyle:
    """The choices that `DecoderConfig` leaves to the family."""

    head_norms: bool
    qkv_bias: bool
    output_bias: bool
    causal: bool = True
    anchored_window: bool = False  # the window is that many rows of context, plus the whole block
    cache_prefix: str = ""


class GroupedQueryAttention(Sublayer):
    """Projects, caches and attends. TP ranks split the heads. A draft may bring its own `attention_ops`."""

    def __init__(
        self,
        weights: Weights,
        config: DecoderConfig,
        index: int,
        style: AttentionStyle,
        rotary: Tensor,
        attention_ops: Ops | None = None,
    ) -> None:
        hidden, width, eps = config.hidden_size, config.head_width, config.rms_norm_eps
        queries, keys = config.num_attention_heads * width, config.kv_heads * width
        projections = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        kv_heads = weights.mesh.kv_heads(config.kv_heads)
        own_queries = widen(weights.mesh.tensor.part(config.num_attention_heads, "attention heads"), width)
        own = {"q_proj": own_queries} | dict.fromkeys(("k_proj", "v_proj"), widen(kv_heads, width))
        self.components = tuple(
            Component(
                name=style.cache_prefix + name,
                layer=index,
                first_head=kv_heads.start,
                heads=len(kv_heads),
                width=width,
                row_format=weights.row_format,
            )
            for name in ("keys", "values")
        )
        self._ops = weights.ops
        self._attention = (attention_ops or weights.ops).paged_attention
        self._style = style
        self._rotary = rotary
        self._scale = float(width**-0.5)
        self._window = config.window(index)
        if self._window is not None and style.anchored_window:
            self._window += 1  # the ops count the anchor itself
        self._key_norm = weights.norm("k_norm", width, eps) if style.head_norms else None
        self._query_norm = weights.norm("q_norm", width, eps) if style.head_norms else None
        self._qkv = weights.stacked(projections, hidden, own)
        self._qkv_bias = weights.bias(projections, own) if style.qkv_bias else None
        self._output = weights.row_parallel("o_proj", hidden, queries, columns=own_queries)
        self._output_bias = weights.bias({"o_proj": hidden}) if style.output_bias else None

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        return self.add_to(None, x, context)

    def add_to(self, residual: Tensor | None, x: Tensor, context: ForwardContext) -> Tensor:
        ops, cache = self._ops, self._cache(context.pool)
        qkv = ops.linear(x, self._qkv, bias=self._qkv_bias)
        queries = ops.rope_and_cache(
            qkv, self._rotary, cache, context.batch, query_norm=self._query_norm, key_norm=self._key_norm
        )
        attended = self._attention.run(
            queries,
            cache,
            context.plan(self._attention),
            scale=self._scale,
            window=self._window,
            causal=self._style.causal,
            anchored=self._style.anchored_window,
        )
        return ops.linear(attended, self._output, bias=self._output_bias, residual=residual)

    def store(self, keys_and_values: Tensor, batch: Batch, pool: Pool) -> None:
        """Caches keys and values that were projected elsewhere, as a draft's context is."""
        self._ops.rope_and_cache(
            keys_and_values, self._rotary, self._cache(pool), batch, key_norm=self._key_norm
        )

    def _cache(self, pool: Pool) -> KVCache:
        return KVCache(*(pool[component] for component in self.components))
