"""Defines a test case for an op, and measures its error against the reference."""

import math
import timeit
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from pdserve_kernels.interface import Ops
from pdserve_kernels.reference import ReferenceOps

# For `error`, by the narrowest type that the inputs were rounded to: a few of its roundings.
TOLERANCE = {torch.float32: 3e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class Draw:
    """Seeded inputs, the same on every device. On the meta device they cost nothing."""

    def __init__(self, device: torch.device, dtype: torch.dtype, activation_dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype  # of weights and caches
        self.activation_dtype = activation_dtype
        self.generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int, scale: float = 1.0, dtype: torch.dtype = torch.float32) -> Tensor:
        if self.device.type == "meta":
            return torch.empty(shape, dtype=dtype, device=self.device)
        return torch.randn(shape, generator=self.generator).mul_(scale).to(self.device, dtype)

    def activations(self, *shape: int, scale: float = 1.0) -> Tensor:
        return self.normal(*shape, scale=scale, dtype=self.dtype).to(self.activation_dtype)

    def below(self, limit: int, *shape: int) -> Tensor:
        return self.ints(torch.randint(limit, shape, generator=self.generator))

    def ints(self, values: object) -> Tensor:
        return torch.as_tensor(values, dtype=torch.int32).to(self.device)


@dataclass(frozen=True, slots=True)
class Call:
    run: Callable[[], Tensor | tuple[Tensor, ...]]  # idempotent; returns all that the op wrote
    moved_bytes: int  # the least that the op must read and write

    def seconds(self, device: torch.device) -> float:
        """The best of several runs. On a GPU that is device time, from a cold cache."""
        if device.type != "cuda":
            return min(timeit.repeat(self.run, number=1, repeat=3))
        from triton.testing import do_bench

        return float(do_bench(self.run, warmup=5, rep=20, return_mode="min")) / 1000


@dataclass(frozen=True, slots=True)
class Case:
    op: str
    label: str
    prepare: Callable[[Ops, Draw], Call]

    def __str__(self) -> str:
        return f"{self.op}: {self.label}"

    def call(self, ops: Ops, dtype: torch.dtype) -> Call:
        return self.prepare(ops, Draw(ops.device, dtype, ops.activation_dtype))

    def error(self, ops: Ops, dtype: torch.dtype, call: Call | None = None) -> float:
        """The worst error of any result, against the reference on the same device and inputs."""
        actual = (call or self.call(ops, dtype)).run()
        draw = Draw(ops.device, dtype, ops.activation_dtype)
        expected = self.prepare(ReferenceOps(ops.device, dtype), draw).run()
        if isinstance(actual, Tensor) and isinstance(expected, Tensor):
            return error(actual, expected)
        return max(error(*pair) for pair in zip(actual, expected, strict=True))


def error(actual: Tensor, expected: Tensor) -> float:
    """Relative to each value plus the typical one. Shapes, integers, NaN and infinities must be equal."""
    if actual.shape != expected.shape or actual.is_floating_point() != expected.is_floating_point():
        return math.inf
    if not expected.is_floating_point():
        return 0.0 if torch.equal(actual, expected) else math.inf
    actual, expected = actual.double(), expected.double()
    finite = expected.isfinite()
    if not torch.where(finite, actual.isfinite(), actual.isclose(expected, equal_nan=True)).all():
        return math.inf
    actual, expected = actual[finite], expected[finite]
    if torch.equal(actual, expected):
        return 0.0
    return float(((actual - expected).abs() / (expected.abs() + expected.square().mean().sqrt())).max())
