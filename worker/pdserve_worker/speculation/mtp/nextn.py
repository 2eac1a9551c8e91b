"""NextN, the MTP layer of DeepSeek V3 and of those that follow it. It is one more of the model's layers."""

from torch import Tensor

from pdserve_kernels.interface import Batch, Norm
from pdserve_worker.cache.pool import Pool
from pdserve_worker.models.layers.context import ForwardContext
from pdserve_worker.models.layers.decoder import Decoder
from pdserve_worker.models.layers.stack import DecoderLayer
from pdserve_worker.models.layers.weights import Weights
from pdserve_worker.models.mla.layer import load_layer
from pdserve_worker.models.mla.model import Mla
from pdserve_worker.speculation.mtp.layer import Output


class _NextN:
    """Runs the layer. Its state is normalised, both as the target gives it and as it recycles its own."""

    seed_width = 0

    def __init__(
        self,
        weights: Weights,
        model: Decoder | Mla,
        layer: DecoderLayer[Tensor],
        norms: list[Norm],
        *,
        join: str,
        embedding: str,
    ) -> None:
        hidden = model.hidden_size
        self.tap = model.layer_count + 1
        self.state_width = hidden
        self.components = layer.components
        self.embedding = model.embedding
        if not weights.mesh.is_first_stage:
            self.embedding = weights.vocabulary(embedding, model.vocab_size, hidden)
        self._ops = weights.ops
        self._token_norm, self._state_norm, self._norm = norms
        self._join = weights.matrix(join, hidden, 2 * hidden)
        self._layer = layer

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


class MlaMtp(_NextN):
    """That of DeepSeek V3 and GLM-5.2, whose checkpoints number it after the model's own layers."""

    def __init__(self, weights: Weights, model: Mla) -> None:
        config, name = model.shared.config, f"model.layers.{model.layer_count}"
        own = weights.under(name)
        norms = [
            own.norm(each, model.hidden_size, config.rms_norm_eps)
            for each in ("enorm", "hnorm", "shared_head.norm")
        ]
        layer = load_layer(own, model.shared, model.layer_count, "draft_")
        super().__init__(weights, model, layer, norms, join=f"{name}.eh_proj", embedding="model.embed_tokens")
        if config.is_sparse and config.index_share_for_mtp_iteration:
            self.seed_width = config.index_topk

    @staticmethod
    def count_in(model: Mla) -> int:
        return model.shared.config.num_nextn_predict_layers


class DecoderMtp(_NextN):
    """That of a `Decoder`, such as GLM-4.5 or Qwen3.5."""

    def __init__(self, weights: Weights, model: Decoder) -> None:
        names = model.mtp
        assert names is not None
        norms = [
            model.weights.norm(each, model.hidden_size, model.config.rms_norm_eps)
            for each in (names.token_norm, names.state_norm, names.norm)
        ]
        layer = model.load_layer(names.layer, model.layer_count)
        super().__init__(weights, model, layer, norms, join=names.join, embedding=model.embedding_name)

    @staticmethod
    def count_in(model: Decoder) -> int:
        return model.mtp.layers if model.mtp else 0
