"""Converts FP8 in the E4M3 format. Before sm_89 Triton has no such type, so integers give the same bits."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdserve_kernels.cuda.triton.launch import capability


def as_argument(tensor: Tensor) -> Tensor:
    """For `load_floats` and `store_floats`, which take int8 for E4M3."""
    lacks_type = tensor.dtype == torch.float8_e4m3fn and 0 < capability(tensor.device) < 89
    return tensor.view(torch.int8) if lacks_type else tensor


def _has_type(_semantic: Any = None) -> tl.constexpr:
    """Asks the compiler about its target. The interpreter passes nothing."""
    return tl.constexpr(_semantic is None or "fp8e4nv" in _semantic.builder.options.supported_fp8_dtypes)


setattr(_has_type, tl.core.TRITON_BUILTIN, True)


@triton.jit
def decode_e4m3(codes):
    if _has_type():
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:  # in the same places of a float16, a code is 2**-8 of its value
        size, sign = codes.to(tl.int32) & 0x7F, codes.to(tl.int32) & 0x80
        bits = tl.where(size == 0x7F, 0x7E00, size << 7) | sign << 8
        values = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256
    return values


@triton.jit
def encode_e4m3(x):
    """Rounds float32 to the nearest even code, and saturates."""
    if _has_type():
        codes = x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        bits, size = x.to(tl.int32, bitcast=True), tl.minimum(tl.abs(x), 448.0)
        wide = size.to(tl.int32, bitcast=True)
        normal = ((wide + 0x7FFFF + (wide >> 20 & 1)) >> 20) - (120 << 3)
        small = (size + 2.0**14).to(tl.int32, bitcast=True) & 15  # the sum is rounded to steps of 2**-9
        code = tl.where((bits & 0x7FFFFFFF) > 0x7F800000, 0x7F, tl.where(size < 2.0**-6, small, normal))
        codes = (code | (bits >> 24 & 0x80)).to(tl.uint8)
    return codes


@triton.jit
def load_floats(pointers, mask):
    values = tl.load(pointers, mask, 0.0)
    if values.dtype == tl.int8:
        values = decode_e4m3(values).to(tl.bfloat16)
    return values


@triton.jit
def store_floats(pointers, values, mask):
    if pointers.dtype.element_ty == tl.int8:
        values = encode_e4m3(values).to(tl.int8, bitcast=True)
    tl.store(pointers, values, mask)
