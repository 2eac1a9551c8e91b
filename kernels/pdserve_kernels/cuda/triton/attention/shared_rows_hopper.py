"""Latent and sparse attention for Hopper, in Gluon. Each cached row is key and value for all heads.

A tile of keys passes through four warpgroups. The loader gathers it into a ring in shared memory, and the
scorer adds its weights. Two mixers then each sum one `half` of the columns, while the next tile is scored.
A program's `memory` is the parts of the queries, those of the keys, the ring and the link.
"""

import torch
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from pdserve_kernels.cuda.triton.attention.softmax import finish, weigh
from pdserve_kernels.cuda.triton.waiting import new_barriers

LINES, KEYS, WIDTH, HALF = gl.constexpr(64), gl.constexpr(64), gl.constexpr(512), gl.constexpr(256)
UNSEEN = gl.constexpr(2**30)  # the position of a hole
_STAGES = gl.constexpr(2)
SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16))
_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
BY_KEY = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEYS.value, 16]))
# One instruction for a whole half needs more than the threads' mean of registers, which ptxas refuses.
BY_COLUMN = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HALF.value // 2, 16]))
BY_LINE = gl.constexpr(gl.SliceLayout(1, BY_KEY.value))
IN_MEMORY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


def aligned(queries: Tensor) -> Tensor:
    """Asynchronous copies need strides that Triton knows to be multiples of 16."""
    is_aligned = all(size % 16 == 0 for size in (queries.storage_offset(), *queries.stride()[:-1]))
    return queries if is_aligned else queries.clone(memory_format=torch.contiguous_format)


@gluon.jit
def tile(width: gl.constexpr, height: gl.constexpr = LINES):
    return gl.allocate_shared_memory(gl.bfloat16, [height, width], SWIZZLED)


@gluon.jit
def tiles(width: gl.constexpr):
    return gl.allocate_shared_memory(gl.bfloat16, [_STAGES, KEYS, width], SWIZZLED)


@gluon.jit
def new_ring():
    """For each stage, its keys' positions, a barrier that says it is full and one that says it is free."""
    positions = gl.allocate_shared_memory(gl.int32, [_STAGES, KEYS], _PLAIN)
    return positions, new_barriers(_STAGES, 1), new_barriers(_STAGES, 2)


@gluon.jit
def new_link(weights):
    """For each stage, its weights, each line's decay, peak and total, and a barrier that says so."""
    return weights, gl.allocate_shared_memory(gl.float32, [3 * _STAGES, LINES], _PLAIN), new_barriers(_STAGES)


@gluon.jit
def claim(ring, count):
    """Returns the stage, once it is free."""
    mbarrier.wait(ring[2].index(count % _STAGES), (count // _STAGES & 1) ^ 1)
    return count % _STAGES


@gluon.jit
def hand_over(ring, stage):
    _announce(ring[1].index(stage))


@gluon.jit
def release(ring, count, is_done=True):
    tl.debug_barrier()
    mbarrier.arrive(ring[2].index(count % _STAGES), count=1, pred=is_done)


@gluon.jit
def _announce(barrier):
    hopper.fence_async_shared()
    tl.debug_barrier()
    mbarrier.arrive(barrier, count=1)


@gluon.jit
def in_memory(first_column: gl.constexpr, width: gl.constexpr, height: gl.constexpr = LINES):
    """A tile's lines and columns, with neighbouring columns in each thread."""
    column = first_column + gl.arange(0, width, gl.SliceLayout(0, IN_MEMORY))[None, :]
    return gl.arange(0, height, gl.SliceLayout(1, IN_MEMORY)), column


@gluon.jit
def copy_rows(target, firsts, is_row):
    """Starts to fill a tile, with zeros where there is no row."""
    column = in_memory(0, target.shape[1])[1]
    async_copy.async_copy_global_to_shared(target, firsts + column, is_row[:, None])


@gluon.jit
def await_copies():
    async_copy.commit_group()
    async_copy.wait_group(0)
    hopper.fence_async_shared()
    tl.debug_barrier()


@gluon.jit
def start_scoring(queries, keys, layout: gl.constexpr):
    count: gl.constexpr = keys[0].shape[0]
    scores = gl.zeros([LINES, count], gl.float32, layout)
    for part in gl.static_range(len(keys)):
        across = keys[part].permute((1, 0))
        scores = hopper.warpgroup_mma(queries[part], across, scores, use_acc=part > 0, is_async=True)
    return scores


@gluon.jit
def weigh_tiles(memory, done, steps, position, peak, total, scale):
    """The scorer's side of one softmax over the ring's next tiles."""
    queries, keys, ring, link = memory
    for step in range(steps):
        count = done + step  # Triton 3.6 drops what an outer loop carries only into an inner one's bounds
        stage, parts = count % _STAGES, ()
        mbarrier.wait(ring[1].index(stage), count // _STAGES & 1)
        for part in gl.static_range(len(keys)):
            parts += (keys[part].index(stage),)  # type: ignore[assignment]
        scoring = start_scoring(queries, parts, BY_KEY)
        scores = hopper.warpgroup_mma_wait(0, deps=[scoring])
        key = ring[0].index(stage).load(gl.SliceLayout(0, BY_KEY))[None, :]
        scores = gl.where(key <= position[:, None], scores, -float("inf"))
        weights, decay, peak, total = weigh(scores, scale, peak, total)
        tl.debug_barrier()  # the weights may take the place of a part of the keys
        link[0].index(stage).store(weights.to(gl.bfloat16))
        link[1].index(3 * stage).store(decay)
        link[1].index(3 * stage + 1).store(peak)
        link[1].index(3 * stage + 2).store(total)
        _announce(link[2].index(stage))


@gluon.jit
def _values(half: gl.constexpr, memory, count):
    return memory[1][len(memory[1]) - 1].index(count % _STAGES).slice(half * HALF, HALF, dim=1)


@gluon.jit
def mix_tiles(half: gl.constexpr, memory, done, steps):
    """A mixer's side of that softmax, of one tile or more. Returns its state, and holds the last tile."""
    ring, link = memory[2], memory[3]
    by_line: gl.constexpr = gl.SliceLayout(1, BY_COLUMN)
    mixed = gl.zeros([LINES, HALF], gl.float32, BY_COLUMN)
    for step in range(steps):
        count = done + step
        stage = count % _STAGES
        mbarrier.wait(link[2].index(stage), count // _STAGES & 1)
        mixed *= link[1].index(3 * stage).load(by_line)[:, None]
        mixing = hopper.warpgroup_mma(
            link[0].index(stage), _values(half, memory, count), mixed, is_async=True
        )
        mixed = hopper.warpgroup_mma_wait(0, deps=[mixing])
        release(ring, count, step < steps - 1)
    last = (done + steps - 1) % _STAGES
    return link[1].index(3 * last + 1).load(by_line), link[1].index(3 * last + 2).load(by_line), mixed


@gluon.jit
def store_lines(half: gl.constexpr, memory, count, result, lines, total, mixed):
    """Through the tile that the mixer holds, so that each thread has neighbouring values. Releases it."""
    staging = _values(half, memory, count)
    staging.store(finish(total, mixed).to(gl.bfloat16))
    values = staging.load(IN_MEMORY)
    release(memory[2], count)
    line, column = in_memory(half * HALF, HALF)
    gl.store(result + line[:, None] * WIDTH + column, values, (line < lines)[:, None])
