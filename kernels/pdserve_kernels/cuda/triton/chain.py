"""Programmatic dependent launch: a kernel starts while the one before it still runs.

A kernel joins in by taking `chained`, which `launch` fills in. Until it has waited it may read only
weights and what is settled, and write nothing. Data is settled if the previous kernel waited for it before
it let this one start.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def wait_for_previous(chained: tl.constexpr):
    if chained:
        gdc_wait()


@triton.jit
def let_next_start(chained: tl.constexpr):
    """Only for short kernels. Beside a long one, the next would be placed unevenly on the multiprocessors."""
    if chained:
        gdc_launch_dependents()


@triton.jit
def load_settled(pointers, mask):
    """Reads before the wait, past L1, which may still hold what an earlier kernel saw there."""
    return tl.load(pointers, mask, 0.0, cache_modifier=".cg")
