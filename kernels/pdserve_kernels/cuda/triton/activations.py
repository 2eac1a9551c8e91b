"""The scalar functions that several kernels apply."""

from dataclasses import dataclass

import triton
import triton.language as tl


@dataclass(frozen=True)
class Gating:
    """How a gate opens its value, as a kernel's constant. The formulas are those of `Ops.moe.experts`."""

    activation: str = "silu"
    limit: float | None = None
    soft_gate_limit: float | None = None
    soft_up_limit: float | None = None


@triton.jit
def gelu(x):
    """With tanh's approximation, written as a sigmoid."""
    return x / (1 + tl.exp(-x * (1.5957691216057308 + 0.07135481627260025 * x * x)))


@triton.jit
def softplus(x):
    """The quotient cancels the rounding of `1 + small`."""
    small = tl.exp(-tl.abs(x))
    rounded = (small + 1) - 1
    return tl.maximum(x, 0.0) + tl.where(rounded == 0, small, tl.log(small + 1) * (small / rounded))


@triton.jit
def _softly_limited(x, limit: tl.constexpr):
    """`limit * tanh(x / limit)`. Near zero, where the quotient would cancel, a series takes over."""
    x *= 1 / limit
    square = x * x
    series = x * (1 - square * (1 / 3 - square * (2 / 15 - square * (17 / 315))))
    return limit * tl.where(square < 0.04, series, 1 - 2 / (tl.exp(2 * x) + 1))


@triton.jit
def opened(gate, up, gating: tl.constexpr):
    if gating.limit is not None:
        gate = tl.where(gate > gating.limit, gating.limit, gate)  # unlike `tl.minimum`, this keeps NaN
        up = tl.where(up > gating.limit, gating.limit, tl.where(up < -gating.limit, -gating.limit, up))
    if gating.soft_gate_limit is not None:
        gate = _softly_limited(gate, gating.soft_gate_limit) / (1 + tl.exp(-gate))
        result = gate * _softly_limited(up, gating.soft_up_limit)
    elif gating.activation == "gelu":
        result = gelu(gate) * up
    elif gating.activation == "swigluoai":
        result = gate / (1 + tl.exp(-1.702 * gate)) * (up + 1)
    else:
        result = gate / (1 + tl.exp(-gate)) * up
    return result
