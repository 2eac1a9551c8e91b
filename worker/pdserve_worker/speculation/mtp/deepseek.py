"""V4's MTP layer, `mtp.0`: a window-only layer whose state is all of the residual's streams."""

from torch import Tensor

from pdserve_kernels.interface import Batch
from pdserve_worker.cache.pool import Pool
from pdserve_worker.models.deepseek.model import DeepSeek, load_layer
from pdserve_worker.models.deepseek.residual import StreamResidual, Streams
from pdserve_worker.models.layers.context import ForwardContext
from pdserve_worker.models.layers.stack import STATE_TAP
from pdserve_worker.models.layers.weights import Weights
from pdserve_worker.speculation.mtp.layer import Output


class DeepSeekMtp:
    tap = STATE_TAP
    seed_width = 0

    def __init__(self, weights: Weights, model: DeepSeek) -> None:
        config, hidden, own = model.shared.config, model.hidden_size, weights.under("mtp.0")
        self.state_width = config.hc_mult * hidden
        self.embedding = model.embedding
        if not weights.mesh.is_first_stage:
            self.embedding = weights.vocabulary("embed", model.vocab_size, hidden)
        self._ops = weights.ops
        self._context_group = weights.mesh.context
        self._token_norm, self._state_norm, norm = (
            own.norm(name, hidden, config.rms_norm_eps) for name in ("enorm", "hnorm", "norm")
        )
        self._from_token, self._from_state = (
            own.matrix(name, hidden, hidden, quantisable=True) for name in ("e_proj", "h_proj")
        )
        self._layer = load_layer(own, model.shared, config.mtp_plan())
        self._residual = StreamResidual(own, config, norm)
        self.components = self._layer.components

    @staticmethod
    def count_in(model: DeepSeek) -> int:
        """A checkpoint with DSpark keeps the count in its config, but has that draft under `mtp.`."""
        config = model.shared.config
        return 0 if config.is_v41 or config.dspark_block_size else config.num_nextn_predict_layers

    def __call__(
        self, token_ids: Tensor, state: Tensor, batch: Batch, pool: Pool, seed: Tensor | None = None
    ) -> Output:
        ops, context = self._ops, ForwardContext(batch, pool, token_ids, self._context_group)
        embedded = ops.embed(context.own_token_ids, self.embedding)
        token = ops.linear(ops.rms_norm(embedded, self._token_norm), self._from_token)
        streams = context.own.take(state).reshape(-1, token.shape[1])
        streams = ops.linear(ops.rms_norm(streams, self._state_norm), self._from_state)
        started = self._residual.start(token)
        joined = started._replace(streams=started.streams + streams.view(len(token), -1))
        return Output(context.own.gather(self._layer(joined, context).updated(ops)))

    def head_input(self, state: Tensor) -> Tensor:
        return self._residual.finish(Streams(state, state[:, :0]))  # only V4.1 reads a `pre`
