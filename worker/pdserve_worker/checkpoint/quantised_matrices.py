"""Reads a quantised matrix in any quantiser's layout, and brings it to that of `PackedMatrix`."""

import math
from collections.abc import Collection
from typing import Protocol

import torch
from torch import Tensor

from pdserve_api.errors import UserError
from pdserve_api.quantisation import UNDECLARED, Quantisation, Scheme
from pdserve_kernels.formats import PackedMatrix, elements
from pdserve_worker.checkpoint.quantisation import TABLE, Use, block_of, codes_per_entry, packing_of

_FLOATS = ("F32", "BF16", "F16")
_VALUES = {
    torch.int32: ("I32",),
    torch.float8_e4m3fn: ("F8_E4M3",),
    torch.int8: ("I8",),
    torch.uint8: ("U8",),
}
_BLOCK_SCALES = ("F8_E8M0", "U8", *_FLOATS)  # conversions hold any kind, whatever their config says
_WORD = 8  # the most codes in an entry of any tensor
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of eight neighbouring outputs in their word
_NOT_COMPUTED = {"pre_quant_scale": "scales the inputs", "svdquant_lora_a": "adds a low-rank term"}


class Tensors(Protocol):
    """The part of a `Checkpoint` that this module uses."""

    @property
    def quantisation(self) -> Quantisation: ...

    def __contains__(self, name: str) -> bool: ...

    def shape_of(self, name: str) -> list[int] | None: ...

    def dtype_of(self, name: str) -> str: ...

    def raw(
        self,
        name: str,
        dtypes: Collection[str],
        shape: tuple[int, ...],
        where: tuple[slice, ...],
        shared: bool,
    ) -> Tensor: ...

    def fault(self, name: str, fault: str) -> UserError: ...


