"""Compares the tiles that Triton's kernels make with Pillow's."""

import pytest
import torch

from pdserve_kernels.cuda.triton.resize import TritonResizer
from pdserve_worker.pixels.tiles import pixels_of, tiles_of
from pdserve_worker.runner.tiles import tiles_on_device
from tests.support.images import saved


def assert_tiles_are_pillows(picture, processor, device):
    file, size = saved(picture, compress_level=0), picture.size
    whole = torch.frombuffer(bytearray(pixels_of(file, size)), dtype=torch.uint8).view(*size[::-1], 3)
    pieces = tiles_on_device(whole.to(device), processor.layout(*size), processor.resample, TritonResizer())
    with pytest.raises(StopIteration) as end:
        while True:
            next(pieces)
    expected = torch.frombuffer(bytearray(tiles_of(file, processor, size)), dtype=torch.uint8)
    assert end.value.value.view(-1).cpu().equal(expected)
