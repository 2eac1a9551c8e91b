"""Reads a config's `quantization_config`, and refuses the schemes that no worker can serve."""

from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from pdserve_api.errors import UserError
from pdserve_api.module_patterns import Modules

WHOLE = 0  # as the side of a block

_Side = Annotated[int, Meta(gt=0, le=2**16)]
_GroupSize = Annotated[int, Meta(ge=-1, le=2**16)]  # -1 for whole rows
_Names = Annotated[tuple[Annotated[str, Meta(max_length=1024)], ...], Meta(max_length=2**17)]
_MOST_SCHEMES = 256

Writer = Literal["fp8", "compressed-tensors", "modelopt", "awq", "gptq", "gptq_v2"]


class Scheme(NamedTuple):
    """How some of a checkpoint's matrices are quantised."""

    writer: Writer  # which decides the tensors' names and layout
    element: Literal["e4m3", "e2m1", "int4", "int8"]
    block: tuple[int, int]  # the outputs and inputs that share a scale
    scale: Literal["e8m0", "e4m3", "bfloat16", "float16", "float32"] = "float32"
    fp8_inputs: bool = False
    in_words: bool = False  # integers fill int32s
    zero_points: bool = False
    act_order: bool = False
    targets: Modules | None = None  # if not every linear layer


_BY_TENSOR, _BY_ROW = (WHOLE, WHOLE), (1, WHOLE)
_NVFP4 = Scheme("modelopt", "e2m1", (1, 16), "e4m3")
_MODELOPT = {
    "FP8": Scheme("modelopt", "e4m3", _BY_TENSOR, fp8_inputs=True),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("modelopt", "e4m3", _BY_ROW, fp8_inputs=True),
    "FP8_PB_WO": Scheme("modelopt", "e4m3", (128, 128)),
    "MXFP8": Scheme("modelopt", "e4m3", (1, 32), "e8m0", fp8_inputs=True),
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
    "MXFP4": Scheme("modelopt", "e2m1", (1, 32), "e8m0"),
    "W8A16": Scheme("modelopt", "int8", _BY_ROW),
}
UNDECLARED = (_NVFP4, _MODELOPT["FP8"])  # older ModelOpt checkpoints say nothing in config.json
_SUPPORTED = (
    "fp8 (by block, row or tensor); compressed-tensors (FP8, INT8, INT4, NVFP4, MXFP4, MXFP8); "
    f"awq (4 bits, gemm); gptq (4 or 8 bits); mxfp4; modelopt ({', '.join(_MODELOPT)})"
)


class _Method(Struct, frozen=True, kw_only=True, tag_field="quant_method"):
    modules_to_not_convert: _Names | None = None
    transform_config: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.transform_config:
            raise ValueError("transform_config rotates the weights, which is not computed")

    def schemes(self) -> list[Scheme]:
        raise NotImplementedError

    def skipped(self) -> Modules:
        return Modules(globs=self.modules_to_not_convert or ())


class _Fp8(_Method, frozen=True, tag="fp8"):
    fmt: Literal["e4m3", "float8_e4m3fn"] = "e4m3"
    scale_fmt: Literal["ue8m0", "float"] | None = None
    weight_block_size: tuple[_Side, _Side] | None = None
    expert_dtype: Literal["fp4", "fp8"] | None = None
    ignored_layers: _Names | None = None

    def schemes(self) -> list[Scheme]:
        blocks = [self.weight_block_size] if self.weight_block_size else [_BY_TENSOR, _BY_ROW]
        is_e8m0 = self.scale_fmt == "ue8m0" or (self.weight_block_size or (WHOLE,))[0] == 1
        found = [Scheme("fp8", "e4m3", block, "e8m0" if is_e8m0 else "float32", True) for block in blocks]
        targets = Modules(globs=["experts"] if self.expert_dtype == "fp4" else [])
        return [*found, Scheme("fp8", "e2m1", (1, 32), "e8m0", targets=targets)]

    def skipped(self) -> Modules:
        return Modules(globs=[*(self.modules_to_not_convert or ()), *(self.ignored_layers or ())])


class _Mxfp4(_Method, frozen=True, tag="mxfp4"):
    """gpt-oss's experts, which its family reads as whole stacks."""

    def schemes(self) -> list[Scheme]:
        return []


class _Layer(Struct, frozen=True):
    quant_algo: str


