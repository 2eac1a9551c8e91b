"""The text model of V4 and V4.1."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pdserve_api.attention_backends import Capability
from pdserve_kernels.interface.ops import Batch
from pdserve_kernels.select_sparse import load_sparse_ops
from pdserve_worker.cache.pool import Pool
from pdserve_worker.models.deepseek.config import read_config
from pdserve_worker.models.deepseek.engram import Engram, ngram_hashes
from pdserve_worker.models.deepseek.layer import Ends, Layer, Residual
from pdserve_worker.models.deepseek.state import Pass, Shared, cache_formats
from pdserve_worker.models.interface import context_within
from pdserve_worker.models.layers.weights import Weights
from pdserve_worker.system.progress import with_progress

STREAMS_TAP = -1  # not a mean: all the streams that leave the last layer


class DeepSeek(nn.Module):
    attention_needs = frozenset[Capability](["sparse", "sliding window"])

    def __init__(self, weights: Weights, max_context: int | None) -> None:
        super().__init__()
        config, device = read_config(weights.checkpoint), weights.ops.device
        self.vocab_size = config.vocab_size
        self.hidden_size = config.hidden_size
        self.layer_count = config.num_hidden_layers
        self.max_context = context_within(config.max_position_embeddings, max_context)
        self.present_ratios = config.present_ratios
        sparse = load_sparse_ops(weights.ops)
        self.shared = shared = Shared(
            config=config,
            sparse=sparse,
            attention=sparse,
            formats=cache_formats(config, weights),
            window_rotary=config.rotary_table(self.max_context, compressed=False).to(device),
            compressed_rotary=config.rotary_table(self.max_context, compressed=True).to(device),
        )
        self._ops = weights.ops
        self._mesh = mesh = weights.mesh
        self._own_layers = own = mesh.layers(self.layer_count, config.stage_starts())
        sizes = self.vocab_size, self.hidden_size
        self.embedding = weights.vocabulary("embed", *sizes, needed=mesh.is_first_stage)
        self.head = weights.vocabulary("head", *sizes, needed=mesh.is_last_stage)
        self._ends = Ends(weights, shared)
        self._norm = weights.norm("norm", self.hidden_size, config.rms_norm_eps)
        self._engrams = {
            layer: Engram(weights.under(f"layers.{layer}.engram"), shared, layer, hashing)
            for layer, hashing in ngram_hashes(weights, config).items()
            if layer in own
        }
        self._layers = [
            Layer(weights.under(f"layers.{plan.index}"), shared, plan)
            for plan in with_progress(config.layer_plans()[own.start : own.stop], "loading layers")
        ]
        components = [engram.ring for engram in self._engrams.values()]
        components += [component for layer in self._layers for component in layer.attention.components]
        self.components = tuple(sorted(components, key=lambda component: component.layer))

    def forward(
        self, token_ids: Tensor, batch: Batch, pool: Pool, taps: Sequence[int] = ()
    ) -> tuple[Tensor, list[Tensor]]:
        """A tap is the mean of the streams that enter a layer, after its Engram."""
        step = Pass(batch, pool, self.present_ratios, self._mesh.context)
        own_ids = step.own.take(token_ids)
        residual, tapped = self._enter(own_ids), {}
        for depth, layer in zip(self._own_layers, self._layers, strict=True):
            if depth in self._engrams:
                residual = residual._replace(streams=self._engrams[depth](residual.streams, token_ids, step))
            if depth in taps:
                tapped[depth] = self._ends.mean(residual)
            residual = layer(residual, own_ids, step)
        if not self._mesh.is_last_stage:
            for part in residual:
                self._mesh.pass_on(part)
            return residual.streams, []
        if self.layer_count in taps:
            tapped[self.layer_count] = self._ends.mean(residual)
        tapped[STREAMS_TAP] = residual.streams
        hidden = self._ends.close(residual, self._norm)
        return step.own.gather(hidden), [step.own.gather(tapped[depth]) for depth in taps]

    def _enter(self, token_ids: Tensor) -> Residual:
        if self._mesh.is_first_stage:
            return self._ends.open(self._ops.embed(token_ids, self.embedding))
        rows, streams = len(token_ids), self.shared.config.hc_mult
        empty = (
            token_ids.new_empty(rows, streams * self.hidden_size, dtype=self._ops.activation_dtype),
            token_ids.new_empty(rows, streams, dtype=torch.float32),
        )
        return Residual(*map(self._mesh.take_over, empty))
