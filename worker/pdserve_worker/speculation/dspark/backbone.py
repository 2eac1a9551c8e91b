"""The draft's transformer. Its context KV comes from the target's taps, not from its own layers."""

import torch
from torch import Tensor

from pdserve_api.attention_backends import Capability, device_capability
from pdserve_kernels.interface import Batch, Matrix, Ops
from pdserve_worker.cache.pool import Pool
from pdserve_worker.distributed.group import widen
from pdserve_worker.models.layers.attention import AttentionStyle, GroupedQueryAttention
from pdserve_worker.models.layers.context import ForwardContext
from pdserve_worker.models.layers.mlp import GatedMlp
from pdserve_worker.models.layers.residual import pre_norm_layer
from pdserve_worker.models.layers.stack import DecoderLayer
from pdserve_worker.models.layers.weights import Weights
from pdserve_worker.speculation.dspark.config import DSparkConfig


def attention_needs(config: DSparkConfig, device: torch.device) -> frozenset[Capability]:
    indices = range(config.layers.num_hidden_layers)
    needs: set[Capability] = {device_capability(device.type)}
    if any(config.layers.window(index) for index in indices):
        needs.add("sliding window")
    if not all(_is_causal(config, index) for index in indices):
        needs.add("non-causal block")
    return frozenset(needs)


def _is_causal(config: DSparkConfig, layer: int) -> bool:
    return config.layers.window(layer) is not None and not config.settings.sliding_window_non_causal


class Backbone:
    def __init__(
        self, weights: Weights, config: DSparkConfig, embedding: Matrix, max_context: int, attention_ops: Ops
    ) -> None:
        layers, hidden, eps = config.layers, config.layers.hidden_size, config.layers.rms_norm_eps
        self._ops = weights.ops
        self._embedding = embedding
        self._fuse = weights.matrix("fc", hidden, len(config.taps) * hidden)
        self._context_norm = weights.norm("hidden_norm", hidden, eps)
        rotary = layers.rotary_table(max_context).to(weights.ops.device)
        self._layers: list[DecoderLayer[Tensor]] = []
        self._attentions: list[GroupedQueryAttention] = []
        for index in range(layers.num_hidden_layers):
            style = AttentionStyle(
                head_norms=True,
                qkv_bias=layers.attention_bias,
                output_bias=layers.attention_bias,
                causal=_is_causal(config, index),
                anchored_window=config.anchored_window,
                cache_prefix="draft_",
            )
            layer = weights.under(f"layers.{index}")
            projections = layer.under("self_attn")
            attention = GroupedQueryAttention(projections, layers, index, style, rotary, attention_ops)
            mlp = GatedMlp(layer.under("mlp"), hidden, layers.intermediate_size)
            self._layers.append(pre_norm_layer(layer, attention, mlp, hidden, eps))
            self._attentions.append(attention)
        names = [
            f"layers.{index}.self_attn.{part}_proj" for index in range(len(self._layers)) for part in "kv"
        ]
        outputs = dict.fromkeys(names, layers.kv_heads * layers.head_width)
        own = dict.fromkeys(names, widen(weights.mesh.kv_heads(layers.kv_heads), layers.head_width))
        self._context_projection = weights.stacked(outputs, hidden, own)
        self._context_bias = weights.bias(outputs, own) if layers.attention_bias else None
        self._norm = weights.norm("norm", hidden, eps)
        self.components = tuple(component for layer in self._layers for component in layer.components)

    def inject(self, taps: list[Tensor], batch: Batch, pool: Pool) -> None:
        """Fills each layer's cache from the target's taps."""
        ops = self._ops
        fused = ops.rms_norm(ops.linear(ops.concat(taps), self._fuse), self._context_norm)
        projected = ops.linear(fused, self._context_projection, bias=self._context_bias)
        for attention, own in zip(self._attentions, projected.chunk(len(self._attentions), 1), strict=True):
            attention.store(own, batch, pool)

    def __call__(self, token_ids: Tensor, batch: Batch, pool: Pool) -> Tensor:
        """The block's own KV is scratch: `inject` overwrites those positions before they are context."""
        x, context = self._ops.embed(token_ids, self._embedding), ForwardContext(batch, pool, token_ids)
        for layer in self._layers:
            x = layer(x, context)
        return self._ops.rms_norm(x, self._norm)
