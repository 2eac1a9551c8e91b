"""What Hopper's product kernels share: rings of tiles in shared memory, which the copy engine fills."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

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
