"""Packed products, under the interpreter. Of Hopper's own kernels, only the arithmetic can run here."""

import re

import pytest
import torch
import triton
import triton.language as tl

from pdserve_kernels.cuda.triton.launch import launch, recording
from pdserve_kernels.cuda.triton.products import inputs, packing, slabs
from pdserve_kernels.interface import Experts
from pdserve_kernels.select import load_ops
from pdserve_tools.selftest.cases.case import Draw
from tests.kernels.ahead_of_time import SHARED_BYTES, assembler_log, compile_all
from tests.kernels.cuda import products
from tests.kernels.cuda.interpreted import bounds_checked, interpreted_ops
from tests.support.slow import slow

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


def launches_of_experts(name, rows):
    draw = Draw(torch.device("meta"), *DRAW[1:])
    ops = load_ops("triton", draw.device, torch.bfloat16)
    shapes = [(512, 2048), (512, 2048), (2048, 512)]
    experts = ops.moe.pack(Experts(*(products.weight(draw, name, *shape, 64) for shape in shapes), 7.0))
    routing = ops.moe.route(draw.normal(rows, 64), draw.normal(64), top=8, scale=1.0)
    with recording() as launches:
        ops.moe.experts(draw.activations(rows, 2048), experts, routing)
    return launches


@pytest.mark.parametrize("name", ["bfloat16", "MXFP4", *FOR_FP8])
def test_on_hopper_one_row_is_neither_spread_nor_rounded_apart(name):
    gate_up, down, _ = launches_of_experts(name, 1)
    assert gate_up.kernel is down.kernel
    assert (gate_up.keywords["settled"], down.keywords["settled"]) == (False, True)


def assert_compiles_for_fp8(launches):
    (kernel,) = compile_all([each for each in launches if "product" in each.kernel.__name__][:1], 90)
    assert kernel.shared_bytes <= SHARED_BYTES[90] and not kernel.spilled_bytes
    assert {word.split(".", 5)[-1] for word in kernel.tensor_core_instructions} == {"f32.e4m3.e4m3"}
    assert "are serialized" not in assembler_log(kernel)
    return kernel.name


@pytest.mark.parametrize("rows", [1, slow(16), slow(64), slow(200), slow(1000)])
@pytest.mark.parametrize("name", [FOR_FP8[0], slow(FOR_FP8[1])])
def test_experts_in_fp8_compile_and_fit(name, rows):
    assert_compiles_for_fp8(launches_of_experts(name, rows))


@pytest.mark.parametrize(
    ("rows", "outputs"), [(100, 1024), slow(100, 16384), slow(512, 4096), slow(4096, 4096)]
)
def test_many_rows_by_fp8_blocks_take_the_persistent_kernel(rows, outputs):
    draw = Draw(torch.device("meta"), *DRAW[1:])
    ops = load_ops("triton", draw.device, torch.bfloat16)
    matrix = ops.pack(products.weight(draw, FOR_FP8[0], outputs, 1024))
    with recording() as launches:
        ops.linear(draw.activations(rows, 1024), matrix, residual=draw.activations(rows, outputs))
    assert assert_compiles_for_fp8(launches) == "persistent_product_kernel"


@triton.jit
def _halves(word):
    return tl.join(word.to(tl.uint16), (word >> 16).to(tl.uint16)).to(tl.bfloat16, bitcast=True)


@triton.jit
def _word(halves):
    low, high = tl.split(halves.to(tl.uint16, bitcast=True).to(tl.uint32))
    return low | high << 16


@triton.jit
def _times_plus(a, b, c):
    return _word((_halves(a).to(tl.float32) * _halves(b).to(tl.float32) + _halves(c)).to(tl.bfloat16))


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
    monkeypatch.setattr(slabs, "times", lambda a, b: _word(_halves(a) * _halves(a * 0 + b)))
    monkeypatch.setattr(slabs, "times_plus", _times_plus)
    monkeypatch.setattr(slabs, "doubled", lambda word: ((word & 0xFFFF) * 0x10001, (word >> 16) * 0x10001))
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
    result *= slabs.REST.value if factors is None else slabs.REST.value * factors[matrix, outputs, None]
    expected = torch.stack([gate.dequantise(), up.dequantise()], dim=2).flatten(1, 2)
    torch.testing.assert_close(
        result, expected[matrix, outputs, 64 * slab :], rtol=2**-7 * ("INT4" in name) + 1e-6, atol=0
    )


@triton.jit
def quotients_kernel(values, largest, result):
    row, column = tl.arange(0, 128)[:, None], tl.arange(0, 256)[None, :]
    scales = inputs.scales_for(inputs.magnitudes(tl.load(largest + row)))
    tl.store(result + row * 256 + column, inputs.quotients(tl.load(values + column), scales))


def test_a_line_that_its_product_rounds_gets_exact_quotients():
    mantissas, result = torch.arange(128, 256) / 128, torch.empty(128, 256)
    values = torch.cat([mantissas, mantissas * -(2.0**-17)])
    launch(quotients_kernel, (1,), values, mantissas, result)
    assert torch.equal(result, values / (mantissas[:, None] / torch.tensor([448.0])))
