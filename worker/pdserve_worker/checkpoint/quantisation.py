"""Names the tensors that each quantiser writes for a matrix, and says how they are laid out."""

from typing import Literal, NamedTuple

import torch

from pdserve_api.quantisation import Quantisation, Scheme
from pdserve_kernels.formats import MXFP4_BLOCK
from pdserve_kernels.formats.elements import BITS

Use = Literal["linear", "expert", "table"]

VALUES_NAMES = ("weight", "weight_packed", "qweight")
TABLE = Scheme("fp8", "e4m3", MXFP4_BLOCK, "e8m0")  # DeepSeek's Engram


class Packing(NamedTuple):
    """The tensors of one matrix. Their names follow its module's."""

    values_dtype: torch.dtype
    values: str = "weight"
    scales: tuple[str, ...] = ("weight_scale",)  # any of these
    factor: str | None = None
    zeros: str = "weight_zero_point"
    input_groups: str = "weight_g_idx"
    transposed: bool = False  # inputs come first


def packing_of(scheme: Scheme) -> Packing:
    is_nvfp4, is_compressed = scheme.scale == "e4m3", scheme.writer == "compressed-tensors"
    if scheme.in_words:
        if is_compressed:
            return Packing(torch.int32, "weight_packed")
        return Packing(torch.int32, "qweight", ("scales",), None, "qzeros", "g_idx", transposed=True)
    dtype = {"e4m3": torch.float8_e4m3fn, "int8": torch.int8}.get(scheme.element, torch.uint8)
    if scheme.writer == "fp8":  # DeepSeek's name, transformers' and AutoFP8's
        names = ("scale", "weight_scale_inv", "weight_scale")
        dtype = torch.int8 if scheme.element == "e2m1" else dtype
        return Packing(dtype, scales=names if scheme.scale == "e8m0" else (*names[1:], names[0]))
    if is_compressed and scheme.element == "e2m1":
        return Packing(dtype, "weight_packed", factor="weight_global_scale" if is_nvfp4 else None)
    return Packing(dtype, factor="weight_scale_2" if is_nvfp4 else None)


def codes_per_entry(scheme: Scheme) -> int:
    return (32 if scheme.in_words else 8) // BITS[scheme.element]


def block_of(scheme: Scheme, outputs: int, inputs: int) -> tuple[int, int]:
    """That of the stored scales."""
    return scheme.block[0] or outputs, scheme.block[1] or inputs


def published(quantisation: Quantisation, module: str, use: Use) -> Scheme | None:
    """What a checkpoint with this config holds, unless somebody has converted a part of it."""
    if use == "table" and quantisation.quant_method == "fp8":
        return TABLE
    return quantisation.likely(module, is_expert=use == "expert")