class _ModelOpt(_Method, frozen=True, tag="modelopt"):
    quant_algo: str = "NVFP4"
    ignore: _Names = ()
    quantized_layers: dict[str, _Layer] = {}

    def schemes(self) -> list[Scheme]:
        if self.quant_algo != "MIXED_PRECISION":
            return [self._named(self.quant_algo)]
        by_scheme: dict[Scheme, list[str]] = {}
        for module, layer in self.quantized_layers.items():
            by_scheme.setdefault(self._named(layer.quant_algo), []).append(module)
        return [scheme._replace(targets=Modules(globs=names)) for scheme, names in by_scheme.items()]

    def skipped(self) -> Modules:
        return Modules(globs=self.ignore)

    @staticmethod
    def _named(algorithm: str) -> Scheme:
        if algorithm.upper() not in _MODELOPT:
            raise ValueError(f"its quant_algo is {algorithm!r:.40}")
        return _MODELOPT[algorithm.upper()]


class _Awq(_Method, frozen=True, tag="awq"):
    bits: Literal[4] = 4
    group_size: _GroupSize = 128
    zero_point: bool = True
    version: Literal["gemm", "GEMM"] = "gemm"
    format: Literal["gemm", "GEMM"] = "gemm"  # its newer name

    def schemes(self) -> list[Scheme]:
        if not self.zero_point:
            raise ValueError("its zero_point is false")
        return [
            Scheme("awq", "int4", _in_groups(self.group_size), "float16", in_words=True, zero_points=True)
        ]


class _GptqModule(Struct, frozen=True):
    bits: Literal[4, 8] | None = None
    group_size: _GroupSize | None = None
    sym: bool | None = None
    desc_act: bool | None = None


class _Gptq(_Method, frozen=True, tag="gptq"):
    bits: Literal[4, 8]
    group_size: _GroupSize = 128
    sym: bool = True
    desc_act: bool = False
    checkpoint_format: Literal["gptq", "gptq_v2"] | None = None
    format: Literal["gptq", "gptq_v2"] = "gptq"  # its newer name
    pack_dtype: Literal["int32"] = "int32"
    is_marlin_format: bool = False
    rotation: None = None
    adapter: None = None
    dynamic: dict[str, _GptqModule] | None = None  # by pattern; one that starts with `-:` skips modules

    def schemes(self) -> list[Scheme]:
        if self.is_marlin_format:
            raise ValueError("its is_marlin_format is true")
        changed = [
            self._with(module, Modules(expressions=[pattern.removeprefix("+:")]))
            for pattern, module in list((self.dynamic or {}).items())[:_MOST_SCHEMES]
            if not pattern.startswith("-:")
        ]
        return [*changed, self._with(_GptqModule(), None)]

    def skipped(self) -> Modules:
        return Modules(expressions=[each[2:] for each in self.dynamic or () if each.startswith("-:")])

    def _with(self, module: _GptqModule, targets: Modules | None) -> Scheme:
        return Scheme(
            self.checkpoint_format or self.format,
            "int4" if (module.bits or self.bits) == 4 else "int8",
            _in_groups(module.group_size or self.group_size),
            "float16",
            in_words=True,
            zero_points=not (self.sym if module.sym is None else module.sym),
            act_order=self.desc_act if module.desc_act is None else module.desc_act,
            targets=targets,
        )


_Format = Literal[
    "pack-quantized",
    "naive-quantized",
    "int-quantized",
    "float-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
]


class _Weights(Struct, frozen=True, kw_only=True):
    num_bits: Literal[4, 8] = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "tensor_group", "block"] | None = None
    group_size: _GroupSize | None = None
    block_structure: tuple[_Side, _Side] | None = None
    actorder: Literal["weight", "static", "group", "dynamic"] | bool | None = None

    @property
    def block(self) -> tuple[int, int]:
        if self.block_structure:
            return self.block_structure
        if self.group_size:
            return _in_groups(self.group_size)
        return _BY_ROW if self.strategy == "channel" else _BY_TENSOR


class _Activations(Struct, frozen=True):
    num_bits: int = 8
    type: str = "int"


