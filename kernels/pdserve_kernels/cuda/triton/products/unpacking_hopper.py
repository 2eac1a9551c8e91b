"""Multiplies bfloat16 activations by slabs of quantised weights, in Gluon, for Hopper.

One warp has the copy engine fill a ring of stages in shared memory. A warpgroup unpacks each slab in
registers while the tensor cores work on the one before. The weights are the tall operand, so a few lines
waste little. Both of Hopper's instructions add in the same order.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import ampere, hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from pdserve_kernels.cuda.triton.chain import let_next_start, wait_for_previous
from pdserve_kernels.cuda.triton.products.job import locate
from pdserve_kernels.cuda.triton.products.rings import LOADER_REGISTERS, finish, places, prefetch, ring_of
from pdserve_kernels.cuda.triton.products.slabs import REST, SLAB, STRIP, by_line, unpack
from pdserve_kernels.cuda.triton.products.splits import is_last_to_arrive, sum_of_parts
from pdserve_kernels.cuda.triton.waiting import new_barriers

_WARP_LINES = gl.constexpr(16)  # up to here, each warp's own instruction is the quicker one


@gluon.jit
def _fetch_weights(weights, rings, full, x_bytes: gl.constexpr, where, step, form: gl.constexpr):
    """`weights` and `rings` have an entry for the codes, the scales and perhaps the zero points."""
    blocks: gl.constexpr = rings[0].shape[0] // full.shape[0]
    block_bytes: gl.constexpr = 4 * STRIP * (rings[0].shape[1] + (len(rings) - 1) * rings[1].shape[1])
    first_block, first_input, inputs = where
    stage, at = step % full.shape[0], first_input + step * (rings[0].shape[1] // form.slab_strips * SLAB)
    mbarrier.expect(full.index(stage), x_bytes + blocks * block_bytes)
    for block in gl.static_range(blocks):
        for part in gl.static_range(len(rings)):
            if part == 0:
                strip = ((first_block + block) * (inputs // SLAB) + at // SLAB) * form.slab_strips
            else:
                strip = (first_block + block) * gl.cdiv(inputs, form.strip_inputs) + at // form.strip_inputs
            tile = rings[part].index(stage * blocks + block)
            tma.async_copy_global_to_shared(weights[part], [strip, 0], full.index(stage), tile)


@gluon.jit
def _load(x_tiles, weights, x_ring, rings, full, free, place, settings: gl.constexpr):
    form: gl.constexpr = settings[0]
    chained: gl.constexpr = settings[4]
    stages: gl.constexpr = full.shape[0]
    slabs: gl.constexpr = x_ring.shape[0] // stages
    x_bytes: gl.constexpr = slabs * x_tiles.block_type.nbytes
    first_row, first_column, steps, where = place
    for step in range(gl.minimum(stages, steps)):
        _fetch_weights(weights, rings, full, x_bytes, where, step, form)
    wait_for_previous(chained)
    let_next_start(chained and settings[7])
    for step in range(steps):
        stage, column = step % stages, first_column + step * slabs * SLAB
        if step >= stages:
            mbarrier.wait(free.index(stage), (step // stages & 1) ^ 1)
            _fetch_weights(weights, rings, full, x_bytes, where, step, form)
        for slab in gl.static_range(slabs):
            x = x_ring.index(stage * slabs + slab)
            tma.async_copy_global_to_shared(x_tiles, [first_row, column + slab * SLAB], full.index(stage), x)


@gluon.jit
def _words(codes, first: gl.constexpr, layout: gl.constexpr, groups: gl.constexpr):
    words = codes.slice(first, 16).load(gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0]))
    words = gl.reshape(words.to(gl.uint32, bitcast=True), [STRIP, 4, groups, 4 // groups])
    return gl.convert_layout(words, layout, assert_trivial=True)


@gluon.jit
def _strips(tile, slab: gl.constexpr, layout: gl.constexpr, form: gl.constexpr):
    count: gl.constexpr = max(1, SLAB // form.strip_inputs)
    by_pair: gl.constexpr = gl.SliceLayout(1, gl.SliceLayout(3, layout))
    # Triton 3.6 misreads a transposed slice of shared memory, so the registers are transposed instead.
    swapped: gl.constexpr = gl.BlockedLayout(
        [layout.size_per_thread[2], 1, 1, 1], [1, 4, 8, 1], [1, 1, 4, 1], [3, 0, 1, 2]
    )
    words = tile.slice(slab * SLAB // form.strip_inputs, count).load(
        gl.SliceLayout(1, gl.SliceLayout(3, swapped))
    )
    words = gl.convert_layout(
        gl.permute(words.to(gl.uint32, bitcast=True), (1, 0)), by_pair, assert_trivial=True
    )
    if form.exponents:
        group = gl.arange(0, 2, gl.SliceLayout(0, by_pair))[None, :]
        words = gl.where(group == 0, words << 7, words >> 1) & 0x7F807F80
    return words[:, None, :, None]


@gluon.jit
def _slab(rings, index, slab: gl.constexpr, operand: gl.constexpr, form: gl.constexpr):
    groups: gl.constexpr = max(1, SLAB // form.group)
    layout: gl.constexpr = gl.BlockedLayout(
        [1, 1, groups, 4 // groups], [8, 4, 1, 1], [4, 1, 1, 1], [3, 2, 1, 0]
    )
    codes = rings[0].index(index)
    values = unpack(
        _words(codes, slab * form.slab_strips, layout, groups),
        _words(codes, slab * form.slab_strips + 16, layout, groups) if form.slab_strips > 16 else None,
        _strips(rings[1].index(index), slab, layout, form),
        _strips(rings[2].index(index), slab, layout, form) if len(rings) > 2 else None,
        gl.constexpr(form.element),
    )
    return gl.convert_layout(values, operand, assert_trivial=True)


@gluon.jit
def _replaced(parts, index: gl.constexpr, part):
    return parts[:index] + (part,) + parts[index + 1 :]  # noqa: RUF005 (Triton cannot unpack)


@gluon.jit
def _multiply_by_warps(x_ring, rings, full, free, first, stop, zeros, form: gl.constexpr):
    stages: gl.constexpr = full.shape[0]
    blocks: gl.constexpr = rings[0].shape[0] // stages
    slabs: gl.constexpr = x_ring.shape[0] // stages
    operand: gl.constexpr = gl.DotOperandLayout(0, zeros.type.layout, 2)
    totals = (zeros,) * blocks
    for step in range(first, stop):
        stage = step % stages
        mbarrier.wait(full.index(stage), step // stages & 1)
        for slab in gl.static_range(slabs):
            x = x_ring.index(stage * slabs + slab).permute((1, 0))
            x = x.load(gl.DotOperandLayout(1, zeros.type.layout, 2))
            for block in gl.static_range(blocks):
                values = _slab(rings, stage * blocks + block, slab, operand, form)
                totals = _replaced(totals, block, ampere.mma_v2(values, x, totals[block]))
        hopper.fence_async_shared()  # or the copy engine could overwrite what is still being loaded
        tl.debug_barrier()
        mbarrier.arrive(free.index(stage), count=1)
    return totals


@gluon.jit
def _multiply_together(x_ring, rings, full, free, first, stop, zeros, form: gl.constexpr):
    stages: gl.constexpr = full.shape[0]
    blocks: gl.constexpr = rings[0].shape[0] // stages
    slabs: gl.constexpr = x_ring.shape[0] // stages
    operand: gl.constexpr = gl.DotOperandLayout(0, zeros.type.layout, 2)
    totals, in_use = (zeros,) * blocks, gl.zeros([SLAB, SLAB], gl.bfloat16, operand)
    # With a path around the loop, the assembler would wait after every instruction.
    for step in range(first, gl.maximum(stop, first + 1)):
        stage = step % stages
        mbarrier.wait(full.index(stage), step // stages & 1)
        for slab in gl.static_range(slabs):
            x = x_ring.index(stage * slabs + slab).permute((1, 0))
            for block in gl.static_range(blocks):
                values = _slab(rings, stage * blocks + block, slab, operand, form)
                is_begun = step > first if slab == 0 else True
                adding = hopper.warpgroup_mma(values, x, totals[block], use_acc=is_begun, is_async=True)
                # This ends the product before, whose registers the next slab takes.
                total = hopper.warpgroup_mma_wait(1, deps=[adding, in_use])[0]
                totals, in_use = _replaced(totals, block, total), values
                if slab == 0 and block == 0:
                    tl.debug_barrier()
                    mbarrier.arrive(free.index((step + stages - 1) % stages), count=1, pred=step > 0)
    return hopper.warpgroup_mma_wait(0, deps=totals + (in_use,))[:blocks]  # noqa: RUF005


@gluon.jit
def _multiply(stages, first, stop, zeros, form: gl.constexpr):
    """Returns each block's sums over some steps."""
    if zeros.type.layout.version[0] == 2:
        totals = _multiply_by_warps(*stages, first, stop, zeros, form)
    else:
        totals = _multiply_together(*stages, first, stop, zeros, form)
    return totals


