"""Kimi Delta Attention (KDA): each head keeps one matrix for a request, and nothing for each token."""

import torch
from torch import Tensor

from pdserve_kernels.interface.recurrent import DeltaRule, OutputGate
from pdserve_worker.distributed.group import widen
from pdserve_worker.models.kimi.config import DeltaConfig, KimiConfig
from pdserve_worker.models.layers.context import ForwardContext
from pdserve_worker.models.layers.delta_state import delta_components, delta_state
from pdserve_worker.models.layers.stack import Sublayer
from pdserve_worker.models.layers.weights import Weights


class DeltaAttention(Sublayer):
    """Updates and reads each request's matrices. TP ranks split the heads, and with them the state."""

    def __init__(self, weights: Weights, config: KimiConfig, layer: int) -> None:
        delta, hidden, width = (
            config.linear_attn_config,
            config.hidden_size,
            config.linear_attn_config.head_dim,
        )
        heads = weights.mesh.tensor.part(delta.num_heads, "KDA heads")
        channels, own = delta.num_heads * width, widen(heads, width)
        by_head = dict.fromkeys(("q_proj", "k_proj", "v_proj", "g_proj"), channels)
        self._ops = weights.ops
        self._recurrent = weights.ops.recurrent
        self._width = width
        self._cuts = [3 * len(own), 4 * len(own)]
        self._inputs = weights.stacked(by_head | {"f_a_proj": width}, hidden, dict.fromkeys(by_head, own))
        self._decays = weights.matrix("f_b_proj", channels, width, rows=own)
        self._strengths = weights.matrix("b_proj", delta.num_heads, hidden, rows=heads)
        self._rule = _rule(weights, delta, heads)
        self._norm = weights.norm("o_norm", width, config.rms_norm_eps)
        self._output = weights.row_parallel("o_proj", hidden, channels, columns=own)
        self.components = delta_components(
            layer, heads, width, delta.short_conv_kernel_size, weights.row_format, by_column=True
        )

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        ops, width = self._ops, self._width
        state = delta_state(context.pool, self.components, width)
        strengths = ops.beside(ops.linear, x, self._strengths)
        qkv, gates, reduced = ops.linear(x, self._inputs).tensor_split(self._cuts, dim=1)
        decays = ops.linear(reduced, self._decays)
        gate = OutputGate(gates, self._norm)
        read = self._recurrent.delta_attention(
            qkv, decays, strengths(), self._rule, state, context.batch, gate
        )
        return ops.linear(read, self._output)


def _rule(weights: Weights, delta: DeltaConfig, heads: range) -> DeltaRule:
    count, width, taps = delta.num_heads, delta.head_dim, delta.short_conv_kernel_size
    own = slice(heads.start, heads.stop)
    filters = torch.stack([weights.tensor(f"{part}_conv1d.weight", count * width, 1, taps) for part in "qkv"])
    # The published tensor is padded to the head size. Conversions have one entry for each head.
    is_trimmed = weights.checkpoint.shape_of(f"{weights.prefix}A_log") == [count]
    log_rates = weights.tensor("A_log", count if is_trimmed else max(count, width))
    # A random model should remember for dozens of tokens, or a stale state would hardly show.
    bias = weights.tensor("dt_bias", count * width, mean=-4.0, spread=2.0)
    return DeltaRule(
        filters.view(3, count, width, taps)[:, own].permute(0, 3, 1, 2).contiguous(),
        log_rates[own].double().exp().float(),
        bias.view(count, width)[own].clone(),
        delta.gate_lower_bound,
    )
