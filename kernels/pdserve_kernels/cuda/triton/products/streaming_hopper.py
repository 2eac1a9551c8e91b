"""Multiplies a few lines by weights that tensor cores take as they are, in Gluon, for Hopper.

One warp has the copy engine fill a ring with *blocks* of 128 bytes of each output, and starts before the
previous kernel has ended. The sums are those of `tiled_product_kernel`, bit for bit.

The tensor cores take at least 64 outputs. A narrower tile gives a small weight more programs, and they then
read on into the ring, for sums that nobody stores.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from pdserve_kernels.cuda.triton.chain import let_next_start, wait_for_previous
from pdserve_kernels.cuda.triton.products.inputs import magnitudes, quotients, scales_for
from pdserve_kernels.cuda.triton.products.job import locate
from pdserve_kernels.cuda.triton.products.rings import LOADER_REGISTERS, finish, places, prefetch, ring_of
from pdserve_kernels.cuda.triton.products.tiled import BLOCK
from pdserve_kernels.cuda.triton.waiting import new_barriers

CHUNK = gl.constexpr(16)  # blocks whose scales, or whose inputs, the threads prepare at once
_LEAST_OUTPUTS = gl.constexpr(64)
_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
_FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def _fetch(tiles, ring, full, first, step, blocks: gl.constexpr):
    stage = step % full.shape[0]
    for block in gl.static_range(blocks):
        place = [first[0], first[1] + (step * blocks + block) * ring.shape[2]]
        tma.async_copy_global_to_shared(tiles, place, full.index(stage), ring.index(stage * blocks + block))


@gluon.jit
def _load(sources, rings, full, free, firsts, steps, blocks: gl.constexpr, waits: gl.constexpr):
    """The first three have an entry for the weight, and one for the lines unless they stay resident."""
    stages: gl.constexpr = full.shape[0]
    rows: gl.constexpr = rings[0].shape[1] + (len(sources) - 1) * rings[1].shape[1]
    for step in range(gl.minimum(stages, steps)):
        mbarrier.expect(full.index(step), blocks * rows * BLOCK)
        _fetch(sources[0], rings[0], full, firsts[0], step, blocks)
    wait_for_previous(waits)
    for step in range(steps):
        if step >= stages:
            mbarrier.wait(free.index(step % stages), (step // stages & 1) ^ 1)
            mbarrier.expect(full.index(step % stages), blocks * rows * BLOCK)
            _fetch(sources[0], rings[0], full, firsts[0], step, blocks)
        if len(sources) > 1:
            _fetch(sources[1], rings[1], full, firsts[1], step, blocks)


@gluon.jit
def _table(parts):
    """Puts chunks of scales `[CHUNK, width]` in shared memory, where each block can index its own."""
    width: gl.constexpr = parts[0].shape[1]
    table = gl.allocate_shared_memory(gl.float32, [len(parts), CHUNK, width], _PLAIN)
    for chunk in gl.static_range(len(parts)):
        table.index(chunk).store(parts[chunk])
    return table._reinterpret(gl.float32, [len(parts) * CHUNK, width], _FLAT)


@gluon.jit
def _read_table(scales, stride, count, blocks, width: gl.constexpr, chunks: gl.constexpr):
    """Takes `count` scales for each block, and `stride` from block to block."""
    layout: gl.constexpr = gl.BlockedLayout([1, 1], [4, 8], [4, 1], [1, 0])
    row, parts = gl.arange(0, width, gl.SliceLayout(0, layout))[None, :], ()
    for chunk in gl.static_range(chunks):
        block = chunk * CHUNK + gl.arange(0, CHUNK, gl.SliceLayout(1, layout))[:, None]
        parts += (gl.load(scales + block * stride + row, (row < count) & (block < blocks), 0.0),)  # type: ignore[assignment]
    return _table(parts)


@gluon.jit
def _round_line(line, inputs, x_ring, by_block: gl.constexpr):
    """Leaves the codes in the first row of each block, which is not swizzled. Returns the scales."""
    chunks: gl.constexpr = x_ring.shape[0] // CHUNK
    layout: gl.constexpr = gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0])
    block, column = places(0, 0, gl.zeros([CHUNK, BLOCK], gl.int32, layout))
    place, values, scales = block[:, None] * BLOCK + column[None, :], (), ()
    for chunk in gl.static_range(chunks):
        at = chunk * CHUNK * BLOCK + place
        values += (gl.load(line + at, at < inputs, 0.0).to(gl.float32),)  # type: ignore[assignment]
    if not by_block:
        largest = gl.zeros([CHUNK, BLOCK], gl.int32, layout)
        for chunk in gl.static_range(chunks):
            largest = gl.maximum(largest, magnitudes(values[chunk]))
        scale = scales_for(gl.max(gl.max(largest, 1), 0))
    rows = x_ring._reinterpret(x_ring.dtype, [chunks, CHUNK, x_ring.shape[1] * BLOCK], _PLAIN)
    for chunk in gl.static_range(chunks):
        if by_block:
            scale = scales_for(gl.max(magnitudes(values[chunk]), 1))[:, None]
            scales += (scale,)  # type: ignore[assignment]
        rows.index(chunk).slice(0, BLOCK, dim=1).store(quotients(values[chunk], scale).to(x_ring.dtype))
    hopper.fence_async_shared()
    return _table(scales) if by_block else scale


@gluon.jit
def _scales(tables, block, like):
    """Takes tables for the lines, for the outputs, and perhaps for the odd outputs."""
    by_output: gl.constexpr = gl.SliceLayout(1, like.type.layout)
    own = tables[1].index(block).load(by_output)
    if len(tables) > 2:
        own = gl.where(places(0, 0, like)[0] % 2 == 0, own, tables[2].index(block).load(by_output))
    return own[:, None] * tables[0].index(block).load(gl.SliceLayout(0, like.type.layout))[None, :]


@gluon.jit
def _multiply(rings, full, free, steps, tables, zeros, blocks: gl.constexpr, is_resident: gl.constexpr):
    stages: gl.constexpr = full.shape[0]
    total = zeros
    # With a path around the loop, the assembler would wait after every instruction.
    for step in range(gl.maximum(steps, 1)):
        stage, parts, scales, adding = step % stages, (), (), total
        mbarrier.wait(full.index(stage), step // stages & 1)
        for block in gl.static_range(blocks):
            weight = rings[0].index(stage * blocks + block)
            weight = weight._reinterpret(weight.dtype, [zeros.shape[0], weight.shape[1]], weight.layout)
            x = rings[1].index((step if is_resident else stage) * blocks + block).permute((1, 0))
            if tables is None:
                adding = hopper.warpgroup_mma(weight, x, adding, is_async=True)
            else:
                parts += (hopper.warpgroup_mma(weight, x, zeros, use_acc=False, is_async=True),)  # type: ignore[assignment]
        if tables is None:
            total = hopper.warpgroup_mma_wait(0, deps=[adding])
        else:
            for block in gl.static_range(blocks):
                scales += (_scales(tables, step * blocks + block, zeros),)  # type: ignore[assignment]
            for block in gl.static_range(blocks):
                part = hopper.warpgroup_mma_wait(blocks - 1 - block, deps=[parts[block]])
                total = gl.fma(part, scales[block], total)
        tl.debug_barrier()
        mbarrier.arrive(free.index(stage), count=1)
    return total


@gluon.jit
def _compute(rings, full, free, steps, tile, scaling, sizes, ending, settings: gl.constexpr):
    gating: gl.constexpr = settings[0]
    chunks: gl.constexpr = settings[2]
    late: gl.constexpr = settings[3]
    chained: gl.constexpr = settings[4]
    lines: gl.constexpr = rings[1].shape[1]
    matrix, first_row, stop, first_output, _, group = tile
    line, x_scales, block_scales = scaling
    outputs, inputs, rows = sizes
    prefetch(ending[0], tile, outputs)
    prefetch(ending[1], tile, outputs)
    if block_scales is not None:
        weights: gl.constexpr = 1 if gating is None else 2
        across, by_output = inputs // BLOCK, ()
        down = matrix * gl.cdiv(outputs, weights * BLOCK) + first_output // (weights * BLOCK)
        for each in gl.static_range(weights):
            own = block_scales + (down * weights + each) * across
            by_output += (_read_table(own, 1, 1, across, 1, chunks),)  # type: ignore[assignment]

    wait_for_previous(chained and not late)
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, lines, rings[0].shape[2] // 4])
    zeros = gl.zeros([max(_LEAST_OUTPUTS, rings[0].shape[1]), lines], gl.float32, layout)
    if line is not None:
        by_line = _round_line(line + group * inputs, inputs, rings[1], block_scales is not None)
        tl.debug_barrier()
    elif block_scales is not None:
        own = x_scales + group * across * rows + first_row
        by_line = _read_table(own, rows, stop - first_row, across, lines, chunks)
    elif x_scales is not None:
        row = places(0, first_row, zeros)[1]
        by_line = gl.load(x_scales + row, row < stop, 0.0)[None, :]
    tables = None if block_scales is None else (by_line,) + by_output  # noqa: RUF005 (Triton cannot unpack)
    let_next_start(chained and settings[5] and not late)
    total = _multiply(rings, full, free, steps, tables, zeros, settings[1], line is not None)
    if block_scales is None and (line is not None or x_scales is not None):
        total *= by_line
    wait_for_previous(chained and late)
    let_next_start(chained)
    sums = gl.convert_layout(gl.permute(total, (1, 0)), gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0]))
    finish(sums, tile, first_output, outputs, ending, gating, rearranges=False)


@gluon.jit(do_not_specialize=["rows"])
def streaming_product_kernel(
    x,  # instead of `x_tiles` and `x_scales`, if a tile has one line, which its program rounds to FP8
    x_tiles,
    weight_tiles,
    x_scales,
    block_scales,
    entries,
    factors,
    biases,
    addend,
    result,
    x_stride,
    addend_stride,
    rows,
    outputs,
    width,  # of the result
    group_outputs,
    inputs,
    gating: gl.constexpr,
    lines: gl.constexpr,
    blocks: gl.constexpr,  # of a stage
    chunks: gl.constexpr,
    stages: gl.constexpr,
    settled: gl.constexpr,
    late: gl.constexpr,
    brief: gl.constexpr,  # so the next kernel may start beside it
    chained: gl.constexpr,
):
    wait_for_previous(chained and not settled)
    height: gl.constexpr = weight_tiles.block_shape[0]
    found = locate(gl.program_id(0), entries, rows, outputs, group_outputs, lines, height)
    matrix, first_row, stop, first_output, end, group = found
    if first_row < stop:
        tile = (matrix, first_row, stop, first_output, gl.minimum(end, first_output + height), group)
        ring = ring_of(weight_tiles, stages * blocks + (_LEAST_OUTPUTS - 1) // height)
        if x is None:
            line, rings = None, (ring, ring_of(x_tiles, stages * blocks))
        else:
            resident = gl.allocate_shared_memory(ring.dtype, [chunks * CHUNK, lines, BLOCK], ring.layout)
            line, rings = x + first_row * x_stride, (ring, resident)
        sources = (weight_tiles, x_tiles) if x is None else (weight_tiles,)
        full, free = new_barriers(stages), new_barriers(stages)
        hopper.fence_async_shared()
        steps = gl.cdiv(inputs, blocks * ring.shape[2])
        row = gl.minimum(first_row, x_tiles.shape[0] - 1) if x is None else 0
        firsts = ((matrix * outputs + first_output, 0), (row, group * inputs))
        scaling, sizes = (line, x_scales, block_scales), (outputs, inputs, rows)
        ending = (factors, biases, addend, addend_stride, result, width)
        settings: gl.constexpr = (gating, blocks, chunks, late, chained, brief)
        waits: gl.constexpr = chained and x is None and not late
        gl.warp_specialize(
            [
                (_compute, (rings, full, free, steps, tile, scaling, sizes, ending, settings)),
                (_load, (sources, rings, full, free, firsts, steps, blocks, waits)),
            ],
            [1],
            [LOADER_REGISTERS],
        )
    else:
        wait_for_previous(chained)  # the next kernel waits only for this one
