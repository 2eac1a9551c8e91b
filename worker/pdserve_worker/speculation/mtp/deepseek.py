"""V4's MTP layer, `mtp.0`: a window-only layer whose state is all of the residual's streams."""

from torch import Tensor, nn

from pdserve_kernels.interface.ops import Batch
from pdserve_worker.cache.pool import Pool
from pdserve_worker.models.deepseek.layer import Ends, Layer, Residual
from pdserve_worker.models.deepseek.model import STREAMS_TAP, DeepSeek
from pdserve_worker.models.deepseek.state import Pass
from pdserve_worker.models.layers.weights import Weights
from pdserve_worker.speculation.mtp.layer import Output


class DeepSeekMtp(nn.Module):
    tap = STREAMS_TAP
    seed_width = 0

    def __init__(self, weights: Weights, model: DeepSeek) -> None:
        super().__init__()
        config, hidden, own = model.shared.config, model.hidden_size, weights.under("mtp.0")
        self.state_width = config.hc_mult * hidden
        self.embedding = model.embedding
        if not weights.mesh.is_first_stage:
            self.embedding = weights.vocabulary("embed", model.vocab_size, hidden)
        self._ops = weights.ops
        self._sparse = model.shared.sparse
        self._context = weights.mesh.context
        self._token_norm, self._state_norm, self._norm = (
            own.norm(name, hidden, config.rms_norm_eps) for name in ("enorm", "hnorm", "norm")
        )
        self._from_token, self._from_state = (
            own.packed(name, hidden, hidden) for name in ("e_proj", "h_proj")
        )
        self._layer = Layer(own, model.shared, config.mtp_plan())
        self._ends = Ends(own, model.shared)
        self.components = self._layer.attention.components

    @staticmethod
    def count_in(model: DeepSeek) -> int:
        """A checkpoint with DSpark keeps the count in its config, but has that draft under `mtp.`."""
        config = model.shared.config
        return 0 if config.is_v41 or config.dspark_block_size else config.num_nextn_predict_layers

    def forward(
        self, token_ids: Tensor, state: Tensor, batch: Batch, pool: Pool, seed: Tensor | None = None
    ) -> Output:
        ops, project, step = self._ops, self._sparse.project, Pass(batch, pool, context=self._context)
        own_ids = step.own.take(token_ids)
        token = project(ops.rms_norm(ops.embed(own_ids, self.embedding), self._token_norm), self._from_token)
        streams = step.own.take(state).reshape(-1, token.shape[1])
        streams = project(ops.rms_norm(streams, self._state_norm), self._from_state)
        residual = self._ends.open(token)
        residual = residual._replace(streams=residual.streams + streams.view(len(token), -1))
        return Output(step.own.gather(self._layer(residual, own_ids, step).streams))

    def head_input(self, state: Tensor) -> Tensor:
        return self._ends.close(Residual(state, state[:, :0]), self._norm)  # only V4.1 reads a `pre`
