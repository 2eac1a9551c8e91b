"""Barriers on which warps wait for each other, and prefetches that shorten their waits for memory."""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier


@gluon.jit
def new_barriers(count: gl.constexpr, arrivals: gl.constexpr = 1):
    barriers = gl.allocate_shared_memory(gl.int64, [count, 1], mbarrier.MBarrierLayout())
    for number in gl.static_range(count):
        mbarrier.init(barriers.index(number), count=arrivals)
    return barriers


@triton.jit
def bring_to_l2(addresses):
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [addresses], tl.int32, False, 1)
