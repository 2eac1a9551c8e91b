"""Gemma's projector, which averages a token's patches."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pdserve_worker.models.vision.parts import Linear, Norm


@dataclass(frozen=True)
class Pooler:
    norm: Norm  # in float32
    projection: Linear
    embedding_scale: float  # the text model multiplies all rows by it, but is meant to leave an image's alone
    affine: tuple[Tensor, Tensor] | None = None  # a factor and a term, before the norm

    @property
    def flops(self) -> int:
        return self.projection.flops

    def __call__(self, cells: Tensor) -> Tensor:
        pooled = cells.mean((1, 2), dtype=torch.float32)
        if self.affine:
            pooled = pooled * self.affine[0] + self.affine[1]
        return self.projection((self.norm(pooled) / self.embedding_scale).to(cells.dtype))