@gluon.jit
def _parts_of(parts, like):
    """The places of one block's sums, where a warp's are neighbours."""
    down, across = places(0, 0, like)
    return parts + down[:, None] * 8 + (across + across // 8 * (8 * SLAB - 8))[None, :]


@gluon.jit
def _compute(stages, steps, tile, outputs, ending, splitting, settings: gl.constexpr):
    form: gl.constexpr = settings[0]
    gating: gl.constexpr = settings[1]
    blocks: gl.constexpr = settings[2]
    chained: gl.constexpr = settings[4]
    splits: gl.constexpr = settings[5]
    parts, arrivals, split_steps = splitting
    prefetch(ending[0], tile, outputs)
    prefetch(ending[1], tile, outputs)
    lines: gl.constexpr = stages[0].shape[1]
    if lines <= _WARP_LINES:
        zeros = gl.zeros([SLAB, lines], gl.float32, gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8]))
    else:
        zeros = gl.zeros(
            [SLAB, lines], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, lines, 16])
        )
    size: gl.constexpr = SLAB * lines
    number, split = gl.program_id(0) // splits, gl.program_id(0) % splits
    if parts is not None:
        parts = _parts_of(parts + number.to(gl.int64) * blocks * splits * settings[6], zeros)
    if parts is not None and splits == 1:
        totals = (zeros,) * blocks
        for first in range(0, gl.maximum(steps, 1), split_steps):
            totals = _multiply(stages, first, gl.minimum(first + split_steps, steps), zeros, form)
            for block in gl.static_range(blocks):
                total = totals[block]
                if first > 0:
                    total += gl.load(parts + block * size, cache_modifier=".cg")
                gl.store(parts + block * size, total, first + split_steps < steps)
                totals = _replaced(totals, block, total)
    else:
        totals = _multiply(stages, 0, steps, zeros, form)
    let_next_start(chained)
    if splits == 1:
        is_last = True
    else:
        for block in gl.static_range(blocks):
            gl.store(parts + (block * splits + split) * size, totals[block])
        is_last = is_last_to_arrive(arrivals + number, splits)
    if is_last:
        for block in gl.static_range(blocks):
            sums = totals[block] if splits == 1 else sum_of_parts(parts + block * splits * size, size, splits)
            first_output = gl.multiple_of(tile[3] + block * SLAB, SLAB)
            finish(by_line(sums * REST), tile, first_output, outputs, ending, gating, rearranges=True)


