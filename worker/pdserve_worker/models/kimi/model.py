"""The text model of Kimi K3. The vision tower beside it is never loaded."""

from collections.abc import Sequence

from torch import Tensor, nn

from pdserve_api.attention_backends import Capability
from pdserve_kernels.interface.ops import Batch
from pdserve_kernels.select_sparse import load_sparse_ops
from pdserve_worker.cache.pool import Pool
from pdserve_worker.models.interface import context_within
from pdserve_worker.models.kimi.config import KimiConfig
from pdserve_worker.models.kimi.layer import Layer, Residual, ResidualReader
from pdserve_worker.models.layers.weights import Weights
from pdserve_worker.models.mla.attention import no_rotation
from pdserve_worker.system.progress import with_progress


class Kimi(nn.Module):
    attention_needs = frozenset[Capability](["MLA"])

    def __init__(self, weights: Weights, max_context: int | None) -> None:
        super().__init__()
        checkpoint, sparse = weights.checkpoint, load_sparse_ops(weights.ops)
        self._config = config = checkpoint.parse_config(KimiConfig, checkpoint.text_config)
        self.vocab_size = config.vocab_size
        self.hidden_size = config.hidden_size
        self.layer_count = config.num_hidden_layers
        self.max_context = context_within(config.max_position_embeddings, max_context)
        self._ops = weights.ops
        self._mesh = mesh = weights.mesh
        self._own_layers = mesh.layers(self.layer_count)
        text, sizes = weights.under("language_model"), (self.vocab_size, self.hidden_size)
        self.embedding = text.vocabulary("model.embed_tokens", *sizes, needed=mesh.is_first_stage)
        self.head = text.vocabulary("lm_head", *sizes, needed=mesh.is_last_stage)
        self._head_input = ResidualReader(text.under("model"), sparse, config, "output_attn_res", "norm")
        rotary = no_rotation(self.max_context, weights.ops.device)
        self._layers = [
            Layer(text.under(f"model.layers.{index}"), sparse, config, rotary, index)
            for index in with_progress(self._own_layers, "loading layers")
        ]
        self.components = tuple(component for layer in self._layers for component in layer.components)

    def forward(
        self, token_ids: Tensor, batch: Batch, pool: Pool, taps: Sequence[int] = ()
    ) -> tuple[Tensor, list[Tensor]]:
        """A tap is the running sum, not a mixture: drafts in the speculators format are trained on that."""
        residual = self._enter(token_ids)
        tapped = {self._own_layers.start: residual.running}
        for index, layer in zip(self._own_layers, self._layers, strict=True):
            residual = layer(residual, batch, pool)
            if index + 1 in taps:
                tapped[index + 1] = residual.running
        if not self._mesh.is_last_stage:
            self._mesh.pass_on(self._ops.concat(residual))
            return residual.running, []
        return self._head_input(residual), [tapped[depth] for depth in taps]

    def _enter(self, token_ids: Tensor) -> Residual:
        saved = self._config.saved_sums(self._own_layers.start) * self.hidden_size
        if self._mesh.is_first_stage:
            sums = self._ops.embed(token_ids, self.embedding)
        else:
            shape = len(token_ids), saved + self.hidden_size
            sums = self._mesh.take_over(token_ids.new_empty(shape, dtype=self._ops.activation_dtype))
        return Residual(sums[:, :saved], sums[:, saved:])
