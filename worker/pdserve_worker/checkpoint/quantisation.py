"""Parses `quantization_config`. A tensor's own name and dtype say whether it is quantised at all."""

from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

import torch

from pdserve_api.quantisation import QuantisationConfig
from pdserve_kernels.formats import MXFP4_BLOCK, NVFP4_BLOCK
from pdserve_kernels.formats.elements import Element
from pdserve_kernels.formats.matrices import Scale

Use = Literal["linear", "expert", "table"]


class Packing(NamedTuple):
    """How one matrix is stored. The names follow its module's."""

    element: Element
    block: tuple[int, int]
    scale: Scale
    values_dtype: torch.dtype
    values_name: str = "weight"
    scales_name: str = "weight_scale"


NVFP4 = Packing("e2m1", NVFP4_BLOCK, "e4m3", torch.uint8)
FACTOR_NAME = "weight_scale_2"  # NVFP4's


class Quantisation(QuantisationConfig, frozen=True, kw_only=True):
    @property
    def largest_block(self) -> int:
        if self.quant_method == "modelopt":
            return max(NVFP4_BLOCK)
        return max(self.weight_block_size or self.group_sizes or (1,))

    @property
    def compressed(self) -> Packing | None:
        """That of every `weight_packed`."""
        if self.quant_method != "compressed-tensors":
            return None
        if self.format == "pack-quantized":
            return Packing("int4", (1, max(self.group_sizes)), "bfloat16", torch.int32, "weight_packed")
        return Packing("e2m1", MXFP4_BLOCK, "e8m0", torch.uint8, "weight_packed")

    def in_blocks(self, element: Element, use: Use) -> Packing | None:
        """DeepSeek's formats. None if the config lacks the size of a block."""
        block = MXFP4_BLOCK if element == "e2m1" or use == "table" else self.weight_block_size
        if block is None:
            return None
        dtype = torch.int8 if element == "e2m1" else torch.float8_e4m3fn
        if block[0] == 1 or self.scale_fmt == "ue8m0":
            return Packing(element, block, "e8m0", dtype, scales_name="scale")
        return Packing(element, block, "float32", dtype, scales_name="weight_scale_inv")

    def published(self, module: str, use: Use) -> Packing | None:
        """What a checkpoint with this config holds, unless somebody has converted a part of it."""
        if self.quant_method == "fp8":
            is_fp4 = use == "expert" and self.expert_dtype == "fp4"
            if (packing := self.in_blocks("e2m1" if is_fp4 else "e4m3", use)) is None:
                raise ValueError("has no quantization_config.weight_block_size")
            return packing
        if self.quant_method == "modelopt":
            return None if any(fnmatchcase(module, pattern) for pattern in self.ignore) else NVFP4
        # Its `ignore` holds regular expressions, which a stranger's config could make run for ever.
        return self.compressed if use == "expert" else None
