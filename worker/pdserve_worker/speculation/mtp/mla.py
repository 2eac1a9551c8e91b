"""NextN, the MTP layer of DeepSeek V3 and GLM-5.2. Checkpoints number it after the model's own layers."""

from torch import Tensor

from pdserve_kernels.interface import Batch
from pdserve_worker.cache.pool import Pool
from pdserve_worker.models.layers.context import ForwardContext
from pdserve_worker.models.layers.weights import Weights
from pdserve_worker.models.mla.layer import load_layer
from pdserve_worker.models.mla.model import Mla
from pdserve_worker.speculation.mtp.layer import Output


class MlaMtp:
    """Runs the layer. Its state is normalised, both as the target gives it and as it recycles its own."""

    def __init__(self, weights: Weights, model: Mla) -> None:
        config, hidden, index = model.shared.config, model.hidden_size, model.layer_count
        own = weights.under(f"model.layers.{index}")
        self.tap = index + 1
        self.state_width = hidden
        self.seed_width = (
            config.index_topk if config.is_sparse and config.index_share_for_mtp_iteration else 0
        )
        self.embedding = model.embedding
        if not weights.mesh.is_first_stage:
            self.embedding = weights.vocabulary("model.embed_tokens", model.vocab_size, hidden)
        self._ops = weights.ops
        self._token_norm, self._state_norm, self._norm = (
            own.norm(name, hidden, config.rms_norm_eps) for name in ("enorm", "hnorm", "shared_head.norm")
        )
        self._join = own.matrix("eh_proj", hidden, 2 * hidden)
        self._layer = load_layer(own, model.shared, index, "draft_")
        self.components = self._layer.components

    @staticmethod
    def count_in(model: Mla) -> int:
        return model.shared.config.num_nextn_predict_layers

    def __call__(
        self, token_ids: Tensor, state: Tensor, batch: Batch, pool: Pool, seed: Tensor | None = None
    ) -> Output:
        ops = self._ops
        token = ops.rms_norm(ops.embed(token_ids, self.embedding), self._token_norm)
        x = ops.linear(ops.concat([token, ops.rms_norm(state, self._state_norm)]), self._join)
        context = ForwardContext(batch, pool, token_ids)
        context.topk_indices = seed
        x = self._layer(x, context)
        return Output(ops.rms_norm(x, self._norm), context.topk_indices if self.seed_width else None)

    def head_input(self, state: Tensor) -> Tensor:
        return state
