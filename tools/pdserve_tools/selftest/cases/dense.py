"""Cases for the ops that use no cache."""

from torch import Tensor

from pdserve_kernels.interface import Activation, Norm, Ops
from pdserve_tools.selftest.cases.case import Call, Case, Draw


def random_norm(draw: Draw, width: int) -> Norm:
    return Norm(draw.normal(width, scale=0.2) + 1, 1e-5)


def strided(draw: Draw, rows: int, width: int) -> Tensor:
    return draw.activations(rows, width + 16)[:, 16:]


def rms_norm(rows: int, width: int) -> Case:
    def prepare(ops: Ops, draw: Draw) -> Call:
        x, norm = strided(draw, rows, width), random_norm(draw, width)
        return Call(lambda: ops.rms_norm(x, norm), 2 * x.nbytes)

    return Case("rms_norm", f"{rows} x {width}", prepare)


def linear(rows: int, inputs: int, outputs: int, *addends: str) -> Case:
    def prepare(ops: Ops, draw: Draw) -> Call:
        x, weight = strided(draw, rows, inputs), _weight(draw, outputs, inputs)
        bias = draw.normal(outputs) if "bias" in addends else None
        residual = strided(draw, rows, outputs) if "residual" in addends else None
        matrix = ops.pack(weight)
        return Call(lambda: ops.linear(x, matrix, bias=bias, residual=residual), weight.nbytes + x.nbytes)

    return Case("linear", " + ".join([f"{rows} x {inputs} to {outputs}", *addends]), prepare)


def gated_linear(rows: int, inputs: int, outputs: int, activation: Activation = "silu") -> Case:
    def prepare(ops: Ops, draw: Draw) -> Call:
        x, gate, up = strided(draw, rows, inputs), *(_weight(draw, outputs, inputs) for _ in range(2))
        matrix = ops.pack_gated(gate, up)
        return Call(lambda: ops.gated_linear(x, matrix, activation), 2 * gate.nbytes + x.nbytes)

    return Case("gated_linear", f"{rows} x {inputs} to {outputs}, {activation}", prepare)


def logits(rows: int, inputs: int, outputs: int) -> Case:
    """With a residual, as in DSpark's sequential head."""

    def prepare(ops: Ops, draw: Draw) -> Call:
        x, weight = strided(draw, rows, inputs), _weight(draw, outputs, inputs)
        matrix, base = ops.pack(weight), draw.normal(2 * rows, outputs)[::2]
        return Call(lambda: ops.logits(x, matrix, residual=base), weight.nbytes + 2 * base.nbytes)

    return Case("logits", f"{rows} x {inputs} to {outputs}", prepare)


def embed(rows: int, vocabulary: int, width: int) -> Case:
    def prepare(ops: Ops, draw: Draw) -> Call:
        ids, table = draw.below(vocabulary, rows), ops.pack(draw.normal(vocabulary, width, dtype=draw.dtype))
        return Call(lambda: ops.embed(ids, table), 2 * rows * width * draw.dtype.itemsize)

    return Case("embed", f"{rows} of {vocabulary} x {width}", prepare)


def take_rows(rows: int, width: int) -> Case:
    def prepare(ops: Ops, draw: Draw) -> Call:
        x, index = strided(draw, rows, width), draw.below(rows, rows)
        return Call(lambda: ops.take_rows(x, index), 2 * x.nbytes)

    return Case("take_rows", f"{rows} x {width}", prepare)


def concat(rows: int, *widths: int) -> Case:
    def prepare(ops: Ops, draw: Draw) -> Call:
        parts = [strided(draw, rows, width) for width in widths]
        return Call(lambda: ops.concat(parts), 2 * sum(part.nbytes for part in parts))

    return Case("concat", f"{rows} x {' + '.join(map(str, widths))}", prepare)


def _weight(draw: Draw, outputs: int, inputs: int) -> Tensor:
    return draw.normal(outputs, inputs, scale=inputs**-0.5, dtype=draw.dtype)


EDGE_CASES = [
    *(rms_norm(rows, width) for rows, width in [(0, 64), (1, 1), (37, 72), (3, 5120)]),
    linear(0, 48, 16),
    linear(5, 33, 1, "bias"),
    linear(7, 48, 101, "residual"),
    linear(150, 48, 24, "residual"),
    linear(9, 1040, 21, "bias", "residual"),
    *(gated_linear(rows, 48, outputs) for rows, outputs in [(0, 16), (37, 72), (2, 2100)]),
    logits(0, 16, 101),
    logits(5, 16, 101),
    embed(9, 101, 48),
    take_rows(9, 48),
    concat(9, 48, 16, 5),
]
MODEL_CASES = [
    rms_norm(2048, 4096),
    rms_norm(2048, 8192),
    linear(8, 2048, 256),
    linear(8, 2048, 512),
    logits(4096, 2048, 256),
    linear(8, 4096, 6144, "bias"),
    linear(8, 12288, 4096, "residual"),
    linear(250, 12288, 4096, "residual"),
    gated_linear(1000, 4096, 12288),
    gated_linear(8, 4096, 12288),
    logits(8, 256, 151936),
    embed(2048, 8192, 4096),
    take_rows(2048, 4096),
    concat(2048, 4096, 4096, 4096),
]
