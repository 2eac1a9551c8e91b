"""Defines the bytes of quantised weights and cache rows, and their values. Kernels must agree."""

from pdserve_kernels.formats.matrices import MXFP4_BLOCK, NVFP4_BLOCK, PackedMatrix, quantise, quantise_inputs
from pdserve_kernels.formats.rows import RowFormat, row_format

__all__ = [
    "MXFP4_BLOCK",
    "NVFP4_BLOCK",
    "PackedMatrix",
    "RowFormat",
    "quantise",
    "quantise_inputs",
    "row_format",
]
