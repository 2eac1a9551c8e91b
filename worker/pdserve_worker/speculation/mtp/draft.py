"""The MTP draft: found in its model's checkpoint, and loaded on the last pipeline stage."""

from typing import Any

from torch import Tensor

from pdserve_api.errors import UserError
from pdserve_api.layout import Component
from pdserve_kernels.interface.ops import Batch
from pdserve_worker.cache.pool import Pool
from pdserve_worker.models.deepseek.model import DeepSeek
from pdserve_worker.models.layers.weights import Weights
from pdserve_worker.models.mla.model import Mla
from pdserve_worker.runner.graphs import Replay
from pdserve_worker.runner.model_runner import Runner
from pdserve_worker.speculation.interface import Draft, Proposer, Target
from pdserve_worker.speculation.mtp.deepseek import DeepSeekMtp
from pdserve_worker.speculation.mtp.extend import MtpFollower
from pdserve_worker.speculation.mtp.mla import MlaMtp
from pdserve_worker.speculation.mtp.predictor import Predictor
from pdserve_worker.speculation.mtp.proposer import MtpProposer

_LAYERS: dict[type, Any] = {DeepSeek: DeepSeekMtp, Mla: MlaMtp}  # each takes its own model's type


def load_mtp(target: Target, block_size: int) -> Draft:
    build = _LAYERS.get(type(target.model))
    count, folder = build.count_in(target.model) if build else 0, target.checkpoint.folder
    if build is None or count == 0:
        raise UserError(
            f"{folder} holds no MTP layer: its config.json lacks num_nextn_predict_layers, or describes a "
            "DSpark draft in its place. Use a checkpoint that has one, or another method"
        )
    if count > 1:
        raise UserError(f"{folder} has {count} MTP layers, but only single-layer MTP is supported")
    if not target.mesh.is_last_stage:
        return _Elsewhere(block_size)
    layer = build(Weights(target.checkpoint, target.ops, target.dtype, mesh=target.mesh), target.model)
    return _Hosted(block_size, Predictor(layer, target))


class _Elsewhere:
    """On an earlier stage. It holds nothing, but gives the engine the same limits."""

    components: tuple[Component, ...] = ()
    taps: tuple[int, ...] = ()
    fingerprint: str | None = None  # the model's own covers the layer

    def __init__(self, block_size: int) -> None:
        self.block_size = self.lookahead = block_size

    def absorb(self, taps: list[Tensor], batch: Batch, pool: Pool) -> None:
        """A row needs the token after it, which is known only after sampling."""

    def proposer(self, pool: Pool, max_sequences: int, replay: Replay) -> Proposer | None:
        return None


class _Hosted(_Elsewhere):
    def __init__(self, block_size: int, predictor: Predictor) -> None:
        super().__init__(block_size)
        self.components = predictor.layer.components + predictor.handover.components
        self.taps = (predictor.layer.tap,)
        self._predictor = predictor

    def proposer(self, pool: Pool, max_sequences: int, replay: Replay) -> MtpProposer:
        return MtpProposer(self._predictor, pool, self.block_size, max_sequences, replay)

    def follower(self, pool: Pool, runner: Runner) -> MtpFollower:
        return MtpFollower(self._predictor, pool, runner)
