"""Reads a tower's linear layers and norms. Every rank that has a tower holds all of it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, Self

import torch
from torch import Tensor
from torch.nn import functional

from pdserve_kernels.interface.vision import VisionOps
from pdserve_worker.checkpoint.reader import Checkpoint, Typical

Activation = Literal["gelu", "gelu_pytorch_tanh", "silu"]

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_pytorch_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}


@dataclass(frozen=True)
class Linear:
    ops: VisionOps
    weight: Any
    bias: Tensor | None
    flops: int  # for one row

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.ops.linear(x, self.weight, self.bias, residual)


@dataclass(frozen=True)
class Norm:
    """A layer norm, or without a bias an RMS norm."""

    weight: Tensor | None
    bias: Tensor | None
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        if self.bias is None:
            return functional.rms_norm(x, x.shape[-1:], self.weight, self.eps)
        return functional.layer_norm(x, x.shape[-1:], self.weight, self.bias, self.eps)


@dataclass(frozen=True)
class Mlp:
    up: Linear
    down: Linear
    activation: Activation
    is_gated: bool = False  # the first half of `up` gates the second

    @property
    def flops(self) -> int:
        return self.up.flops + self.down.flops

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        wide, activate = self.up(x), _ACTIVATIONS[self.activation]
        if not self.is_gated:
            return self.down(activate(wide), residual)
        gate, up = wide.chunk(2, dim=1)
        return self.down(activate(gate).mul_(up), residual)


@dataclass(frozen=True)
class TowerWeights:
    """Loads the modules under one prefix."""

    checkpoint: Checkpoint
    ops: VisionOps
    dtype: str  # of the text model's weights
    prefix: str = ""

    def under(self, name: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def stored(self, name: str, *shape: int, mean: float = 0.0, spread: float | None = None) -> Tensor:
        """A tensor by its whole name. `mean` and `spread` matter only in a random checkpoint."""
        return self.checkpoint.weight(self.prefix + name, *shape, typical=Typical(mean, spread))

    def tensor(self, name: str, *shape: int, mean: float = 0.0) -> Tensor:
        return self.stored(name, *shape, mean=mean).to(self.ops.device, self.ops.dtype)

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        return Linear(self.ops, self.ops.pack(weight), bias, 2 * weight.numel())

    def linear(self, names: str | list[str], outputs: int, inputs: int, *, bias: bool = True) -> Linear:
        """Several modules are stacked, and each has `outputs`."""
        names = [names] if isinstance(names, str) else names
        weight = torch.cat([self._matrix(name, outputs, inputs) for name in names])
        biases = [self.tensor(f"{name}.bias", outputs) for name in names if bias]
        return self.pack(weight, torch.cat(biases) if bias else None)

    def convolution(
        self, name: str, outputs: int, patch: int, *, frames: int = 0, bias: bool = True
    ) -> Linear:
        """One over whole patches. An image is a video whose `frames` are all equal."""
        shape = (outputs, 3, *[frames] * bool(frames), patch, patch)
        weight = self.stored(f"{name}.weight", *shape, spread=0.5 / patch)
        weight = weight.float().sum(2) if frames else weight
        return self.pack(weight.flatten(1), self.tensor(f"{name}.bias", outputs) if bias else None)

    def norm(self, name: str, width: int, eps: float, *, centres: bool = True) -> Norm:
        weight = self.tensor(f"{name}.weight", width, mean=1.0)
        return Norm(weight, self.tensor(f"{name}.bias", width) if centres else None, eps)

    def _matrix(self, name: str, outputs: int, inputs: int) -> Tensor:
        """A tower is small, so a quantised one is widened."""
        module = self.prefix + name
        if self.checkpoint.is_quantised(module):
            return self.checkpoint.packed(module, outputs, inputs, "linear").dequantise().float()
        return self.stored(f"{name}.weight", outputs, inputs)
