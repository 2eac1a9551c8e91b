"""The scalar functions that several kernels apply."""

import triton
import triton.language as tl


@triton.jit
def gelu(x):
    """With tanh's approximation, written as a sigmoid."""
    return x * tl.sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))


@triton.jit
def softplus(x):
    """The quotient cancels the rounding of `1 + small`."""
    small = tl.exp(-tl.abs(x))
    rounded = (small + 1) - 1
    return tl.maximum(x, 0.0) + tl.where(rounded == 0, small, tl.log(small + 1) * (small / rounded))
