"""Chooses each weight's kernel, and lays the weight out for it."""

import functools

import torch
from torch import Tensor

from pdserve_kernels.cuda.triton.launch import capability
from pdserve_kernels.cuda.triton.products import slabs
from pdserve_kernels.cuda.triton.products.general import GeneralProduct
from pdserve_kernels.cuda.triton.products.inputs import WIDEST_BLOCK
from pdserve_kernels.cuda.triton.products.job import Product
from pdserve_kernels.cuda.triton.products.narrow import NarrowProduct, is_narrow
from pdserve_kernels.cuda.triton.products.persistent import PersistentProduct
from pdserve_kernels.cuda.triton.products.reordered import ReorderedProduct
from pdserve_kernels.cuda.triton.products.splits import Splits
from pdserve_kernels.cuda.triton.products.streaming import StreamingProduct, can_stream
from pdserve_kernels.cuda.triton.products.tiled import BLOCK, TiledProduct, agreeing_tilings
from pdserve_kernels.cuda.triton.products.tilings import NARROW, Scaling, Tiling, tilings_for
from pdserve_kernels.cuda.triton.products.unpacking import UnpackingProduct
from pdserve_kernels.formats import PackedMatrix, in_group_order
from pdserve_kernels.formats.matrices import decode_scales

_TRIAL_ROWS, _TRIAL_OUTPUTS, _TRIAL_INPUTS = 144, 272, 1024
_BLOCK: int = BLOCK.value


class Packer:
    def __init__(
        self, device: torch.device, weight_dtype: torch.dtype, activation_dtype: torch.dtype
    ) -> None:
        self._device = device
        self._weight_dtype = weight_dtype
        self._activation_dtype = activation_dtype
        self.tilings = functools.cache(self._try_tilings)

    def __call__(self, *weights: Tensor | PackedMatrix, groups: int = 1) -> Product:
        """Takes a matrix or a stack, or a gate's and the one that it gates."""
        assert groups == 1 or len(weights) == 1
        packed = [each if isinstance(each, PackedMatrix) else PackedMatrix(each.detach()) for each in weights]
        if groups == 1 and (reordered := in_group_order(packed)):
            return ReorderedProduct(self(*reordered[0]), reordered[1].to(self._device))
        stacks = tuple(each[None] if each.values.dim() == 2 else each for each in packed)
        first = stacks[0]
        if not any(stack.element for stack in stacks):
            dtype = first.values.dtype if isinstance(weights[0], PackedMatrix) else self._weight_dtype
            values = self._interleaved([stack.values for stack in stacks], dtype)
            if groups == 1 and is_narrow(values, self._activation_dtype):
                return NarrowProduct(values, NARROW)
            return self._kind(values)(values, self.tilings(None), groups)

        stacks = tuple(stack.to(self._device) for stack in stacks)
        is_hopper = capability(self._device) == 90 and self._activation_dtype == torch.bfloat16
        if is_hopper and all(stack.format == first.format for stack in stacks):
            if scaling := fp8_scaling(first, groups):
                return self._fp8(stacks, scaling, groups)
            has_whole_tiles = (
                first.outputs // groups % (2 * slabs.SLAB.value) == first.inputs % slabs.LONGEST_STEP == 0
            )
            if slabs.slab_format(first) and (groups == 1 or has_whole_tiles):
                outputs = len(stacks) * first.outputs
                splits = Splits.of(len(first.values) * outputs, first.inputs, self._device)
                return UnpackingProduct(slabs.arrange(*stacks), outputs, first.inputs, groups, splits)
        return GeneralProduct(stacks, groups)

    def _fp8(self, stacks: tuple[PackedMatrix, ...], scaling: Scaling, groups: int) -> TiledProduct:
        codes = self._interleaved([stack.values for stack in stacks], torch.uint8).view(torch.float8_e4m3fn)
        scales = torch.stack(
            [decode_scales(each.scales) for each in stacks if each.scales is not None], dim=2
        )
        if scaling == "row":
            return self._kind(codes)(codes, self.tilings(scaling), groups, factors=scales.flatten(1))
        if not can_stream(codes, self._activation_dtype):
            return TiledProduct(codes, self.tilings(scaling), groups, block_scales=scales)
        tickets = codes.new_zeros(1, dtype=torch.int32)
        return PersistentProduct(codes, self.tilings(scaling), groups, block_scales=scales, tickets=tickets)

    def _kind(self, weight: Tensor) -> type[TiledProduct]:
        return StreamingProduct if can_stream(weight, self._activation_dtype) else TiledProduct

    def _interleaved(self, parts: list[Tensor], dtype: torch.dtype) -> Tensor:
        """Interleaves the stacks' rows. Each goes straight to its place, so none is held twice."""
        if len(parts) == 1:
            return parts[0].to(self._device, dtype).contiguous()
        count, outputs, inputs = parts[0].shape
        data = torch.empty(count, outputs, len(parts), inputs, dtype=dtype, device=self._device)
        for place, part in zip(data.unbind(2), parts, strict=True):
            place.copy_(part)
        return data.flatten(1, 2)

    def _try_tilings(self, scaling: Scaling | None) -> tuple[Tiling, ...]:
        device, dtype = self._device, self._activation_dtype
        drawn = torch.randn(
            _TRIAL_ROWS + _TRIAL_OUTPUTS, _TRIAL_INPUTS, generator=torch.Generator().manual_seed(0)
        )
        x, weight = (
            drawn[:_TRIAL_ROWS].to(dtype),
            drawn[None, _TRIAL_ROWS:].to(torch.float8_e4m3fn if scaling else dtype),
        )
        scales = torch.ones(1, -(-_TRIAL_OUTPUTS // _BLOCK), 1, _TRIAL_INPUTS // _BLOCK) / 3
        tilings = tilings_for(device, dtype, scaling)
        trial = TiledProduct(
            weight.to(device), tilings, block_scales=scales.to(device) if scaling == "block" else None
        )
        return agreeing_tilings(trial, x.to(device))


def fp8_scaling(weight: PackedMatrix, groups: int) -> Scaling | None:
    """How FP8 tensor cores can take this weight, if it was made for them."""
    if not weight.fp8_inputs or weight.element != "e4m3" or weight.factor is not None:
        return None
    if weight.by_row and groups == 1 and weight.inputs % 16 == 0 and weight.inputs <= WIDEST_BLOCK:
        return "row"
    has_whole_blocks = weight.inputs % _BLOCK == 0 and (groups == 1 or weight.outputs // groups % _BLOCK == 0)
    return "block" if weight.block == (_BLOCK, _BLOCK) and has_whole_blocks else None
