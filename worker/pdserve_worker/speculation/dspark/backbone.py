"""The draft's transformer. Its context KV comes from the target's taps, not from its own layers."""

import torch
from torch import Tensor, nn

from pdserve_api.attention_backends import Capability, device_capability
from pdserve_kernels.interface.ops import Batch, Matrix, Ops
from pdserve_worker.cache.pool import Pool
from pdserve_worker.distributed.group import widen
from pdserve_worker.models.layers.decoder_layer import DecoderLayer, LayerStyle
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


class Backbone(nn.Module):
    def __init__(
        self, weights: Weights, config: DSparkConfig, embedding: Matrix, max_context: int, attention_ops: Ops
    ) -> None:
        super().__init__()
        layers, hidden, eps = config.layers, config.layers.hidden_size, config.layers.rms_norm_eps
        context_outputs = dict.fromkeys(("k_proj", "v_proj"), layers.kv_heads * layers.head_width)
        own = dict.fromkeys(context_outputs, widen(weights.mesh.kv_heads(layers.kv_heads), layers.head_width))
        self._ops = weights.ops
        self._embedding = embedding
        self._fuse = weights.matrix("fc", hidden, len(config.taps) * hidden)
        self._context_norm = weights.norm("hidden_norm", hidden, eps)
        self._layers: list[DecoderLayer] = []
        self._context_projections: list[tuple[Matrix, Tensor | None]] = []
        for index in range(layers.num_hidden_layers):
            style = LayerStyle(
                head_norms=True,
                qkv_bias=layers.attention_bias,
                output_bias=layers.attention_bias,
                causal=_is_causal(config, index),
                anchored_window=True,
                cache_prefix="draft_",
            )
            layer = weights.under(f"layers.{index}")
            attention = layer.under("self_attn")
            bias = attention.bias(context_outputs, own) if layers.attention_bias else None
            self._layers.append(DecoderLayer(layer, layers, index, style, attention_ops))
            self._context_projections.append((attention.stacked(context_outputs, hidden, own), bias))
        self._norm = weights.norm("norm", hidden, eps)
        self._rotary = layers.rotary_table(max_context).to(weights.ops.device)
        self.components = tuple(component for layer in self._layers for component in layer.components)

    def inject(self, taps: list[Tensor], batch: Batch, pool: Pool) -> None:
        ops = self._ops
        context = ops.rms_norm(ops.linear(ops.concat(taps), self._fuse), self._context_norm)
        for layer, (projection, bias) in zip(self._layers, self._context_projections, strict=True):
            keys_and_values = ops.linear(context, projection, bias=bias)
            ops.rope_and_cache(
                keys_and_values, self._rotary, layer.cache(pool), batch, key_norm=layer.key_norm
            )

    def forward(self, token_ids: Tensor, batch: Batch, pool: Pool) -> Tensor:
        """The block's own KV is scratch: `inject` overwrites those positions before they are context."""
        x = self._ops.embed(token_ids, self._embedding)
        for layer in self._layers:
            x = layer(x, self._rotary, batch, pool)
        return self._ops.rms_norm(x, self._norm)
