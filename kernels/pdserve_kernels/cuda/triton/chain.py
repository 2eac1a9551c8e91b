"""Programmatic dependent launch: a kernel starts while the one before it still runs.

A kernel joins in by taking `chained`, which `launch` fills in. Until it has waited it may read only
weights, and write nothing.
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
