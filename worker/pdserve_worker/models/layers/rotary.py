"""Rotary position tables, with the scaling schemes that checkpoints use."""

import math
from typing import Annotated, Literal

import torch
from msgspec import Meta, Struct
from torch import Tensor

_Scheme = Literal["default", "linear", "llama3", "yarn", "proportional"]
_Positive = Annotated[float, Meta(gt=0)]


class RotaryConfig(Struct, frozen=True, kw_only=True):
    """A config's `rope_parameters`, or the older `rope_scaling`."""

    rope_type: _Scheme | None = None
    type: _Scheme | None = None  # the older spelling
    rope_theta: Annotated[float, Meta(gt=1)] | None = None
    factor: _Positive = 0.0  # every scheme but the default needs one
    original_max_position_embeddings: Annotated[int, Meta(gt=0)] | None = None
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: _Positive = 32.0
    beta_slow: _Positive = 1.0
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True
    partial_rotary_factor: float | None = None
    mrope_section: tuple[int, int, int] | None = None  # the pairs that an image's three axes turn

    def __post_init__(self) -> None:
        if self.scheme not in ("default", "proportional") and not self.factor:
            raise ValueError(f"{self.scheme} scaling needs a factor")
        self._check_share()

    def _check_share(self) -> None:
        if self.partial_rotary_factor not in (None, 1):
            raise ValueError("partial_rotary_factor must be 1")

    @property
    def scheme(self) -> _Scheme:
        return self.rope_type or self.type or "default"


class PartialRotaryConfig(RotaryConfig, frozen=True, kw_only=True):
    """The same, for a family whose heads may turn only in part."""

    def _check_share(self) -> None:
        if self.partial_rotary_factor is not None and not 0 < self.partial_rotary_factor <= 1:
            raise ValueError("partial_rotary_factor must be above 0, and at most 1")


def rotary_table(config: RotaryConfig, *, theta: float, width: int, trained: int, positions: int) -> Tensor:
    """`[positions, width]`: cosines, then sines. `trained` is the context before any scaling."""
    frequencies = theta ** -(torch.arange(0, width, 2, dtype=torch.float64) / width)
    stretched = _stretched_share(config, frequencies, theta, trained)
    frequencies = frequencies * (1 - stretched + stretched / (config.factor or 1))
    if config.scheme == "proportional":  # the slowest pairs stand still
        frequencies[int((config.partial_rotary_factor or 1) * width // 2) :] = 0
    # Checkpoints were trained on angles rounded to float32.
    angles = torch.outer(torch.arange(positions, dtype=torch.float32), frequencies.float()).double()
    return (torch.cat([angles.cos(), angles.sin()], dim=1) * _magnitude(config)).float()


def _stretched_share(config: RotaryConfig, frequencies: Tensor, theta: float, trained: int) -> Tensor:
    """For each frequency: 0 leaves it alone, and 1 slows it by the whole factor."""
    match config.scheme:
        case "default":
            return torch.zeros_like(frequencies)
        case "linear" | "proportional":
            return torch.ones_like(frequencies)
        case "llama3":
            turns = frequencies * trained / math.tau
            band = config.high_freq_factor - config.low_freq_factor
            return ((config.high_freq_factor - turns) / band).clamp(0, 1)
        case "yarn":
            pairs = len(frequencies)
            low, high = (
                pairs * math.log(trained / (turns * math.tau), theta)
                for turns in (config.beta_fast, config.beta_slow)
            )
            if config.truncate:
                low, high = math.floor(low), math.ceil(high)
            low, high = max(low, 0), min(high, 2 * pairs - 1)
            return ((torch.arange(pairs, dtype=torch.float64) - low) / max(high - low, 1e-3)).clamp(0, 1)


def _magnitude(config: RotaryConfig) -> float:
    if config.scheme != "yarn":
        return 1.0
    if config.attention_factor is not None:
        return config.attention_factor
    growth = 0.1 * math.log(max(config.factor, 1))
    if config.mscale and config.mscale_all_dim:
        return (1 + growth * config.mscale) / (1 + growth * config.mscale_all_dim)
    return 1 + growth
