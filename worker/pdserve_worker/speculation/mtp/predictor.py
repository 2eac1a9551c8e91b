"""Draws tokens from the MTP layer's state, in the first step and the later ones."""

import torch
from torch import Tensor

from pdserve_kernels.interface import Matrix, SamplingRows
from pdserve_worker.distributed.ops import logits_of_own_rows
from pdserve_worker.speculation.interface import Target
from pdserve_worker.speculation.mtp.carried_state import CarriedState
from pdserve_worker.speculation.mtp.layer import MtpLayer
from pdserve_worker.speculation.own_sequences import OwnSequences


class Predictor:
    def __init__(
        self, layer: MtpLayer, target: Target, head: Matrix, token_ids: Tensor | None = None
    ) -> None:
        """`token_ids` has the target's id for each column of a reduced head, in ascending order."""
        self.layer = layer
        self.carried = CarriedState(layer, target.model.layer_count)
        self.ops = target.ops
        self._group = target.mesh.tensor
        self._head = head
        self._token_ids = token_ids

    def draw(self, state: Tensor, sampling: SamplingRows) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's token, drawn with the target's noise, then its probability, and this rank's logits."""
        own = OwnSequences(self._group, len(state))
        logits = logits_of_own_rows(
            self.ops, self._group, own.padded(self.layer.head_input(state)), self._head
        )
        tokens = self.ops.sample(logits, own.sampling(sampling), token_ids=(ids := self._token_ids))
        columns = tokens if ids is None else torch.searchsorted(ids, tokens, out_int32=True)
        return own.gather(tokens), own.gather(self.ops.logprobs(logits, columns, 0)[0].exp()), logits
