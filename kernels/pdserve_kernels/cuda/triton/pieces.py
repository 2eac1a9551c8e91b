"""Copies many ranges of bytes in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from pdserve_kernels.cuda.triton.launch import launch

_BLOCK = 8192  # bytes that a program copies in one pass
_PASSES = 8
_MOST_PROGRAMS = 1024  # for one piece


@triton.jit
def copy_pieces_kernel(source, destination, pieces, block: tl.constexpr):
    piece = pieces + tl.program_id(0).to(tl.int64) * 3
    read_at = tl.multiple_of(tl.load(piece), 16)
    write_at = tl.multiple_of(tl.load(piece + 1), 16)
    length = tl.multiple_of(tl.load(piece + 2), 16)
    start = tl.program_id(1).to(tl.int64) * block
    while start < length:
        at = tl.multiple_of(start, 16) + tl.arange(0, block)
        tl.store(destination + write_at + at, tl.load(source + read_at + at, at < length), at < length)
        start += tl.num_programs(1) * block


def copy_pieces(source: Tensor, destination: Tensor, pieces: Tensor, longest: int) -> None:
    """Both are flat bytes. A row of `pieces` has an offset in each and a length, all multiples of 16."""
    programs = min(triton.cdiv(longest, _BLOCK * _PASSES), _MOST_PROGRAMS)
    launch(copy_pieces_kernel, (len(pieces), programs), source, destination, pieces, _BLOCK)
