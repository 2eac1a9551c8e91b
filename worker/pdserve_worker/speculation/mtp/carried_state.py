"""Keeps a draft extend's results for the next proposal, in the request's slot, so they travel with it."""

from typing import NamedTuple

import torch
from torch import Tensor

from pdserve_api.layout import Component
from pdserve_worker.cache.pool import Pool
from pdserve_worker.speculation.mtp.layer import MtpLayer


class FirstStep(NamedTuple):
    """The layer's results at each sequence's last committed position, as `[sequences, width]`."""

    state: Tensor
    token: Tensor  # the first proposal
    confidence: Tensor  # its probability
    seed: Tensor | None  # positions within the request, so they hold on any worker; all -1 if absent


class CarriedState:
    def __init__(self, layer: MtpLayer, index: int) -> None:
        shapes = [
            ("draft_hidden", layer.state_width, "float32"),  # wide enough for any device's activations
            ("draft_token", 1, "int32"),
            ("draft_confidence", 1, "float32"),
            ("dsa_topk_indices", layer.seed_width, "int32"),
        ]
        self.components = tuple(
            Component(name=name, layer=index, width=width, row_format=dtype, kind="latest")
            for name, width, dtype in shapes
            if width
        )
        self._last_token = layer.embedding.outputs - 1

    def write(self, pool: Pool, slots: Tensor, first: FirstStep) -> None:
        present = (values for values in first if values is not None)
        for component, values in zip(self.components, present, strict=True):
            stored = pool[component][:, 0, 0]
            stored[slots] = values.to(stored.dtype)

    def read(self, pool: Pool, slots: Tensor, last: Tensor) -> FirstStep:
        """`last` has the last committed positions. Padding reads junk, so indices are put in bounds."""
        state, token, confidence, *seed = (
            pool[each][:, 0, 0].index_select(0, slots) for each in self.components
        )
        usable = _usable(seed[0], last[:, None]) if seed else None
        return FirstStep(state, token.clamp(0, self._last_token), confidence, usable)


def _usable(seed: Tensor, last: Tensor) -> Tensor:
    """An absent seed stands for the latest positions. No rank or recorded graph has a branch to take."""
    width = seed.shape[1]
    latest = (last + 1 - width).clamp(min=0) + torch.arange(width, dtype=seed.dtype, device=seed.device)
    chosen = torch.where(seed[:, :1] < 0, latest, seed)
    return torch.where((chosen < 0) | (chosen > last), -1, chosen)