@gluon.jit
def _compute_tile(x_tiles, weights, tile, sizes, ending, splitting, settings: gl.constexpr):
    form: gl.constexpr = settings[0]
    blocks: gl.constexpr = settings[2]
    stages: gl.constexpr = settings[3]
    step_inputs: gl.constexpr = weights[0].block_shape[0] // form.slab_strips * SLAB
    matrix, first_row, _, first_output, _, group = tile
    outputs, inputs, split_inputs = sizes
    x_ring, rings = ring_of(x_tiles, stages * (step_inputs // SLAB)), ()
    for part in gl.static_range(len(weights)):
        rings += (ring_of(weights[part], stages * blocks),)  # type: ignore[assignment]
    full, free = new_barriers(stages), new_barriers(stages)
    hopper.fence_async_shared()
    first_input = gl.program_id(0) % settings[5] * split_inputs
    own_inputs = inputs if settings[5] == 1 else gl.minimum(split_inputs, inputs - first_input)
    steps = gl.cdiv(own_inputs, step_inputs)
    splitting += (split_inputs // step_inputs,)
    where = (matrix * gl.cdiv(outputs, SLAB) + first_output // SLAB, first_input, inputs)
    place = (gl.minimum(first_row, x_tiles.shape[0] - 1), group * inputs + first_input, steps, where)
    gl.warp_specialize(
        [
            (_compute, ((x_ring, rings, full, free), steps, tile, outputs, ending, splitting, settings)),
            (_load, (x_tiles, weights, x_ring, rings, full, free, place, settings)),
        ],
        [1],
        [LOADER_REGISTERS],
    )


@gluon.jit(do_not_specialize=["rows"])
def unpacking_product_kernel(
    x_tiles,
    short_x_tiles,  # for a tile with few enough lines
    code_tiles,
    scale_tiles,
    zero_tiles,
    entries,
    factors,
    biases,
    addend,
    result,
    addend_stride,
    rows,
    outputs,
    width,  # of the result
    group_outputs,
    inputs,
    parts,
    arrivals,
    split_inputs,
    splits: gl.constexpr,  # programs for a tile; a single one with `parts` takes the splits in turn
    gating: gl.constexpr,
    form: gl.constexpr,
    blocks: gl.constexpr,
    stages: gl.constexpr,
    settled: gl.constexpr,
    hands_over: gl.constexpr,  # the next kernel's programs take the places that the last wave leaves
    chained: gl.constexpr,
):
    wait_for_previous(chained and not settled)
    height: gl.constexpr = x_tiles.block_shape[0]
    tile = locate(gl.program_id(0) // splits, entries, rows, outputs, group_outputs, height, blocks * SLAB)
    lines = tile[2] - tile[1]
    weights = (code_tiles, scale_tiles) if zero_tiles is None else (code_tiles, scale_tiles, zero_tiles)
    sizes, ending = (outputs, inputs, split_inputs), (factors, biases, addend, addend_stride, result, width)
    settings: gl.constexpr = (form, gating, blocks, stages, chained, splits, SLAB * height, hands_over)
    if lines <= 0:
        wait_for_previous(chained)  # the next kernel waits only for this one
    elif short_x_tiles is None:  # noqa: SIM114 (this test is the compiler's)
        _compute_tile(x_tiles, weights, tile, sizes, ending, (parts, arrivals), settings)
    elif lines > short_x_tiles.block_shape[0]:
        _compute_tile(x_tiles, weights, tile, sizes, ending, (parts, arrivals), settings)
    else:
        _compute_tile(short_x_tiles, weights, tile, sizes, ending, (parts, arrivals), settings)
