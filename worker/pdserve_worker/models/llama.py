"""Llama, and Qwen2 and Qwen3, which differ from it only in biases and per-head norms."""

from collections.abc import Sequence

from torch import Tensor, nn

from pdserve_api.attention_backends import Capability
from pdserve_kernels.interface.ops import Batch
from pdserve_worker.cache.pool import Pool
from pdserve_worker.models.interface import context_within
from pdserve_worker.models.layers.decoder_config import DecoderConfig
from pdserve_worker.models.layers.decoder_layer import DecoderLayer, LayerStyle
from pdserve_worker.models.layers.weights import Weights
from pdserve_worker.system.progress import with_progress


class Llama(nn.Module):
    def __init__(self, weights: Weights, max_context: int | None) -> None:
        super().__init__()
        config = weights.checkpoint.parse_config(DecoderConfig)
        self.vocab_size = config.vocab_size
        self.hidden_size = config.hidden_size
        self.layer_count = config.num_hidden_layers
        self.max_context = context_within(config.context_limit, max_context)

        body = weights.under("model")
        style = LayerStyle(
            head_norms=config.model_type == "qwen3",
            qkv_bias=config.attention_bias or config.model_type == "qwen2",
            output_bias=config.attention_bias and config.model_type != "qwen2",
        )
        self._ops = weights.ops
        # The largest tensors go first, while their unpacked copies add least to the peak of memory.
        self._mesh = mesh = weights.mesh
        tied, sizes = config.tie_word_embeddings, (self.vocab_size, self.hidden_size)
        embeds = mesh.is_first_stage or (tied and mesh.is_last_stage)
        self.embedding = body.vocabulary("embed_tokens", *sizes, needed=embeds)
        self.head = (
            self.embedding if tied else weights.vocabulary("lm_head", *sizes, needed=mesh.is_last_stage)
        )
        self._layers = [
            DecoderLayer(body.under(f"layers.{index}"), config, index, style)
            for index in with_progress(mesh.layers(self.layer_count), "loading layers")
        ]
        self._norm = body.norm("norm", self.hidden_size, config.rms_norm_eps)
        self._rotary = config.rotary_table(self.max_context).to(weights.ops.device)
        self.components = tuple(component for layer in self._layers for component in layer.components)
        self.attention_needs = frozenset[Capability](
            ["sliding window"] if any(layer.window for layer in self._layers) else []
        )

    def forward(
        self, token_ids: Tensor, batch: Batch, pool: Pool, taps: Sequence[int] = ()
    ) -> tuple[Tensor, list[Tensor]]:
        ops, mesh = self._ops, self._mesh
        if mesh.is_first_stage:
            x = ops.embed(token_ids, self.embedding)
        else:
            x = mesh.take_over(
                token_ids.new_empty(len(token_ids), self.hidden_size, dtype=ops.activation_dtype)
            )
        tapped = {0: x}
        for depth, layer in enumerate(self._layers, start=1):
            x = layer(x, self._rotary, batch, pool)
            if depth in taps:
                tapped[depth] = x
        if not mesh.is_last_stage:
            mesh.pass_on(x)
            return x, []
        return ops.rms_norm(x, self._norm), [tapped[depth] for depth in taps]
