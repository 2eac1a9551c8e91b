"""Multiplies many FP8 lines by FP8 weights with a scale for each block, in Gluon, for Hopper.

A program stays on its multiprocessor and takes tile after tile. One warp finds the tiles and fills a ring of
stages, each with one block of inputs. Two warpgroups share a tile, and one has the tensor cores while the
other scales its sums. The sums are those of `tiled_product_kernel`, bit for bit.

A *piece* is the 64 lines of one instruction. Of a stack's tile, only the pieces that have lines are computed.
"""

from dataclasses import dataclass

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from pdserve_kernels.cuda.triton.chain import wait_for_previous
from pdserve_kernels.cuda.triton.products.job import added, locate, store
from pdserve_kernels.cuda.triton.products.rings import (
    LOADER_REGISTERS,
    activated,
    places,
    ring_of,
    whole_lines,
)
from pdserve_kernels.cuda.triton.products.tiled import BLOCK
from pdserve_kernels.cuda.triton.waiting import new_barriers

PIECE = gl.constexpr(64)
REGISTERS = gl.constexpr(240)  # of a thread that computes
_FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_LANES = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))


@dataclass(frozen=True)
class Shape:
    lines: int
    outputs: int
    own_outputs: int  # of a warpgroup; if those are all, it has half of the lines
    stages: int


@gluon.jit
def _locate(number, entries, sizes, shape: gl.constexpr):
    return locate(
        number, entries, sizes[0], sizes[1], sizes[2], gl.constexpr(shape.lines), gl.constexpr(shape.outputs)
    )


