"""Reads a config's `quantization_config`, and refuses the schemes that no worker can serve."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from pdserve_api.errors import UserError
from pdserve_api.families import families_with, traits_of

_Side = Annotated[int, Meta(gt=0, le=2**16)]
_Pattern = Annotated[str, Meta(max_length=256)]


class _Weights(Struct, frozen=True, kw_only=True):
    num_bits: Literal[4]
    group_size: Annotated[int, Meta(gt=0, le=2**16, multiple_of=8)]
    symmetric: bool = True
    actorder: Literal["weight", "static"] | None = None  # these leave the columns in their order


class _Group(Struct, frozen=True):
    weights: _Weights


class QuantisationConfig(Struct, frozen=True, kw_only=True):
    """The schemes that can be served."""

    quant_method: Literal["fp8", "modelopt", "compressed-tensors", "mxfp4"] | None

    # fp8
    fmt: Literal["e4m3"] = "e4m3"
    scale_fmt: Literal["ue8m0"] | None = None
    weight_block_size: tuple[_Side, _Side] | None = None
    expert_dtype: Literal["fp4", "fp8"] | None = None
    # modelopt
    quant_algo: Literal["NVFP4"] = "NVFP4"
    ignore: Annotated[tuple[_Pattern, ...], Meta(max_length=4096)] = ()
    # compressed-tensors
    format: Literal["pack-quantized", "mxfp4-pack-quantized"] | None = None
    config_groups: dict[str, _Group] = {}
    transform_config: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.transform_config:
            raise ValueError("transform_config rotates the weights, which is not computed")
        if not all(group.weights.symmetric for group in self.config_groups.values()):
            raise ValueError("quantised weights must be symmetric")
        if self.quant_method == "compressed-tensors" and not (self.format and len(self.group_sizes) == 1):
            raise ValueError("compressed-tensors needs a format, and config_groups with one group_size")

    @property
    def group_sizes(self) -> set[int]:
        return {group.weights.group_size for group in self.config_groups.values()}


def quantisation_section(config: dict[str, Any]) -> object:
    """Returns the section in the shape of `QuantisationConfig`, or None if the config has none."""
    nested = config.get("text_config")
    section = config.get("quantization_config") or (
        nested.get("quantization_config") if isinstance(nested, dict) else None
    )
    if section and isinstance(section, dict):  # V4 has this key beside the section, and V4.1 inside it
        return {"expert_dtype": config.get("expert_dtype")} | section
    return section or None


def check_quantisation(config: dict[str, Any], origin: object) -> None:
    """`config` must have a `model_type`."""
    if (section := quantisation_section(config)) is None:
        return
    method = section.get("quant_method") if isinstance(section, dict) else None
    refusal = (
        f"{origin} is quantised" + (f" with {method!r:.40}" if method else "") + ", which is not supported"
    )
    if not traits_of(config["model_type"]).quantised:
        raise UserError(
            f"{refusal} for {config['model_type']}; serve the unquantised checkpoint. Quantised ones load "
            f"only for {families_with('quantised')}"
        )
    try:
        msgspec.convert(section, QuantisationConfig)
    except msgspec.ValidationError as error:
        raise UserError(
            f"{refusal} in this form ({error}); serve a checkpoint that is unquantised, or in block FP8, "
            "NVFP4, MXFP4 or symmetric INT4"
        ) from None
