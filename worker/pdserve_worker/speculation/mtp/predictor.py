"""Draws tokens from the MTP layer's state with the target's head, in the first step and the later ones."""

from torch import Tensor

from pdserve_kernels.interface import SamplingRows
from pdserve_worker.speculation.interface import Target
from pdserve_worker.speculation.mtp.carried_state import CarriedState
from pdserve_worker.speculation.mtp.layer import MtpLayer


class Predictor:
    def __init__(self, layer: MtpLayer, target: Target) -> None:
        self.layer = layer
        self.carried = CarriedState(layer, target.model.layer_count)
        self.ops = target.ops
        self._head = target.model.head

    def draw(self, state: Tensor, sampling: SamplingRows) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's token, drawn with the target's noise, then its probability, and the logits."""
        logits = self.ops.logits(self.layer.head_input(state), self._head)
        tokens = self.ops.sample(logits, sampling)
        return tokens, self.ops.logprobs(logits, tokens, 0)[0].exp(), logits
