"""The MTP layer of a `Decoder`, such as GLM-4.5 or Qwen3.5. It is one more of the model's own layers."""

from torch import Tensor

from pdserve_kernels.interface import Batch
from pdserve_worker.cache.pool import Pool
from pdserve_worker.models.layers.context import ForwardContext
from pdserve_worker.models.layers.decoder import Decoder
from pdserve_worker.models.layers.weights import Weights
from pdserve_worker.speculation.mtp.layer import Output


class DecoderMtp:
    """Runs the layer. Its state is normalised, both as the target gives it and as it recycles its own."""

    seed_width = 0

    def __init__(self, weights: Weights, model: Decoder) -> None:
        names, hidden = model.mtp, model.hidden_size
        assert names is not None
        self.tap = model.layer_count + 1
        self.state_width = hidden
        self.embedding = model.embedding
        if not weights.mesh.is_first_stage:
            self.embedding = weights.vocabulary(model.embedding_name, model.vocab_size, hidden)
        self._ops = weights.ops
        self._token_norm, self._state_norm, self._norm = (
            model.weights.norm(name, hidden, model.config.rms_norm_eps)
            for name in (names.token_norm, names.state_norm, names.norm)
        )
        self._join = weights.matrix(names.join, hidden, 2 * hidden)
        self._layer = model.load_layer(names.layer, model.layer_count)
        self.components = self._layer.components

    @staticmethod
    def count_in(model: Decoder) -> int:
        return model.mtp.layers if model.mtp else 0

    def __call__(
        self, token_ids: Tensor, state: Tensor, batch: Batch, pool: Pool, seed: Tensor | None = None
    ) -> Output:
        ops = self._ops
        token = ops.rms_norm(ops.embed(token_ids, self.embedding), self._token_norm)
        x = ops.linear(ops.concat([token, ops.rms_norm(state, self._state_norm)]), self._join)
        return Output(ops.rms_norm(self._layer(x, ForwardContext(batch, pool, token_ids)), self._norm))

    def head_input(self, state: Tensor) -> Tensor:
        return state
