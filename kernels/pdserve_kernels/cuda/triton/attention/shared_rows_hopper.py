"""Latent and sparse attention for Hopper, in Gluon. Each cached row is key and value for all heads.

A loader gathers tiles of keys into a ring in shared memory. Two warpgroups compute, and each sums one `half`
of the columns. The first also scores the keys, and hands their weights to the second.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from pdserve_kernels.cuda.triton.attention.softmax import finish, weigh
from pdserve_kernels.cuda.triton.waiting import new_barriers

LINES, KEYS, WIDTH, HALF = gl.constexpr(64), gl.constexpr(64), gl.constexpr(512), gl.constexpr(256)
UNSEEN = gl.constexpr(2**30)  # the position of a hole
_STAGES = gl.constexpr(2)
_SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16))
_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
BY_KEY = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEYS.value, 16]))
BY_COLUMN = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HALF.value, 16]))
BY_LINE = gl.constexpr(gl.SliceLayout(1, BY_KEY.value))
IN_MEMORY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


@gluon.jit
def tile(width: gl.constexpr):
    return gl.allocate_shared_memory(gl.bfloat16, [LINES, width], _SWIZZLED)


@gluon.jit
def tiles(width: gl.constexpr):
    return gl.allocate_shared_memory(gl.bfloat16, [_STAGES, KEYS, width], _SWIZZLED)


@gluon.jit
def new_ring():
    """For each stage, its keys' positions, a barrier that says it is full and one that says it is free."""
    positions = gl.allocate_shared_memory(gl.int32, [_STAGES, KEYS], _PLAIN)
    return positions, new_barriers(_STAGES, 1), new_barriers(_STAGES, 2)


@gluon.jit
def new_link():
    """A tile's weights; each line's decay, peak and total; and barriers for those and for the queries."""
    return tile(KEYS), gl.allocate_shared_memory(gl.float32, [3, LINES], _PLAIN), new_barriers(2, 1)


@gluon.jit
def claim(ring, count):
    """Returns the stage, once it is free."""
    mbarrier.wait(ring[2].index(count % _STAGES), (count // _STAGES & 1) ^ 1)
    return count % _STAGES


@gluon.jit
def hand_over(ring, stage, positions):
    ring[0].index(stage).store(positions)
    _announce(ring[1].index(stage))


@gluon.jit
def take(ring, count):
    """Returns the stage, once it is full."""
    mbarrier.wait(ring[1].index(count % _STAGES), count // _STAGES & 1)
    return count % _STAGES


@gluon.jit
def release(ring, count):
    tl.debug_barrier()
    mbarrier.arrive(ring[2].index(count % _STAGES), count=1)


@gluon.jit
def _announce(barrier):
    hopper.fence_async_shared()
    tl.debug_barrier()
    mbarrier.arrive(barrier, count=1)


@gluon.jit
def in_memory(first_column: gl.constexpr, width: gl.constexpr):
    """A tile's lines and columns, with neighbouring columns in each thread."""
    column = first_column + gl.arange(0, width, gl.SliceLayout(0, IN_MEMORY))[None, :]
    return gl.arange(0, LINES, gl.SliceLayout(1, IN_MEMORY)), column


@gluon.jit
def stage_queries(half: gl.constexpr, memory, values, turn):
    """`memory` is the queries, the keys, the ring and the link. Of the first two, the last part is widest."""
    queries, _, _, link = memory
    queries[len(queries) - 1].slice(half * HALF, HALF, dim=1).store(values)
    if half == 1:
        _announce(link[2].index(1))
    else:
        hopper.fence_async_shared()
        tl.debug_barrier()
        mbarrier.wait(link[2].index(1), turn & 1)


@gluon.jit
def score(memory, count, position):
    queries, keys, ring, _ = memory
    stage, scores = take(ring, count), gl.zeros([LINES, KEYS], gl.float32, BY_KEY)
    for part in gl.static_range(len(keys)):
        across = keys[part].index(stage).permute((1, 0))
        scores = hopper.warpgroup_mma(queries[part], across, scores, use_acc=part > 0, is_async=True)
    key = ring[0].index(stage).load(gl.SliceLayout(0, BY_KEY))[None, :]
    return gl.where(key <= position[:, None], hopper.warpgroup_mma_wait(0, deps=[scores]), -float("inf"))


@gluon.jit
def by_column(by_line):
    return gl.convert_layout(by_line, gl.SliceLayout(1, BY_COLUMN), assert_trivial=True)


@gluon.jit
def add_tiles(half: gl.constexpr, memory, done, steps, position, peak, total, scale):
    """One softmax over the ring's next tiles. Returns its state, with this half of the columns."""
    _, keys, ring, link = memory
    staged, states, barriers = link
    mixed = gl.zeros([LINES, HALF], gl.float32, BY_COLUMN)
    for step in range(steps):
        count = done + step  # Triton 3.6 drops what an outer loop carries only into an inner one's bounds
        if half == 0:
            weights, decay, peak, total = weigh(score(memory, count, position), scale, peak, total)
            claim(ring, count + 1)  # the second warpgroup is done with the weights before these
            staged.store(weights.to(gl.bfloat16))
            states.index(0).store(decay)
            states.index(1).store(peak)
            states.index(2).store(total)
            _announce(barriers.index(0))
        else:
            mbarrier.wait(barriers.index(0), count & 1)
            decay = states.index(0).load(BY_LINE)
            peak, total = states.index(1).load(BY_LINE), states.index(2).load(BY_LINE)
        values = keys[len(keys) - 1].index(count % _STAGES).slice(half * HALF, HALF, dim=1)
        mixing = hopper.warpgroup_mma(staged, values, mixed * by_column(decay)[:, None], is_async=True)
        mixed = hopper.warpgroup_mma_wait(0, deps=[mixing])
        release(ring, count)
    return by_column(peak), by_column(total), mixed


@gluon.jit
def store_lines(half: gl.constexpr, memory, result, lines, total, mixed):
    """Through the queries' memory, so that each thread has neighbouring values."""
    staging = memory[0][len(memory[0]) - 1].slice(half * HALF, HALF, dim=1)
    staging.store(finish(total, mixed).to(gl.bfloat16))
    line, column = in_memory(half * HALF, HALF)
    gl.store(result + line[:, None] * WIDTH + column, staging.load(IN_MEMORY), (line < lines)[:, None])
