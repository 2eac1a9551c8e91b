"""Latent and sparse attention for Hopper, in Gluon. Each cached row is key and value for all heads.

One warpgroup gathers tiles of keys into a ring in shared memory. Two others compute: each scores half of a
tile's keys, and sums half of the columns. Triton's own plan has both score all keys.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from pdserve_kernels.cuda.triton.attention.softmax import finish, fold, weigh
from pdserve_kernels.cuda.triton.attention.splits import LEAST_PEAK, keys_of, segments_in, store_part

LINES, KEYS, WIDTH = gl.constexpr(64), gl.constexpr(64), gl.constexpr(512)
UNSEEN = gl.constexpr(2**30)  # the position of a hole
LOADER_REGISTERS = gl.constexpr(104)
_STAGES = gl.constexpr(2)
_SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16))
_BY_KEY = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, KEYS.value // 2, 16]))
_BY_COLUMN = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, WIDTH.value // 2, 16]))
BY_LINE = gl.constexpr(gl.SliceLayout(1, _BY_KEY.value))
IN_MEMORY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0]))


@gluon.jit
def tile(width: gl.constexpr):
    return gl.allocate_shared_memory(gl.bfloat16, [LINES, width], _SWIZZLED)


@gluon.jit
def tiles(width: gl.constexpr):
    return gl.allocate_shared_memory(gl.bfloat16, [_STAGES, KEYS, width], _SWIZZLED)


@gluon.jit
def new_ring():
    """For each stage, its keys' positions, a barrier that says it is full and one that says it is free."""
    positions = gl.allocate_shared_memory(gl.int32, [_STAGES, KEYS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    full = gl.allocate_shared_memory(gl.int64, [_STAGES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [_STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(_STAGES):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(free.index(stage), count=1)
    return positions, full, free


@gluon.jit
def claim(ring, count):
    """Returns the stage, once it is free."""
    mbarrier.wait(ring[2].index(count % _STAGES), (count // _STAGES & 1) ^ 1)
    return count % _STAGES


@gluon.jit
def hand_over(ring, stage, positions):
    ring[0].index(stage).store(positions)
    hopper.fence_async_shared()
    tl.debug_barrier()
    mbarrier.arrive(ring[1].index(stage), count=1)


@gluon.jit
def _add_tile(queries, keys, ring, staged, count, position, peak, total, mixed, scale):
    stage = count % _STAGES
    mbarrier.wait(ring[1].index(stage), count // _STAGES & 1)
    scores = gl.zeros([LINES, KEYS], gl.float32, _BY_KEY)
    for part in gl.static_range(len(keys)):
        across = keys[part].index(stage).permute((1, 0))
        scores = hopper.warpgroup_mma(queries[part], across, scores, use_acc=part > 0, is_async=True)
    is_seen = ring[0].index(stage).load(gl.SliceLayout(0, _BY_KEY))[None, :] <= position[:, None]
    scores = hopper.warpgroup_mma_wait(0, deps=[scores])
    weights, decay, peak, total = weigh(gl.where(is_seen, scores, -float("inf")), scale, peak, total)
    staged.store(weights.to(gl.bfloat16))
    mixed *= _by_column(decay)[:, None]
    hopper.fence_async_shared()
    tl.debug_barrier()
    mixing = hopper.warpgroup_mma(staged, keys[len(keys) - 1].index(stage), mixed, is_async=True)
    mixed = hopper.warpgroup_mma_wait(0, deps=[mixing])
    tl.debug_barrier()
    mbarrier.arrive(ring[2].index(stage), count=1)
    return peak, total, mixed


@gluon.jit
def _by_column(by_line):
    return gl.convert_layout(by_line, gl.SliceLayout(1, _BY_COLUMN), assert_trivial=True)


@gluon.jit
def attend(queries, keys, ring, position, first_peak, first_total, scale, span, least: gl.constexpr, outputs):
    """Takes this program's segments of `span`: a context's length, a first line, and a number of lines.

    `queries` and `keys` have parts, of which the last is the values. A program that has all segments folds
    them itself, and keeps what it has so far in its lines' one part, as the registers are full.
    """
    length, first_line, lines = span
    result, parts = outputs
    staged, segments, count = tile(KEYS), segments_in(length, least), 0
    lane = gl.arange(0, LINES, gl.SliceLayout(1, _BY_COLUMN))
    column = gl.arange(0, WIDTH, gl.SliceLayout(0, _BY_COLUMN))
    old_peak, old_total = _by_column(first_peak), _by_column(first_total)
    hopper.fence_async_shared()
    tl.debug_barrier()
    for segment in range(gl.program_id(1), segments, gl.num_programs(1)):
        peak, total = gl.where(segment == 0, first_peak, LEAST_PEAK), gl.where(segment == 0, first_total, 0.0)
        mixed = gl.zeros([LINES, WIDTH], gl.float32, _BY_COLUMN)
        start, stop = keys_of(segment, length, least)
        for _ in range(start, stop, KEYS):
            peak, total, mixed = _add_tile(
                queries, keys, ring, staged, count, position, peak, total, mixed, scale
            )
            count += 1
        new_peak, new_total = _by_column(peak), _by_column(total)
        if gl.num_programs(1) > 1:
            store_part(
                parts,
                segment,
                segments,
                first_line + lane,
                lane < lines,
                column,
                WIDTH,
                new_peak,
                new_total,
                mixed,
            )
        else:
            kept, is_line = (
                parts[0] + first_line * WIDTH + (lane * WIDTH)[:, None] + column[None, :],
                (lane < lines)[:, None],
            )
            if segment > 0:
                new_peak, new_total, mixed = fold(
                    old_peak, old_total, gl.load(kept, is_line), new_peak, new_total, mixed
                )
            old_peak, old_total = new_peak, new_total
            if segment < segments - 1:
                gl.store(kept, mixed, is_line)
            else:
                _store_lines(
                    result + first_line * WIDTH, finish(new_total, mixed), lines, queries[len(queries) - 1]
                )


@gluon.jit
def _store_lines(result, mixed, lines, staging):
    """Through shared memory, so that each thread has neighbouring values."""
    staging.store(mixed.to(gl.bfloat16))
    line = gl.arange(0, LINES, gl.SliceLayout(1, IN_MEMORY))[:, None]
    column = gl.arange(0, WIDTH, gl.SliceLayout(0, IN_MEMORY))[None, :]
    gl.store(result + line * WIDTH + column, staging.load(IN_MEMORY), line < lines)
