"""What Hopper's product kernels share: rings in shared memory that the copy engine fills, and their end."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from pdserve_kernels.cuda.triton.products.job import added, gated, gates_and_ups, scaled, store
from pdserve_kernels.cuda.triton.waiting import bring_to_l2

LOADER_REGISTERS = gl.constexpr(24)


@gluon.jit
def ring_of(descriptor, count: gl.constexpr):
    shape: gl.constexpr = [count, descriptor.block_shape[0], descriptor.block_shape[1]]
    return gl.allocate_shared_memory(descriptor.dtype, shape, descriptor.layout)


@gluon.jit
def places(first_row, first_column, like):
    """The rows and columns of a tile."""
    rows: gl.constexpr = like.shape[0]
    columns: gl.constexpr = like.shape[1]
    row = first_row + gl.arange(0, rows, gl.SliceLayout(1, like.type.layout))
    return row, first_column + gl.arange(0, columns, gl.SliceLayout(0, like.type.layout))


@gluon.jit
def prefetch(by_output, tile, outputs):
    """Brings a tile's factors or biases into L2, so that its end does not wait for them."""
    if by_output is not None:
        output = gl.minimum(tile[3] + gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0])), tile[4] - 1)
        address = by_output + tile[0] * outputs + output
        bring_to_l2(address)


@gluon.jit
def activated(total, tile, first_row, first, outputs, ending, gating: gl.constexpr):
    """Takes sums `[lines, outputs]`, from `first_row` and `first` on, as far as `job.finish` does before it
    adds a residual. Returns them with their first column in the result, and the limit of their columns.
    """
    factors, biases, addend, addend_stride, _, width = ending
    values, end = scaled(total, tile, places(first_row, first, total)[1], outputs, factors, biases), tile[4]
    if gating is not None:
        gates, ups = gates_and_ups(values)
        first, end = first // 2, end // 2
        values = gated(
            gates, ups, addend, addend_stride, *places(first_row, first, gates), tile[2], width, gating
        )
    return values, first, end


@gluon.jit
def finish(total, tile, first, outputs, ending, gating: gl.constexpr, rearranges: gl.constexpr):
    """As `job.finish`, with layouts. Unless it `rearranges`, the layout of `total` must suit a store."""
    _, _, addend, addend_stride, result, width = ending
    values, first, end = activated(total, tile, tile[1], first, outputs, ending, gating)
    if gating is not None or addend is None:
        values = values.to(result.dtype.element_ty)
    if rearranges:
        values = gl.convert_layout(values, whole_lines(values.shape[1]))
    row, column = places(tile[1], first, values)
    if gating is None:
        values = added(values, addend, addend_stride, row, column, tile[2], end)
    store(values, result, width, row, column, tile[2], end)


@gluon.constexpr_function
def whole_lines(columns):
    """Each thread stores 8 neighbouring values."""
    return gl.BlockedLayout([1, 8], [256 // columns, columns // 8], [4, 1], [1, 0])
