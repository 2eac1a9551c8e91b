"""The draft's layers. The first reads a token's embedding and the state before it, side by side."""

from dataclasses import replace

from torch import Tensor

from pdserve_kernels.interface import Batch
from pdserve_worker.cache.pool import Pool
from pdserve_worker.models.interface import Model
from pdserve_worker.models.layers.attention import AttentionStyle, GroupedQueryAttention
from pdserve_worker.models.layers.context import ForwardContext
from pdserve_worker.models.layers.mlp import GatedMlp
from pdserve_worker.models.layers.residual import PreNorm, pre_norm_layer
from pdserve_worker.models.layers.weights import Weights
from pdserve_worker.speculation.eagle3.config import Eagle3Config
from pdserve_worker.speculation.mtp.layer import Output
from pdserve_worker.speculation.standalone import load_embedding


class Fusion:
    """Projects the target's taps, which lie side by side, to the first step's state."""

    def __init__(self, weights: Weights, config: Eagle3Config) -> None:
        settings, eps = config.settings, config.layers.rms_norm_eps
        count, width = len(config.target.taps), config.target.hidden_size
        self._ops = weights.ops
        self._norm = weights.norm("input_norm", count * width, eps) if settings.norm_before_fc else None
        self._tap_norms = [
            weights.norm(f"fc_norm.{tap}", width, eps) for tap in range(count * settings.fc_norm)
        ]
        self._fc = weights.matrix("fc", config.layers.hidden_size, count * width)

    def __call__(self, taps: Tensor) -> Tensor:
        ops = self._ops
        if self._norm is not None:
            taps = ops.rms_norm(taps, self._norm)
        if norms := self._tap_norms:
            taps = ops.concat(list(map(ops.rms_norm, taps.chunk(len(norms), dim=1), norms)))
        return ops.linear(taps, self._fc)


class Eagle3Layers:
    """Implements `MtpLayer`."""

    seed_width = 0

    def __init__(self, weights: Weights, config: Eagle3Config, model: Model) -> None:
        layers, hidden, eps = config.layers, config.layers.hidden_size, config.layers.rms_norm_eps
        rotary = layers.rotary_table(model.max_context).to(weights.ops.device)
        style = AttentionStyle(
            head_norms=layers.model_type == "qwen3",
            qkv_bias=layers.attention_bias,
            output_bias=layers.attention_bias,
            cache_prefix="draft_",
        )

        def sublayers(
            own: Weights, index: int, style: AttentionStyle
        ) -> tuple[GroupedQueryAttention, GatedMlp]:
            attention = GroupedQueryAttention(own.under("self_attn"), layers, index, style, rotary)
            return attention, GatedMlp(own.under("mlp"), hidden, layers.intermediate_size)

        first = weights.under(config.first_layer)
        self.state_width = hidden
        self.embedding = load_embedding(weights, model.embedding, hidden)
        self._ops = weights.ops
        self._settings = config.settings
        self._token_norm = first.norm("input_layernorm", hidden, eps)
        self._state_norm = first.norm("hidden_norm", hidden, eps)
        self._attention, self._mlp = sublayers(first, 0, replace(style, input_width=2 * hidden))
        self._mlp_connection = PreNorm(first, "post_attention_layernorm", hidden, eps)
        self._later = []
        for index in range(1, layers.num_hidden_layers):
            own = weights.under(f"layers.{index}")
            self._later.append(pre_norm_layer(own, *sublayers(own, index, style), hidden, eps))
        self._norm = weights.norm("norm", hidden, eps)
        self.components = sum((layer.components for layer in self._later), self._attention.components)

    def __call__(
        self, token_ids: Tensor, state: Tensor, batch: Batch, pool: Pool, seed: Tensor | None = None
    ) -> Output:
        ops, context = self._ops, ForwardContext(batch, pool, token_ids)
        token = ops.rms_norm(ops.embed(token_ids, self.embedding), self._token_norm)
        normalised = ops.rms_norm(state, self._state_norm)
        residual = normalised if self._settings.norm_before_residual else state
        x = self._attention.add_to(residual, ops.concat([token, normalised]), context)
        x = self._mlp_connection(x, self._mlp, context)
        for layer in self._later:
            x = layer(x, context)
        return Output(ops.rms_norm(x, self._norm) if self._settings.norm_output else x)

    def head_input(self, state: Tensor) -> Tensor:
        return state if self._settings.norm_output else self._ops.rms_norm(state, self._norm)
