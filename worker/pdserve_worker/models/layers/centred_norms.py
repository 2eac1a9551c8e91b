"""Loads the norms of families that store a norm's weight as its difference from one."""

from dataclasses import dataclass, fields
from typing import Self

from pdserve_kernels.interface import Norm
from pdserve_worker.models.layers.weights import Weights


@dataclass(frozen=True)
class CentredNorms(Weights):
    @classmethod
    def of(cls, weights: Weights) -> Self:
        return cls(**{field.name: getattr(weights, field.name) for field in fields(weights)})

    def norm(self, name: str, width: int, eps: float) -> Norm:
        return Norm(1 + self.tensor(f"{name}.weight", width), eps)
