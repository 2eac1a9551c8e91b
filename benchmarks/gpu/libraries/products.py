"""Products and experts. A library's time leaves out all but its products, which favours it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.gpu.libraries.problem import OWN, Call, Inputs, Kernel, Problem, Size, Sized
from pdserve_kernels.cuda.triton.launch import recording
from pdserve_kernels.formats import PackedMatrix
from pdserve_kernels.formats.elements import Element
from pdserve_kernels.formats.matrices import Scale, quantise, quantise_inputs
from pdserve_kernels.interface import Experts, Routing

_FP8 = torch.float8_e4m3fn
_TOP = 2  # of a token's experts, about so many are on one rank of four

# Takes rows, and for a stack of weights where each expert's start. Returns the call that is timed.
Prepare = Callable[[Tensor, Tensor | None], Callable[[], Tensor]]


class Format(NamedTuple):
    element: Element
    block: tuple[int, int]  # 0 is all inputs
    scale: Scale


_FP8_ROWS, _FP8_BLOCKS = Format("e4m3", (1, 0), "bfloat16"), Format("e4m3", (128, 128), "float32")
_INT4, _MXFP4 = Format("int4", (1, 128), "bfloat16"), Format("e2m1", (1, 32), "e8m0")


def _weight(inputs: Inputs, name: str, outputs: int, width: int, stored: Format | None) -> PackedMatrix:
    plain = inputs.normal(name, outputs, width) * width**-0.5
    if stored is None:
        return PackedMatrix(plain)
    block = stored.block[0], stored.block[1] or width
    packed = quantise(plain, stored.element, block, scale=stored.scale)
    return replace(packed, fp8_inputs=stored.element == "e4m3")


def _in_fp8(x: Tensor, weight: PackedMatrix) -> tuple[Tensor, Tensor]:
    packed = quantise_inputs(x, weight)
    assert packed.scales is not None
    return packed.values.view(_FP8), packed.scales


def _torch(weight: PackedMatrix) -> Prepare:
    def prepare(x: Tensor, starts: Tensor | None) -> Callable[[], Tensor]:
        if weight.scales is None:
            return partial(torch.nn.functional.linear, x, weight.values)
        # cuBLAS takes scales of blocks only for a multiple of four rows, and in columns.
        codes, scales = _in_fp8(torch.nn.functional.pad(x, (0, 0, 0, -len(x) % 4)), weight)
        scales = scales if weight.by_row else scales.T.contiguous().T
        operands = codes, weight.values.view(_FP8).T, scales, weight.scales.float().T
        return lambda: torch._scaled_mm(*operands, out_dtype=x.dtype)[: len(x)]

    return prepare


def _deep_gemm(weight: PackedMatrix) -> Prepare:
    import deep_gemm

    def prepare(x: Tensor, starts: Tensor | None) -> Callable[[], Tensor]:
        result = x.new_empty(len(x), weight.outputs)
        if weight.scales is None:
            multiply = partial(deep_gemm.bf16_gemm_nt, x, weight.values, result, compiled_dims="nk")
        else:
            codes, scales = _in_fp8(x, weight)
            padded = scales.new_zeros(scales.shape[1], -(-len(x) // 4) * 4)  # the layout that it would make
            operands = (codes, padded.T[: len(x)].copy_(scales)), (weight.values.view(_FP8), weight.scales)
            multiply = partial(deep_gemm.fp8_gemm_nt, *operands, result, compiled_dims="nk")
            if starts is not None:
                experts = torch.repeat_interleave(starts.diff()).int()
                multiply = partial(deep_gemm.m_grouped_fp8_gemm_nt_contiguous, *operands, result, experts)
        return lambda: (multiply(), result)[1]

    return prepare


def _humming(weight: PackedMatrix, *, invariant: bool = False) -> Prepare:
    from humming.layer import HummingLayer

    assert weight.element and weight.scales is not None
    height, width = weight.block
    config = {
        "dtype": {"e4m3": "float8e4m3", "e2m1": "float4e2m1", "int4": "uint4"}[weight.element],
        "scale_dtype": "float8e8m0" if weight.scale == "e8m0" else weight.scale,
        "group_size": 0 if weight.by_row else width,
        "group_size_n": height if height > 1 else 0,
    }
    with weight.values.device:
        layer = HummingLayer(
            shape_n=weight.outputs,
            shape_k=weight.inputs,
            weight_config=config,
            input_config={"dtype": "float8e4m3", "group_size": config["group_size"]}
            if weight.fp8_inputs
            else {},
            num_experts=len(weight.values) if weight.values.dim() == 3 else None,
            torch_dtype=torch.bfloat16,
        )
    scales = weight.scales.view(layer.weight_scale.dtype)
    layer.load_from_tensors({"weight": weight.values.view(torch.int32), "weight_scale": scales})
    layer.transform()

    def prepare(x: Tensor, starts: Tensor | None) -> Callable[[], Tensor]:
        kind = "dense" if starts is None else "grouped_contiguous"
        codes, scales = _in_fp8(x, weight) if weight.fp8_inputs else (x, None)
        compute = {"gemm_type": kind, "use_batch_invariant": invariant}
        return partial(layer, codes, input_scale=scales, expert_layout=starts, compute_config=compute)

    return prepare


_LIBRARIES: dict[str, Callable[[PackedMatrix], Prepare]] = {
    "torch": _torch,
    "DeepGEMM": _deep_gemm,
    "humming": _humming,
    "humming, invariant": partial(_humming, invariant=True),
}
_HUMMING = ("humming", "humming, invariant")


@dataclass(frozen=True)
class _Product:
    outputs: int
    width: int
    stored: Format | None

    def own(self, inputs: Inputs) -> Sized:
        ops = inputs.ops()
        matrix = ops.pack(_weight(inputs, "weight", self.outputs, self.width, self.stored))
        return lambda size: Call(partial(ops.linear, inputs.rows("x", size, self.width), matrix))

    def other(self, library: str, inputs: Inputs) -> Sized:
        prepare = _LIBRARIES[library](_weight(inputs, "weight", self.outputs, self.width, self.stored))
        return lambda size: Call(prepare(inputs.rows("x", size, self.width), None))


@dataclass(frozen=True)
class _Experts:
    count: int
    hidden: int
    width: int
    stored: Format

    def own(self, inputs: Inputs) -> Sized:
        ops, (gate_up, down) = inputs.ops(), self._weights(inputs)
        assert gate_up.scales is not None
        halves = zip(gate_up.values.chunk(2, 1), gate_up.scales.chunk(2, 1), strict=True)
        gate, up = (replace(gate_up, values=a.contiguous(), scales=b.contiguous()) for a, b in halves)
        experts = ops.moe.pack(Experts(gate, up, down, torch.inf))

        def sized(size: Size) -> Call:
            x, chosen = self._rows(inputs, size)
            routing = Routing(chosen.int(), torch.ones_like(chosen, dtype=torch.float32))
            return Call(partial(ops.moe.experts, x, experts, routing))

        return sized

    def other(self, library: str, inputs: Inputs) -> Sized:
        first, second = map(_LIBRARIES[library], self._weights(inputs))
        alignment = 128 if library == "DeepGEMM" else 1  # of each expert's rows

        def sized(size: Size) -> Call:
            x, chosen = self._rows(inputs, size)
            is_chosen = torch.nn.functional.one_hot(chosen.flatten(), self.count)
            counts = -(-is_chosen.sum(0) // alignment) * alignment
            starts = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
            places = ((starts[:-1] + is_chosen.cumsum(0) - 1) * is_chosen).sum(1).view_as(chosen)
            lines = x.new_zeros(int(starts[-1]), self.hidden)
            lines[places] = x[:, None]
            widen = first(lines, starts)
            gate, up = widen().float().chunk(2, 1)
            narrow = second((torch.nn.functional.silu(gate) * up).to(x.dtype), starts)
            return Call(lambda: (widen(), narrow())[1], lambda result: result[places].sum(1))

        return sized

    def _rows(self, inputs: Inputs, size: Size) -> tuple[Tensor, Tensor]:
        scores = inputs.rows("scores", size, self.count, dtype=torch.float32)
        return inputs.rows("x", size, self.hidden), scores.topk(_TOP).indices.sort().values

    def _weights(self, inputs: Inputs) -> list[PackedMatrix]:
        stacks = []
        for shape in ((2 * self.width, self.hidden), (self.hidden, self.width)):
            matrices = (
                _weight(inputs, f"{shape} {expert}", *shape, self.stored) for expert in range(self.count)
            )
            stacks.append(
                stack := _weight(inputs, "", *shape, self.stored).empty_stack(self.count, inputs.device)
            )
            for expert, matrix in enumerate(matrices):
                stack[expert] = matrix
        return stacks


def _products_alone(work: _Product | _Experts, inputs: Inputs) -> Sized:
    """Our kernels for just the work that a library's time includes."""
    own = work.own(inputs)

    def sized(size: Size) -> Call:
        with recording() as launches:
            result = own(size).run()
        products = [each for each in launches if "product" in each.kernel.__name__]

        def run() -> Tensor:
            for each in products:
                each.kernel[each.grid](*each.arguments, **each.keywords)
            return result

        return Call(run)

    return sized


