"""Finds the MTP layer in a model's checkpoint, and loads it on the last pipeline stage."""

from typing import Any

from pdserve_api.errors import UserError
from pdserve_api.families import MTP_COUNTS
from pdserve_worker.cache.pool import Pool
from pdserve_worker.models.deepseek.model import DeepSeek
from pdserve_worker.models.layers.decoder import Decoder
from pdserve_worker.models.layers.weights import Weights
from pdserve_worker.models.mla.model import Mla
from pdserve_worker.runner.request_table import Inputs
from pdserve_worker.speculation.interface import Draft, Target
from pdserve_worker.speculation.mtp.deepseek import DeepSeekMtp
from pdserve_worker.speculation.mtp.extend import MtpExtend, Taps
from pdserve_worker.speculation.mtp.nextn import DecoderMtp, MlaMtp
from pdserve_worker.speculation.mtp.predictor import Predictor
from pdserve_worker.speculation.mtp.proposer import MtpProposer

_LAYERS: dict[type, Any] = {Decoder: DecoderMtp, DeepSeek: DeepSeekMtp, Mla: MlaMtp}  # by the model's type


def load_mtp(target: Target, block_size: int) -> Draft:
    build = _LAYERS.get(type(target.model))
    count, folder = build.count_in(target.model) if build else 0, target.checkpoint.folder
    if build is None or count == 0:
        raise UserError(
            f"{folder} holds no MTP layer: its config.json lacks {' and '.join(MTP_COUNTS)}, or "
            "describes a DSpark draft in its place. Use a checkpoint that has one, or another method"
        )
    if count > 1:
        raise UserError(f"{folder} has {count} MTP layers, but only single-layer MTP is supported")
    if not target.mesh.is_last_stage:
        return Draft(block_size)  # it gives this stage's engine the same limits
    layer = build(Weights(target.checkpoint, target.ops, target.dtype, mesh=target.mesh), target.model)
    return MtpDraft(
        block_size, Predictor(layer, target, target.model.head), Taps((layer.tap,), layer.state_width)
    )


class MtpDraft(Draft):
    """Drafts a token at a time, with an MTP layer or with one that runs like it."""

    def __init__(self, block_size: int, predictor: Predictor, taps: Taps) -> None:
        super().__init__(block_size)
        self.components = predictor.layer.components + predictor.carried.components
        self.taps = taps.layers
        self.block_rows = max(1, block_size - 1)  # even without a step, a row says where the sequence is
        self._predictor = predictor
        self._taps = taps

    def proposer(self, pool: Pool, inputs: Inputs) -> MtpProposer:
        return MtpProposer(self._predictor, pool, self.block_size, inputs)

    def extender(self, pool: Pool, inputs: Inputs) -> MtpExtend:
        return MtpExtend(self._predictor, self._taps, pool, inputs)