class QuantisedMatrix:
    """One module's tensors, with the one of the config's schemes that fits them best."""

    def __init__(self, tensors: Tensors, module: str, values: str, shape: tuple[int, int], use: Use) -> None:
        """`values` is the whole name of the tensor with the codes."""
        self._tensors = tensors
        self._module = module
        self._name = values
        self._shape = shape
        self._use = use
        self.scheme = self._find_scheme()
        self._packing = packing_of(self.scheme)
        for end, effect in _NOT_COMPUTED.items():
            if (name := f"{module}.{end}") in tensors:
                raise tensors.fault(name, f"{effect}, which is not supported; use plain NVFP4 or FP8")

    def read(self, rows: range, columns: range) -> PackedMatrix:
        """Reads the whole words and blocks around a part, and cuts it out of them."""
        scheme, (outputs, inputs) = self.scheme, self._shape
        input_groups = self._input_groups()
        has_all_groups = input_groups is not None or not scheme.block[1]
        wide_rows = _widened(rows, math.lcm(scheme.block[0] or 1, _WORD if scheme.in_words else 1), outputs)
        wide_columns = _widened(columns, math.lcm(1 if has_all_groups else scheme.block[1], _WORD), inputs)
        down = _entries(wide_rows, scheme.block[0]) if scheme.block[0] else slice(None)
        across = slice(None) if has_all_groups else _entries(wide_columns, scheme.block[1])

        values = self._values(wide_rows, wide_columns)
        scales, zeros = self._scales(down, across), self._zeros(down, across)
        if not scheme.block[0]:  # one scale for each row lets projections be joined
            scales = scales.repeat(len(wide_rows), 1)
            zeros = None if zeros is None else zeros.repeat(len(wide_rows), 1)
        matrix = PackedMatrix(
            values,
            scales,
            scheme.element,
            (scheme.block[0] or 1, scheme.block[1] or len(wide_columns)),
            self._factor(len(wide_rows), values.device),
            zeros,
            None if input_groups is None else input_groups[_entries(wide_columns)],
            scheme.fp8_inputs,
        )
        return matrix.part(_within(rows, wide_rows), _within(columns, wide_columns))

    def _find_scheme(self) -> Scheme:
        tensors, quantisation, module = self._tensors, self._tensors.quantisation, self._module
        dtype, schemes = tensors.dtype_of(self._name), quantisation.schemes
        if self._use == "table" and quantisation.quant_method == "fp8":
            schemes = (TABLE, *schemes)
        elif not schemes and f"{module}.weight_scale" in tensors:
            schemes = UNDECLARED
        named = [each for each in schemes if self._name == f"{module}.{packing_of(each).values}"]
        if not named:
            raise tensors.fault(
                self._name, f"is {dtype}, but config.json has no quantization_config for that"
            )
        found = [each for each in named if dtype in _dtypes_of(each)] or named
        if len(found) > 1:
            found = [each for each in found if self._fits(each)] or found
        if len(found) > 1 and (likely := quantisation.likely(module, is_expert=True)) in found:
            return likely
        return found[0]

    def _fits(self, scheme: Scheme) -> bool:
        scales = self._tensors.shape_of(self._scales_name(scheme))
        fits = scales is not None and math.prod(scales) == math.prod(self._grid(scheme))
        return fits and self._tensors.shape_of(self._name) == list(self._values_shape(scheme))

    def _values_shape(self, scheme: Scheme) -> tuple[int, int]:
        (outputs, inputs), count = self._shape, codes_per_entry(scheme)
        if scheme.writer == "awq":
            return inputs, -(-outputs // count)
        return (
            (-(-inputs // count), outputs)
            if packing_of(scheme).transposed
            else (outputs, -(-inputs // count))
        )

    def _grid(self, scheme: Scheme) -> tuple[int, int]:
        (outputs, inputs), block = self._shape, block_of(scheme, *self._shape)
        return -(-outputs // block[0]), -(-inputs // block[1])

    def _scales_name(self, scheme: Scheme) -> str:
        names = [f"{self._module}.{end}" for end in packing_of(scheme).scales]
        return next((name for name in names if name in self._tensors), names[0])

    def _values(self, rows: range, columns: range) -> Tensor:
        scheme, count = self.scheme, codes_per_entry(self.scheme)
        where = _entries(rows), _entries(columns, count)
        if scheme.writer == "awq":
            where = _entries(columns), _entries(rows, count)
        elif self._packing.transposed:
            where = where[1], where[0]
        stored = self._read(self._name, _dtypes_of(scheme), self._values_shape(scheme), where)
        if scheme.writer == "awq":
            return elements.pack(self._codes(stored).T[: len(rows)], scheme.element).contiguous()
        values = (stored.T.contiguous() if self._packing.transposed else stored).view(torch.uint8)
        if scheme.in_words:
            return values[:, : len(columns) * elements.BITS[scheme.element] // 8].contiguous()
        if scheme.element == "int8":
            return values ^ elements.ZERO["int8"]
        is_checked = scheme.element == "e4m3" and self._use != "table"  # every rank would read a whole table
        if is_checked and (values.max() == 0xFF or values.view(torch.int8).max() == 0x7F):
            raise self._tensors.fault(self._name, "is damaged: it holds NaN")
        return values

    def _scales(self, down: slice, across: slice) -> Tensor:
        name, grid = self._scales_name(self.scheme), self._grid(self.scheme)
        is_nvfp4 = self.scheme.scale == "e4m3"
        dtypes = (
            ("F8_E4M3",) if is_nvfp4 else _FLOATS if self.scheme.element in elements.ZERO else _BLOCK_SCALES
        )
        if self._packing.transposed:
            scales = self._read(name, dtypes, grid[::-1], (across, down)).T.contiguous()
        else:
            scales = self._read(name, dtypes, grid, (down, across))
        scales = scales.view(torch.float8_e4m3fn) if is_nvfp4 else scales
        if self._use != "table":
            self._check_finite(name, scales)
        return scales

    def _zeros(self, down: slice, across: slice) -> Tensor | None:
        scheme, name, (height, groups) = self.scheme, self._end("zeros"), self._grid(self.scheme)
        words, usual = -(-height // codes_per_entry(scheme)), elements.ZERO.get(scheme.element, 0)
        if self._packing.transposed:
            zeros = self._codes(self._read(name, ("I32",), (groups, words))).T[:height]
            if scheme.writer == "gptq":  # it stores one less
                zeros = zeros + 1 & 2 * usual - 1
        elif not scheme.zero_points:
            return None
        elif self._tensors.dtype_of(name) == "I32":
            zeros = self._codes(self._read(name, ("I32",), (words, groups)).T.contiguous()).T[:height]
        else:
            zeros = self._read(name, ("I8",), (height, groups)) + usual
        return zeros[down, across].contiguous() if scheme.zero_points or (zeros != usual).any() else None

    def _input_groups(self) -> Tensor | None:
        scheme, name, inputs = self.scheme, self._end("input_groups"), self._shape[1]
        if not scheme.block[1] or not (
            scheme.act_order or (self._packing.transposed and name in self._tensors)
        ):
            return None
        groups, count = self._read(name, ("I32", "I64"), (inputs,)).int(), self._grid(scheme)[1]
        if groups.min() < 0 or groups.max() >= count:
            raise self._tensors.fault(name, f"is damaged: its values must be from 0 to {count - 1}")
        is_ordered = (groups == torch.arange(inputs, device=groups.device) // scheme.block[1]).all()
        # The experts of a stack must have one format.
        return None if is_ordered and not (scheme.act_order and self._use == "expert") else groups

    def _factor(self, outputs: int, device: torch.device) -> Tensor | None:
        if self._packing.factor is None:
            return None
        factor = self._read(self._end("factor"), _FLOATS, ()).float()
        factor = 1 / factor if self.scheme.writer == "compressed-tensors" else factor
        self._check_finite(self._end("factor"), factor)
        return factor.to(device).repeat(outputs)

    def _codes(self, words: Tensor) -> Tensor:
        """Gives each code in the words' last dimension a byte."""
        codes = elements.unpack(words.flatten().view(torch.uint8), self.scheme.element)
        if self.scheme.writer == "awq":
            codes = codes.view(-1, _WORD)[:, _AWQ_PLACES]
        return codes.view(len(words), -1)

    def _check_finite(self, name: str, scales: Tensor) -> None:
        if not (scales.float().isfinite().all() if scales.is_floating_point() else scales.max() < 0xFF):
            raise self._tensors.fault(name, "is damaged: it holds NaN or infinity")

    def _end(self, part: str) -> str:
        return f"{self._module}.{getattr(self._packing, part)}"

    def _read(
        self, name: str, dtypes: Collection[str], shape: tuple[int, ...], where: tuple[slice, ...] = ()
    ) -> Tensor:
        """Writers differ in which dimensions of one they keep."""
        found, shared = tuple(self._tensors.shape_of(name) or ()), self._use == "table"
        if found != shape and _squeezed(found) == _squeezed(shape):
            return self._tensors.raw(name, dtypes, found, (), shared).reshape(shape)[where].contiguous()
        return self._tensors.raw(name, dtypes, shape, where, shared)


def _dtypes_of(scheme: Scheme) -> tuple[str, ...]:
    is_deepseeks = scheme.writer == "fp8" and scheme.element == "e2m1"
    return ("I8", "U8") if is_deepseeks else _VALUES[packing_of(scheme).values_dtype]


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _widened(span: range, step: int, size: int) -> range:
    return range(span.start // step * step, min(size, -(-span.stop // step) * step))


def _within(span: range, wide: range) -> range:
    return range(span.start - wide.start, span.stop - wide.start)


def _entries(span: range, step: int = 1) -> slice:
    return slice(span.start // step, -(-span.stop // step))
