"""The text model of DeepSeek V3, Kimi K2.5 and GLM-5.2."""

from collections.abc import Sequence

from torch import Tensor, nn

from pdserve_api.attention_backends import Capability
from pdserve_kernels.formats.rows import FP8, row_format
from pdserve_kernels.interface.ops import Batch
from pdserve_kernels.select_sparse import load_sparse_ops
from pdserve_worker.cache.pool import Pool
from pdserve_worker.models.interface import context_within
from pdserve_worker.models.layers.weights import Weights
from pdserve_worker.models.mla.config import read_config
from pdserve_worker.models.mla.layer import Layer
from pdserve_worker.models.mla.shared import Shared
from pdserve_worker.system.progress import with_progress

DENSE_NEEDS = frozenset[Capability](["MLA"])
SPARSE_NEEDS = frozenset[Capability](["MLA", "sparse"])


class Mla(nn.Module):
    def __init__(self, weights: Weights, max_context: int | None) -> None:
        super().__init__()
        config, sparse = read_config(weights.checkpoint), load_sparse_ops(weights.ops)
        self.vocab_size = config.vocab_size
        self.hidden_size = config.hidden_size
        self.layer_count = config.num_hidden_layers
        self.max_context = context_within(config.max_position_embeddings, max_context)
        self.attention_needs = SPARSE_NEEDS if config.is_sparse else DENSE_NEEDS
        rotary = config.rotary_table(self.max_context).to(weights.ops.device)
        index_format = FP8 if weights.cache_rounding else row_format(weights.dtype)
        self.shared = Shared(config=config, sparse=sparse, rotary=rotary, index_format=index_format)
        if config.model_type == "kimi_k25":  # beside a vision tower, which is never loaded
            weights = weights.under("language_model")
        self._ops = weights.ops
        self._mesh = mesh = weights.mesh
        self._own_layers = mesh.layers(self.layer_count)
        sizes = self.vocab_size, self.hidden_size
        self.embedding = weights.vocabulary("model.embed_tokens", *sizes, needed=mesh.is_first_stage)
        self.head = weights.vocabulary("lm_head", *sizes, needed=mesh.is_last_stage)
        self._norm = weights.norm("model.norm", self.hidden_size, config.rms_norm_eps)
        self._layers = [
            Layer(weights.under(f"model.layers.{index}"), self.shared, index)
            for index in with_progress(self._own_layers, "loading layers")
        ]
        self.components = tuple(component for layer in self._layers for component in layer.components)

    def forward(
        self, token_ids: Tensor, batch: Batch, pool: Pool, taps: Sequence[int] = ()
    ) -> tuple[Tensor, list[Tensor]]:
        """The tap one past `layer_count` is the head's input."""
        shares_index = self.shared.config.shares_index
        x, chosen = self._enter(token_ids)
        tapped = {self._own_layers.start: x}
        for index, layer in zip(self._own_layers, self._layers, strict=True):
            x, chosen = layer(x, batch, pool, chosen if shares_index(index) else None)
            if index + 1 in taps:
                tapped[index + 1] = x
        if not self._mesh.is_last_stage:
            self._mesh.pass_on(x)
            if chosen is not None and shares_index(self._own_layers.stop):
                self._mesh.pass_on(chosen)
            return x, []
        tapped[self.layer_count + 1] = x = self._ops.rms_norm(x, self._norm)
        return x, [tapped[depth] for depth in taps]

    def _enter(self, token_ids: Tensor) -> tuple[Tensor, Tensor | None]:
        """A choice is made of positions, so it means the same on every stage."""
        mesh, config, rows = self._mesh, self.shared.config, len(token_ids)
        if mesh.is_first_stage:
            return self._ops.embed(token_ids, self.embedding), None
        x = mesh.take_over(token_ids.new_empty(rows, self.hidden_size, dtype=self._ops.activation_dtype))
        if not config.shares_index(self._own_layers.start):
            return x, None
        return x, mesh.take_over(token_ids.new_empty(rows, config.index_topk))
