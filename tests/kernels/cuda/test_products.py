"""Packed products, under the interpreter. Of Hopper's own kernel, only the unpacking can run here."""

import re

import pytest
import torch
import triton
import triton.language as tl

from pdserve_kernels.cuda.triton.launch import launch
from pdserve_kernels.cuda.triton.products import packing, slabs
from pdserve_tools.selftest.cases.case import Draw
from tests.kernels.cuda import products
from tests.kernels.cuda.interpreted import bounds_checked, interpreted_ops

DRAW = (torch.device("cpu"), torch.bfloat16, torch.bfloat16)
FOR_FP8 = [name for name in products.WEIGHTS if "FP8 inputs" in name]
IN_SLABS = [
    name for name in products.WEIGHTS if name not in FOR_FP8 and not re.search("INT8|act-order", name)
][1:]


@pytest.mark.parametrize(
    "name", ["bfloat16", "NVFP4", "INT4 with zero points", "INT8 with zero points", *FOR_FP8]
)
def test_products_and_experts(name, monkeypatch):
    if name in FOR_FP8:
        monkeypatch.setattr(packing, "capability", lambda device: 90)
    ops = interpreted_ops(torch.bfloat16)
    with bounds_checked():
        products.assert_right_in_every_batch(ops, name, 256, 256, (1, 17))
        products.assert_experts_right_in_every_batch(ops, name, 128, 128, (1, 5))


@triton.jit
def _halves(word):
    return tl.join(word.to(tl.uint16), (word >> 16).to(tl.uint16)).to(tl.bfloat16, bitcast=True)


@triton.jit
def _word(halves):
    low, high = tl.split(halves.to(tl.uint16, bitcast=True).to(tl.uint32))
    return low | high << 16


@triton.jit
def unpack_kernel(codes, scales, zeros, result, form: tl.constexpr, groups: tl.constexpr):
    """Takes one slab's words, and a word of scales for each pair and group."""
    word = tl.reshape(tl.arange(0, 512), [32, 4, groups, 4 // groups])
    place = tl.reshape(tl.arange(0, 32 * groups), [32, 1, groups, 1])
    further = tl.load(codes + 512 + word) if form.element == "e4m3" else None
    own_zeros = None if zeros is None else tl.load(zeros + place)
    values = slabs.unpack(tl.load(codes + word), further, tl.load(scales + place), own_zeros, form.element)
    tl.store(result + tl.reshape(tl.arange(0, 4096), [64, 64]), slabs.by_line(values).T)


@pytest.mark.parametrize("name", IN_SLABS)
def test_slabs_unpack_to_the_weight(name, monkeypatch):
    monkeypatch.setattr(slabs, "times", lambda a, b: _word(_halves(a) * _halves(b)))
    monkeypatch.setattr(slabs, "minus", lambda a, b: _word(_halves(a) - _halves(a * 0 + b)))
    monkeypatch.setattr(slabs, "masked_or", lambda a, mask, b: a & mask | b)
    draw = Draw(*DRAW)
    gate, up = (products.weight(draw, name, 160, 256, 2) for _ in range(2))
    form, codes, scales, zeros, factors = slabs.arrange(gate, up)
    matrix, block, slab, groups = 1, 4, 3, max(1, 64 // form.group)

    def words(strips):
        own = strips[matrix, block, slab * 64 // form.strip_inputs :][: max(1, 64 // form.strip_inputs)].T
        if form.exponents:
            own = torch.cat([own << 7, own >> 1], dim=1) & 0x7F807F80
        return own.contiguous().view(torch.uint32)

    result = torch.empty(64, 64)
    own = codes[matrix, block, slab * form.slab_strips :].view(torch.uint32)
    launch(
        unpack_kernel, (1,), own, words(scales), None if zeros is None else words(zeros), result, form, groups
    )
    outputs = slice(64 * block, 64 * block + 64)
    result *= form.rest if factors is None else form.rest * factors[matrix, outputs, None]
    expected = torch.stack([gate.dequantise(), up.dequantise()], dim=2).flatten(1, 2)
    torch.testing.assert_close(
        result, expected[matrix, outputs, 64 * slab :], rtol=2**-7 * ("INT4" in name) + 1e-6, atol=0
    )
