"""The kernel that gathers, scatters and pulls KV."""

import torch

from pdserve_kernels.cuda.triton.launch import recording
from pdserve_kernels.cuda.triton.pieces import copy_pieces
from tests.kernels.ahead_of_time import compile_all
from tests.kernels.cuda.interpreted import bounds_checked

PIECES = [(16, 200_000, 16), (4096, 32, 150_000), (160_000, 160_016, 8192)]


def test_each_piece_is_copied_and_nothing_else():
    source = torch.randint(1, 256, (170_000,), dtype=torch.uint8)
    destination, expected = torch.zeros(2, 200_016, dtype=torch.uint8)
    for start, end, length in PIECES:
        expected[end : end + length] = source[start : start + length]
    with bounds_checked():
        copy_pieces(source, destination, torch.tensor(PIECES), 150_000)
    assert torch.equal(destination, expected)


def test_it_moves_16_bytes_at_a_time():
    memory = torch.empty(64, dtype=torch.uint8, device="meta")
    with recording() as launches:
        copy_pieces(memory, memory, torch.tensor(PIECES, device="meta"), 150_000)
    (kernel,) = compile_all(launches, 90)
    assert "ld.global.v4.b32" in kernel.ptx and "st.global.v4.b32" in kernel.ptx
    assert "global.b8" not in kernel.ptx
