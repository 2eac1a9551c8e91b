"""Rounds weights to int8 as ggml's Q8_0 does, into the layout of `Matrix` in csrc/commands.h."""

import torch
from torch import Tensor
from torch.nn import functional

from pdserve_kernels.errors import KernelError

GROUP_INPUTS = 32
GROUP_BYTES = GROUP_INPUTS + 2  # of one output: its values, and a float16 scale

_PANELS_AT_ONCE = 64  # bounds the float32 copies


def pack_int8(data: Tensor, parts: list[Tensor], panel_width: int) -> None:
    """Each part, `[outputs, inputs]`, fills an equal share of every panel in `data`."""
    width, groups = panel_width // len(parts), -(-parts[0].shape[1] // GROUP_INPUTS)
    panels = data.view(-1, groups, panel_width * GROUP_BYTES)
    by_chunk = zip(*(part.split(_PANELS_AT_ONCE * width) for part in parts), strict=True)
    for out, chunks in zip(panels.split(_PANELS_AT_ONCE), by_chunk, strict=True):
        columns = torch.cat([_in_panels(chunk, width) for chunk in chunks], dim=1)
        scales, values = _round(columns.transpose(1, 2))  # [panels, groups, panel_width, ...]
        out[..., : 2 * panel_width] = scales.flatten(2).contiguous().view(torch.int8)
        out[..., 2 * panel_width :] = values.unflatten(-1, (-1, 2)).transpose(2, 3).flatten(2)


def _in_panels(weight: Tensor, width: int) -> Tensor:
    """`[panels, width, groups, GROUP_INPUTS]`, padded with zeros."""
    outputs, inputs = weight.shape
    padding = (0, -inputs % GROUP_INPUTS, 0, -outputs % width)
    padded = functional.pad(weight.detach().to("cpu", torch.float32), padding)
    return padded.reshape(len(padded) // width, width, -1, GROUP_INPUTS)


def _round(groups: Tensor) -> tuple[Tensor, Tensor]:
    scales = groups.abs().amax(-1, keepdim=True) / 127
    if not (stored := scales.half()).isfinite().all():
        raise KernelError("int8 needs finite weights below 8.3 million: remove model.quantization")
    scaled = groups * torch.where(stored > 0, 1 / scales, 0)
    return stored, (scaled + (2 * scaled.frac()).trunc()).trunc().to(torch.int8)  # halves round outwards