class _Group(Struct, frozen=True):
    weights: _Weights | None = None
    input_activations: _Activations | None = None
    targets: _Names = ("Linear",)
    format: _Format | Literal["dense"] | None = None

    def scheme(self, weights: _Weights, layout: str) -> Scheme:
        targets = None if "Linear" in self.targets else _compressed_modules(self.targets)
        plain = Scheme("compressed-tensors", "int8", weights.block, "bfloat16", targets=targets)
        if layout in ("dense", "mixed-precision"):
            raise ValueError(f"the format of its quantised weights is {layout}")
        if weights.type == "int":
            in_words = layout == "pack-quantized"
            return plain._replace(
                element="int4" if in_words and weights.num_bits == 4 else "int8",
                in_words=in_words,
                zero_points=not weights.symmetric,
                act_order=weights.actorder in ("group", "dynamic", True),
            )
        if not weights.symmetric:
            raise ValueError("its floating-point weights are not symmetric")
        if weights.num_bits == 4:
            return plain._replace(element="e2m1", scale="e4m3" if layout.startswith("nvfp4") else "e8m0")
        return plain._replace(
            element="e4m3",
            scale="e8m0" if layout.startswith("mxfp8") else "bfloat16",
            fp8_inputs=self.input_activations == _Activations(8, "float"),
        )


class _Sparsity(Struct, frozen=True):
    format: Literal["dense"] = "dense"


class _Compressed(_Method, frozen=True, tag="compressed-tensors"):
    format: _Format | Literal["mixed-precision", "dense"]
    config_groups: Annotated[dict[str, _Group], Meta(max_length=_MOST_SCHEMES)]
    ignore: _Names | None = None
    sparsity_config: _Sparsity | None = None

    def schemes(self) -> list[Scheme]:
        groups = self.config_groups.values()
        return [each.scheme(each.weights, each.format or self.format) for each in groups if each.weights]

    def skipped(self) -> Modules:
        return _compressed_modules(self.ignore or ())


def _compressed_modules(entries: tuple[str, ...]) -> Modules:
    names = [entry for entry in entries if not entry.startswith("re:")]
    return Modules(globs=names, expressions=[entry[3:] for entry in entries if entry.startswith("re:")])


def _in_groups(size: int) -> tuple[int, int]:
    if size != -1 and (size % 8 or not size):
        raise ValueError(f"its group_size is {size}, not a multiple of 8")
    return 1, max(size, WHOLE)


class Quantisation(NamedTuple):
    """What a config says. Only a tensor's own name, dtype and shape say for sure how it is quantised."""

    quant_method: str | None = None
    schemes: tuple[Scheme, ...] = ()
    skipped: Modules = Modules()

    @property
    def largest_block(self) -> int:
        return max([1, *(side for scheme in self.schemes for side in scheme.block)])

    def likely(self, module: str, *, is_expert: bool) -> Scheme | None:
        """The scheme of a linear layer that publishers quantise, as far as the config tells."""
        if module in self.skipped or not (is_expert or self.skipped.is_understood):
            return None
        named = (each for each in self.schemes if each.targets is not None and module in each.targets)
        return next(named, None) or next((each for each in self.schemes if each.targets is None), None)


def read_quantisation(config: dict[str, Any], origin: object) -> Quantisation:
    if (section := _section(config)) is None:
        return Quantisation()
    method = section.get("quant_method") if isinstance(section, dict) else None
    kinds: Any = _Fp8 | _Compressed | _Awq | _Gptq | _Mxfp4 | _ModelOpt
    try:
        parsed = msgspec.convert(section, kinds)
        return Quantisation(method, tuple(parsed.schemes()), parsed.skipped())
    except (msgspec.ValidationError, ValueError) as error:
        named = f" with {method!r:.40}" if method else ""
        cause = "" if method and "`$.quant_method`" in str(error) else f" in this form ({error!s:.300})"
        raise UserError(
            f"{origin} is quantised{named}, which is not supported{cause}; these are: {_SUPPORTED}"
        ) from None


def _section(config: dict[str, Any]) -> object:
    nested = config.get("text_config")
    section = (
        config.get("quantization_config")
        or config.get("compression_config")  # compressed-tensors' first name for it
        or (nested.get("quantization_config") if isinstance(nested, dict) else None)
    )
    if not section or not isinstance(section, dict):
        return section or None
    if "quant_algo" in section:  # ModelOpt 0.31 does not name its method
        section = {"quant_method": "modelopt"} | section
    return {"expert_dtype": config.get("expert_dtype")} | section  # V4 has this key beside the section
