"""Defines the bytes of quantised weights and cache rows, and their values. Kernels must agree."""

from pdserve_kernels.formats.matrices import (
    MXFP4_BLOCK,
    NVFP4_BLOCK,
    PackedMatrix,
    concatenate,
    have_one_format,
    in_group_order,
    quantise,
    quantise_inputs,
)
from pdserve_kernels.formats.rows import RowFormat, row_format

__all__ = [
    "MXFP4_BLOCK",
    "NVFP4_BLOCK",
    "PackedMatrix",
    "RowFormat",
    "concatenate",
    "have_one_format",
    "in_group_order",
    "quantise",
    "quantise_inputs",
    "row_format",
]
