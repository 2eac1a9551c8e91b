"""The pre-norm layer of grouped-query attention and SwiGLU that Llama, Qwen and DSpark drafts share."""

from dataclasses import dataclass

from torch import Tensor, nn

from pdserve_api.layout import Component
from pdserve_kernels.interface.ops import Batch, KVCache, Ops
from pdserve_worker.cache.pool import Pool
from pdserve_worker.distributed.group import widen
from pdserve_worker.models.layers.decoder_config import DecoderConfig
from pdserve_worker.models.layers.weights import Weights


@dataclass(frozen=True, kw_only=True)
class LayerStyle:
    head_norms: bool
    qkv_bias: bool
    output_bias: bool
    causal: bool = True
    anchored_window: bool = False  # the window is that many rows of context, plus the whole block
    cache_prefix: str = ""


class DecoderLayer(nn.Module):
    def __init__(
        self,
        weights: Weights,
        config: DecoderConfig,
        index: int,
        style: LayerStyle,
        attention_ops: Ops | None = None,
    ) -> None:
        super().__init__()
        hidden, width, eps = config.hidden_size, config.head_width, config.rms_norm_eps
        queries, keys = config.num_attention_heads * width, config.kv_heads * width
        projections = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        kv_heads, group = weights.mesh.kv_heads(config.kv_heads), weights.mesh.tensor
        own_queries = widen(group.part(config.num_attention_heads, "attention heads"), width)
        own = {"q_proj": own_queries} | dict.fromkeys(("k_proj", "v_proj"), widen(kv_heads, width))
        inner = group.part(config.intermediate_size, "columns in an MLP")
        attention, mlp = weights.under("self_attn"), weights.under("mlp")

        self.window = config.window(index)
        self.causal = style.causal
        self._anchored = style.anchored_window
        if self.window is not None and style.anchored_window:
            self.window += 1  # the ops count the anchor itself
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
        self.key_norm = attention.norm("k_norm", width, eps) if style.head_norms else None
        self._query_norm = attention.norm("q_norm", width, eps) if style.head_norms else None
        self._ops = weights.ops
        self._attention_ops = attention_ops or weights.ops
        self._scale = float(width**-0.5)
        self._attention_norm = weights.norm("input_layernorm", hidden, eps)
        self._qkv = attention.stacked(projections, hidden, own)
        self._qkv_bias = attention.bias(projections, own) if style.qkv_bias else None
        self._output = attention.summed("o_proj", hidden, queries, columns=own_queries)
        self._output_bias = attention.bias({"o_proj": hidden}) if style.output_bias else None
        self._mlp_norm = weights.norm("post_attention_layernorm", hidden, eps)
        self._gate_up = mlp.gated("gate_proj", "up_proj", config.intermediate_size, hidden, rows=inner)
        self._down = mlp.summed("down_proj", hidden, config.intermediate_size, columns=inner)

    def cache(self, pool: Pool) -> KVCache:
        return KVCache(*(pool[component] for component in self.components))

    def forward(self, x: Tensor, rotary: Tensor, batch: Batch, pool: Pool) -> Tensor:
        ops, cache = self._ops, self.cache(pool)
        qkv = ops.linear(ops.rms_norm(x, self._attention_norm), self._qkv, bias=self._qkv_bias)
        queries = ops.rope_and_cache(
            qkv, rotary, cache, batch, query_norm=self._query_norm, key_norm=self.key_norm
        )
        attended = self._attention_ops.attention(
            queries,
            cache,
            batch,
            scale=self._scale,
            window=self.window,
            causal=self.causal,
            anchored=self._anchored,
        )
        x = ops.linear(attended, self._output, bias=self._output_bias, residual=x)
        gated = ops.gated_linear(ops.rms_norm(x, self._mlp_norm), self._gate_up)
        return ops.linear(gated, self._down, residual=x)
