"""Loads the text model of DeepSeek V3 and V3.2, Kimi K2 and K2.5, and GLM-5.2."""

from torch import Tensor

from pdserve_kernels.formats import row_format
from pdserve_kernels.formats.rows import FP8
from pdserve_worker.models.interface import context_within
from pdserve_worker.models.layers.context import ForwardContext
from pdserve_worker.models.layers.residual import PlainResidual
from pdserve_worker.models.layers.stack import Transformer
from pdserve_worker.models.layers.weights import Weights
from pdserve_worker.models.mla.config import MlaConfig, read_config
from pdserve_worker.models.mla.layer import Shared, load_layer


class Mla(Transformer[Tensor]):
    def __init__(self, weights: Weights, max_context: int | None) -> None:
        config, mesh = read_config(weights.checkpoint), weights.mesh
        max_context = context_within(config.max_position_embeddings, max_context)
        self.shared = Shared(
            config=config,
            rotary=config.rotary_table(max_context).to(weights.ops.device),
            index_format=FP8 if weights.cache_rounding else row_format(weights.dtype),
        )
        if config.model_type == "kimi_k25":  # beside a vision tower
            weights = weights.under("language_model")
        own_layers, sizes = mesh.layers(config.num_hidden_layers), (config.vocab_size, config.hidden_size)
        super().__init__(
            weights,
            embedding=weights.vocabulary("model.embed_tokens", *sizes, needed=mesh.is_first_stage),
            head=weights.vocabulary("lm_head", *sizes, needed=mesh.is_last_stage),
            residual=_ResidualWithTopk(weights, config, own_layers),
            load_layer=lambda index: load_layer(weights.under(f"model.layers.{index}"), self.shared, index),
            own_layers=own_layers,
            layer_count=config.num_hidden_layers,
            max_context=max_context,
        )


class _ResidualWithTopk(PlainResidual):
    """Also sends an indexer's choice to a stage that reuses it. Positions mean the same on every stage."""

    def __init__(self, weights: Weights, config: MlaConfig, own_layers: range) -> None:
        super().__init__(weights, "model.norm", config.hidden_size, config.rms_norm_eps)
        self._topk = config.index_topk
        self._receives_topk = config.shares_index(own_layers.start)
        self._sends_topk = config.shares_index(own_layers.stop)

    def receive(self, context: ForwardContext) -> Tensor:
        state = super().receive(context)
        if self._receives_topk:
            context.topk_indices = self._mesh.take_over(context.token_ids.new_empty(len(state), self._topk))
        return state

    def send(self, state: Tensor, context: ForwardContext) -> None:
        super().send(state, context)
        if self._sends_topk and context.topk_indices is not None:
            self._mesh.pass_on(context.topk_indices)
