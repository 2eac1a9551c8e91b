"""Checks packed products against float64, and that a row's bits do not depend on its batch."""

from dataclasses import replace

import torch
from torch.nn.functional import silu

from pdserve_kernels.formats.matrices import quantise_inputs
from pdserve_kernels.interface import Experts, Routing
from pdserve_tools.selftest.cases.case import Draw, error
from pdserve_tools.selftest.cases.inputs import Packing, packed

EXPERTS, TOP = 7, 2
WEIGHTS = {
    "bfloat16": Packing(None),
    "MXFP4": Packing("e2m1", (1, 32)),
    "NVFP4": Packing("e2m1", (1, 16), "e4m3"),
    "INT4": Packing("int4", (1, 32), "bfloat16"),
    "INT4 with zero points": Packing("int4", (1, 128), "float16"),
    "INT4 with act-order": Packing("int4", (1, 128), "float16"),
    "INT8 with zero points": Packing("int8", (1, 128), "bfloat16"),
    "FP8 by 32": Packing("e4m3", (32, 32)),
    "FP8 by 128": Packing("e4m3", (128, 128)),
    "FP8 by row": Packing("e4m3", (1, 0), "float32"),
    "FP8 by 128, FP8 inputs": Packing("e4m3", (128, 128), "float32"),
    "FP8 by row, FP8 inputs": Packing("e4m3", (1, 0), "float32"),
}


def weight(draw, name, outputs, inputs, *stack):
    packing = WEIGHTS[name]
    matrix = packed(
        draw, packing._replace(block=(packing.block[0], packing.block[1] or inputs)), outputs, inputs, *stack
    )
    if "zero points" in name:
        middle = 8 if packing.element == "int4" else 128
        matrix = replace(matrix, zeros=(draw.below(5, *matrix.scales.shape) + middle - 2).to(torch.uint8))
    if "act-order" in name:
        order = torch.randperm(inputs, generator=torch.Generator().manual_seed(0)).repeat(*stack, 1)
        matrix = replace(matrix, input_groups=draw.ints(order // packing.block[1]))
    return replace(matrix, fp8_inputs="FP8 inputs" in name)


def exact(x, matrix):
    """With the inputs that the kernel sees."""
    if matrix.fp8_inputs:
        x = quantise_inputs(x.cpu(), matrix).dequantise().to(x.device)
    return x.double() @ matrix.dequantise().double().T


def assert_right_in_every_batch(ops, name, outputs, inputs, counts):
    draw = Draw(ops.device, torch.bfloat16, torch.bfloat16)
    x, residual = draw.activations(counts[-1], inputs), draw.activations(counts[-1], outputs)
    gate, up = weight(draw, name, outputs, inputs), weight(draw, name, outputs, inputs)
    plain, gated, grouped = ops.pack(gate), ops.pack_gated(gate, up), ops.pack(gate, groups=2)
    half, wide = outputs // 2, torch.cat([x, x.flip(1)], dim=1)
    by_group = torch.cat([exact(x, gate)[:, :half], exact(x.flip(1), gate)[:, half:]], dim=1)
    checks = [
        (lambda rows: ops.linear(x[rows], plain, residual=residual[rows]), exact(x, gate) + residual, counts),
        (lambda rows: ops.gated_linear(x[rows], gated), silu(exact(x, gate)) * exact(x, up), counts[:1]),
    ]
    if not (gate.fp8_inputs and gate.by_row):
        checks.append((lambda rows: ops.linear(wide[rows], grouped), by_group, counts[:1]))
    for run, expected, sizes in checks:
        whole = run(slice(None))
        assert error(whole, expected) < 0.03
        for count in sizes:
            assert torch.equal(run(slice(-count, None)), whole[-count:]), count


def assert_experts_right_in_every_batch(ops, name, hidden, width, counts):
    draw = Draw(ops.device, torch.bfloat16, torch.bfloat16)
    rows, shapes = counts[-1], [(width, hidden), (width, hidden), (hidden, width)]
    gate, up, down = (weight(draw, name, *shape, EXPERTS) for shape in shapes)
    x, shares = draw.activations(rows, hidden), draw.normal(rows, TOP).sigmoid()
    chosen = (draw.below(EXPERTS + 2, rows, TOP) - 1).sort().values
    experts = ops.moe.pack(Experts(gate, up, down, torch.inf))
    expected = 0
    for expert in range(EXPERTS):
        opened = (silu(exact(x, gate[expert])) * exact(x, up[expert])).bfloat16()
        expected += exact(opened, down[expert]) * (shares * (chosen == expert)).sum(1, keepdim=True)

    def run(count):
        return ops.moe.experts(x[-count:], experts, Routing(chosen[-count:], shares[-count:]))

    whole = run(rows)
    # A value between the products may round to the neighbouring FP8 code.
    assert (
        (whole - expected).norm(dim=1) <= (0.06 if gate.fp8_inputs else 0.015) * expected.norm(dim=1)
    ).all()
    for count in counts[:-1]:
        assert torch.equal(run(count), whole[-count:]), count