def problems(*, tiny: bool) -> dict[str, Problem]:
    """Llama-3.1-8B's and GLM-5.2's widest products, and a quarter of V4.1's and GLM's experts."""

    def problem(work: _Product | _Experts, *libraries: str) -> Problem:
        kernels: dict[str, Kernel] = {name: partial(work.other, name) for name in libraries}
        if work.stored and work.stored.element == "e4m3" and not tiny:
            kernels = {f"{OWN}, products alone": partial(_products_alone, work)} | kernels
        rows = (1, 6) if tiny else (1, 32, 256, 4096)
        return Problem(tuple(Size(count) for count in rows), {OWN: work.own} | kernels)

    llama, glm = [(256, 512)] * 2 if tiny else [(4096, 14336), (6144, 16384)]
    v41_experts, glm_experts = [(4, 256, 128)] * 2 if tiny else [(96, 5120, 2304), (64, 6144, 2048)]
    return {
        "bfloat16": problem(_Product(*llama, None), "torch", "DeepGEMM"),
        "fp8-rows": problem(_Product(*llama, _FP8_ROWS), "torch", *_HUMMING),
        "fp8-blocks": problem(_Product(*glm, _FP8_BLOCKS), "torch", "DeepGEMM", *_HUMMING),
        "int4": problem(_Product(*llama, _INT4), *_HUMMING),
        "mxfp4-experts": problem(_Experts(*v41_experts, _MXFP4), *_HUMMING),
        "fp8-experts": problem(_Experts(*glm_experts, _FP8_BLOCKS), "DeepGEMM", *_HUMMING),
    }