@gluon.jit
def _fetch_scales(scales, rings, stage, tile, step, sizes, shape: gl.constexpr, weights: gl.constexpr):
    """A tile has at most two scales of weights: those of its halves, or of its gates and what they gate."""
    rows, outputs, _, steps, _ = sizes
    matrix, first_row, stop, first_output, _, group = tile
    pieces: gl.constexpr = shape.lines // PIECE
    for piece in gl.static_range(pieces):
        row = gl.minimum(first_row + piece * PIECE + gl.arange(0, PIECE, _LANES), stop - 1)
        target = rings[2].index(stage * pieces + piece)
        async_copy.async_copy_global_to_shared(target, scales[0] + ((group * steps + step) * rows + row))
    down = gl.cdiv(outputs, weights * BLOCK) * weights
    for each in gl.static_range(max(weights, shape.outputs // BLOCK)):
        block = matrix * down + gl.minimum(first_output // (weights * BLOCK) * weights + each, down - 1)
        source = scales[1] + (block * steps + step) + gl.arange(0, 1, _LANES)
        async_copy.async_copy_global_to_shared(rings[3].index(stage * 2 + each), source)


@gluon.jit
def _fetch_codes(codes, rings, full, stage, tile, step, sizes, shape: gl.constexpr, is_stack: gl.constexpr):
    matrix, first_row, stop, first_output, _, group = tile
    pieces: gl.constexpr = shape.lines // PIECE
    halves: gl.constexpr = shape.outputs // shape.own_outputs
    used = gl.minimum(gl.cdiv(stop - first_row, PIECE), pieces) if is_stack else pieces
    for count in gl.static_range(1 if is_stack else pieces, pieces + 1):
        mbarrier.expect(full, (count * PIECE + shape.outputs) * BLOCK, used == count)
    for half in gl.static_range(halves):
        place = [matrix * sizes[1] + first_output + half * shape.own_outputs, step * BLOCK]
        tma.async_copy_global_to_shared(codes[1], place, full, rings[1].index(stage * halves + half))
    for piece in gl.static_range(pieces):
        place = [first_row + piece * PIECE, (group * sizes[3] + step) * BLOCK]
        target = rings[0].index(stage * pieces + piece)
        tma.async_copy_global_to_shared(codes[0], place, full, target, piece < used)


@gluon.jit
def _stage_of(barriers, count):
    """The stage that comes after `count` others, and the parity of its round."""
    count = count.to(gl.uint32)
    return (count % barriers.shape[0]).to(gl.int32), (count // barriers.shape[0] & 1).to(gl.int32)


@gluon.jit
def _wait_until_free(free, count):
    stage, parity = _stage_of(free, count)
    mbarrier.wait(free.index(stage), parity ^ 1)
    return stage


@gluon.jit
def _wait_until_full(full, count, is_due):
    stage, parity = _stage_of(full, count)
    mbarrier.wait(full.index(stage), parity, is_due)
    return stage


@gluon.jit
def _load(codes, scales, stages, entries, tickets, sizes, shape: gl.constexpr, weights: gl.constexpr):
    """A tile's first stage brings its number. A last stage brings only a number beyond the tiles."""
    rings, numbers, full, free = stages
    number, count, steps, tiles = gl.program_id(0), 0, sizes[3], sizes[4]
    while number < tiles:
        tile = _locate(number, entries, sizes, shape)
        for step in range(gl.where(tile[1] < tile[2], steps, 0)):
            stage = _wait_until_free(free, count)
            if step == 0:
                numbers.index(stage).store(gl.full([1], number, gl.int32, _LANES))
            _fetch_scales(scales, rings, stage, tile, step, sizes, shape, weights)
            async_copy.mbarrier_arrive(full.index(stage))
            tl.debug_barrier()
            _fetch_codes(
                codes, rings, full.index(stage), stage, tile, step, sizes, shape, entries is not None
            )
            count += 1
        if entries is None:
            number += gl.num_programs(0)
        else:
            # A stack's tiles differ in their work, so programs draw them. There are as many draws as tiles.
            ticket = gl.atomic_add(tickets, 1, sem="relaxed")
            gl.store(tickets, 0, ticket == tiles - 1)
            number = gl.num_programs(0) + ticket
    stage = _wait_until_free(free, count)
    numbers.index(stage).store(gl.full([1], number, gl.int32, _LANES))
    mbarrier.arrive(full.index(stage), count=1)


@gluon.jit
def _scales(rings, stage, piece, block: gl.constexpr, like, gating: gl.constexpr):
    by_output: gl.constexpr = gl.SliceLayout(0, like.type.layout)
    if gating is None:
        own = rings[3].index(stage * 2 + block).load(by_output)
    else:
        gate, up = rings[3].index(stage * 2).load(by_output), rings[3].index(stage * 2 + 1).load(by_output)
        own = gl.where(places(0, 0, like)[1] % 2 == 0, gate, up)
    return rings[2].index(piece).load(gl.SliceLayout(1, like.type.layout))[:, None] * own[None, :]


@gluon.jit
def _fma_here(a, b, c):
    """The compiler would move a plain one behind the next product, which then needs registers of its own."""
    code: gl.constexpr = "fma.rn.f32 $0, $1, $2, $3;"
    return gl.inline_asm_elementwise(code, "=f,f,f,f", [a, b, c], gl.float32, False, 1)


@gluon.jit
def _wait_for_turn(warpgroup: gl.constexpr):
    """Out of turn, both would multiply at once and then scale at once. Triton leaves these barriers free."""
    code: gl.constexpr = "bar.sync 9, 256;" if warpgroup else "bar.sync 8, 256;"
    tl.inline_asm_elementwise(code, "=r", [], tl.int32, False, 1)


@gluon.jit
def _pass_turn(warpgroup: gl.constexpr):
    code: gl.constexpr = "bar.arrive 8, 256;" if warpgroup else "bar.arrive 9, 256;"
    tl.inline_asm_elementwise(code, "=r", [], tl.int32, False, 1)


@gluon.jit
def _release(free, count, is_due):
    tl.debug_barrier()
    mbarrier.arrive(free.index(_stage_of(free, count)[0]), count=1, pred=is_due)


@gluon.jit
def _multiply(stages, first, steps, own: gl.constexpr, shape: gl.constexpr, gating: gl.constexpr):
    """Returns the sums of each of a warpgroup's pieces. `first` counts the stages before this tile's.

    `own` has its first piece, how many it has, its half of the outputs and its number. Stages are freed and
    waited for while a product runs, and the first one is full already.
    """
    rings, _, full, free = stages
    first_piece: gl.constexpr = own[0]
    pieces: gl.constexpr = own[1]
    half: gl.constexpr = own[2]
    outputs: gl.constexpr = shape.own_outputs
    part = gl.zeros(
        [PIECE, outputs], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, outputs, 32])
    )
    totals, stage = (part,) * pieces, _stage_of(full, first)[0]
    # With a path around the loop, the assembler would wait after every instruction.
    for step in range(gl.maximum(steps, 1)):
        weight, sums = rings[1].index(stage * (shape.outputs // outputs) + half).permute((1, 0)), ()
        for each in gl.static_range(pieces):
            piece = stage * (shape.lines // PIECE) + first_piece + each
            _wait_for_turn(own[3])
            # If it knew that `part` is never added to, the assembler would take other registers, and spill.
            adding = hopper.warpgroup_mma(
                rings[0].index(piece), weight, part, use_acc=steps < 0, is_async=True
            )
            _pass_turn(own[3])
            if each == 0:
                _release(free, first + step - 1, step > 0)
            scales = _scales(rings, stage, piece, half * outputs // BLOCK, totals[each], gating)
            if each == pieces - 1:
                stage = _wait_until_full(full, first + step + 1, step + 1 < steps)
            part = hopper.warpgroup_mma_wait(0, deps=[adding])
            sums += (_fma_here(part, scales, totals[each]),)  # type: ignore[assignment]
        totals = sums
    _release(free, first + steps - 1, True)
    return totals


@gluon.jit
def _store(total, tile, first_row, first, staging, outputs, ending, gating: gl.constexpr):
    """The copy engine stores a whole piece while the next tile begins."""
    _, _, addend, addend_stride, result, width = ending
    result_tiles, buffer = staging
    values, first, end = activated(total, tile, first_row, first, outputs, ending, gating)
    if gating is None:
        values = added(values, addend, addend_stride, *places(first_row, first, values), tile[2], end)
    values = values.to(buffer.dtype)
    tma.store_wait(0)
    tl.debug_barrier()
    buffer.store(values)
    hopper.fence_async_shared()
    tl.debug_barrier()
    if (first_row + PIECE <= tile[2]) & (first + buffer.shape[1] <= end):
        tma.async_copy_shared_to_global(result_tiles, [first_row, first], buffer)
    else:
        lines = buffer.load(whole_lines(buffer.shape[1]))
        store(lines, result, width, *places(first_row, first, lines), tile[2], end)


@gluon.jit
def _compute_pieces(
    stages, count, tile, staging, sizes, ending, own: gl.constexpr, shape: gl.constexpr, gating: gl.constexpr
):
    totals = _multiply(stages, count, sizes[3], own, shape, gating)
    first = gl.multiple_of(tile[3] + own[2] * shape.own_outputs, PIECE)
    for each in gl.static_range(own[1]):
        _store(
            totals[each], tile, tile[1] + (own[0] + each) * PIECE, first, staging, sizes[1], ending, gating
        )


@gluon.jit
def _next_number(stages, count):
    _, numbers, full, _ = stages
    return gl.max(
        numbers.index(_wait_until_full(full, count, True)).load(gl.BlockedLayout([1], [32], [4], [0])), 0
    )


@gluon.jit
def _compute(
    stages,
    staging,
    entries,
    sizes,
    ending,
    warpgroup: gl.constexpr,
    shape: gl.constexpr,
    gating: gl.constexpr,
):
    shares_lines: gl.constexpr = shape.own_outputs < shape.outputs
    pieces: gl.constexpr = shape.lines // PIECE // (1 if shares_lines else 2)
    own: gl.constexpr = (
        (0, pieces, warpgroup, warpgroup) if shares_lines else (warpgroup * pieces, pieces, 0, warpgroup)
    )
    if warpgroup == 1:
        _pass_turn(warpgroup)
    count = 0
    number = _next_number(stages, count)
    while number < sizes[4]:
        tile = _locate(number, entries, sizes, shape)
        if entries is None:  # noqa: SIM114 (this test is the compiler's)
            _compute_pieces(stages, count, tile, staging, sizes, ending, own, shape, gating)
        elif tile[2] - tile[1] > PIECE:
            _compute_pieces(stages, count, tile, staging, sizes, ending, own, shape, gating)
        else:
            _compute_pieces(
                stages, count, tile, staging, sizes, ending, (0, 1, warpgroup, warpgroup), shape, gating
            )
        count += sizes[3]
        number = _next_number(stages, count)
    if warpgroup == 0:
        _wait_for_turn(warpgroup)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["rows", "steps", "tiles"])
def persistent_product_kernel(
    x_tiles,
    weight_tiles,
    result_tiles,
    x_scales,
    block_scales,
    tickets,  # for a stack: a counter, which is zero between launches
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
    steps,  # blocks of inputs
    tiles,
    gating: gl.constexpr,
    shape: gl.constexpr,
    chained: gl.constexpr,
):
    depth: gl.constexpr = shape.stages
    pieces: gl.constexpr = depth * shape.lines // PIECE
    rings = (
        ring_of(x_tiles, pieces),
        ring_of(weight_tiles, depth * shape.outputs // shape.own_outputs),
        gl.allocate_shared_memory(gl.float32, [pieces, PIECE], _FLAT),
        gl.allocate_shared_memory(gl.float32, [2 * depth, 1], _FLAT),
    )
    buffers, numbers = ring_of(result_tiles, 2), gl.allocate_shared_memory(gl.int32, [depth, 1], _FLAT)
    stages = (rings, numbers, new_barriers(depth), new_barriers(depth, 2))
    hopper.fence_async_shared()
    codes, scales = (x_tiles, weight_tiles), (x_scales, block_scales)
    sizes = (rows, outputs, group_outputs, steps, tiles)
    ending = (factors, biases, addend, addend_stride, result, width)
    weights: gl.constexpr = 1 if gating is None else 2
    wait_for_previous(chained)
    gl.warp_specialize(
        [
            (_compute, (stages, (result_tiles, buffers.index(0)), entries, sizes, ending, 0, shape, gating)),
            (_compute, (stages, (result_tiles, buffers.index(1)), entries, sizes, ending, 1, shape, gating)),
            (_load, (codes, scales, stages, entries, tickets, sizes, shape, weights)),
        ],
        [4, 1],
        [REGISTERS, LOADER_REGISTERS],
    )
