"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of each matrix's gradients.

It needs far fewer examples than Adam. Muon does too, but its orthogonalisation would cost as much as a
whole small batch; here the bases are refreshed only now and then.
"""

import math

import torch
from torch import Tensor

_MOMENTUM_DECAY = 0.9
_VARIANCE_DECAY = 0.98
_COVARIANCE_DECAY = 0.95
_REFRESH_STEPS = 16
_EARLY_STEPS = (1, 2, 4, 8)


class Soap:
    """Updates one parameter. `sides` are the dimensions to rotate, -2 or -1; with none it is Adam."""

    def __init__(self, parameter: Tensor, rate: float, sides: tuple[int, ...] = ()) -> None:
        self._parameter = parameter.detach()
        self._rate = rate
        self._momentum = torch.zeros_like(self._parameter)  # both in the rotated basis
        self._variance = torch.zeros_like(self._parameter)
        stack = parameter.shape[:-2]
        self._bases = {side: torch.eye(parameter.shape[side]).repeat(*stack, 1, 1) for side in sides}
        self._covariances = {side: torch.zeros_like(basis) for side, basis in self._bases.items()}

    def state(self) -> dict[str, Tensor]:
        """The live tensors, so that copying into them restores a run."""
        return (
            {"value": self._parameter, "momentum": self._momentum, "variance": self._variance}
            | {f"basis{side}": basis for side, basis in self._bases.items()}
            | {f"covariance{side}": covariance for side, covariance in self._covariances.items()}
        )

    def update(self, gradient: Tensor, step: int, scale: float) -> None:
        """`step` counts from 1, and `scale` multiplies the rate."""
        if step == 1 or step % 2 == 0:
            for side, covariance in self._covariances.items():
                rows = gradient if side == -2 else gradient.mT
                covariance.mul_(_COVARIANCE_DECAY).add_(rows @ rows.mT)
        if self._bases and (step in _EARLY_STEPS or step % _REFRESH_STEPS == 0):
            self._refresh(exactly=step < _EARLY_STEPS[-1])
        gradient = self._rotated(gradient)
        self._momentum.lerp_(gradient, 1 - _MOMENTUM_DECAY)
        self._variance.mul_(_VARIANCE_DECAY).addcmul_(gradient, gradient, value=1 - _VARIANCE_DECAY)
        debias = math.sqrt(1 - _VARIANCE_DECAY**step) / (1 - _MOMENTUM_DECAY**step)
        # Just after a refresh the variances are only estimates, and a ratio can be huge.
        direction = (self._momentum / self._variance.sqrt().add_(1e-9)).clamp_(-1 / debias, 1 / debias)
        self._parameter.add_(self._rotated(direction, back=True), alpha=-scale * self._rate * debias)

    def _refresh(self, *, exactly: bool) -> None:
        """Once a basis is roughly right, one power iteration keeps it so."""
        for side, basis in self._bases.items():
            covariance = self._covariances[side]
            size = covariance.diagonal(0, -2, -1).mean(-1)[..., None, None].clamp(min=1e-30)
            damped = covariance / size + 1e-6 * torch.eye(basis.shape[-1])
            fresh = torch.linalg.eigh(damped)[1].flip(-1) if exactly else torch.linalg.qr(damped @ basis).Q
            change = basis.mT @ fresh
            self._momentum.copy_(_turned(self._momentum, change, side))
            self._variance.copy_(_turned(self._variance, change.square(), side))
            basis.copy_(fresh)

    def _rotated(self, matrix: Tensor, *, back: bool = False) -> Tensor:
        for side, basis in self._bases.items():
            matrix = _turned(matrix, basis.mT if back else basis, side)
        return matrix


def _turned(matrix: Tensor, basis: Tensor, side: int) -> Tensor:
    return basis.mT @ matrix if side == -2 else matrix @ basis
