"""Reads a LoRA adapter as PEFT saves it, and refuses what pdserve would not compute as PEFT does."""

import hashlib
import json
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta

from pdserve_api.errors import UserError
from pdserve_api.files import read_bytes, read_text
from pdserve_api.locations import may_be_on_hub, plain_name
from pdserve_api.module_patterns import matcher

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
LACKS_A_FILE = (
    f"lacks a file: an adapter needs {CONFIG_FILE} and {WEIGHTS_FILE}, as PEFT's save_pretrained writes them"
)
MAX_RANK = 256
MAX_ADAPTER_BYTES = 8 << 30

_MAX_CONFIG_BYTES, _MAX_HEADER_BYTES = 1 << 20, 4 << 20
_READERS = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
_WRITERS = ("self_attn.o_proj", "mlp.down_proj")  # to the residual
_WRAPPER = "base_model.model."
_LAYER_MODULE = re.compile(r"(?:(?:model|language_model|text_model)\.){0,3}layers\.(\d{1,4})\.([\w.]+)")
_TENSOR = re.compile(r"(.+)\.lora_([AB])\.weight")
_FLOAT_BYTES = {"F32": 4, "F16": 2, "BF16": 2}

# Whatever else is set under a name like `use_dora` or `arrow_config` is a variant of LoRA.
_VARIANT = re.compile(r"use_\w+|\w+_config")
_HARMLESS = ("use_rslora", "eva_config", "megatron_config", "runtime_config")
_FEATURES = (
    *("alora_invocation_tokens", "layer_replication", "lora_bias", "modules_to_save"),
    *("target_parameters", "trainable_token_indices"),
)
# The others change the base weights.
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
# Mirrors and quantised copies of a model differ from it by its owner, and by these.
_PACKAGING = re.compile(
    r"^meta-|[-_.](?:hf|unsloth|bnb|[48]bit|(?:mx|nv)?fp[48]|bf16|fp16|awq|gptq|int[48]|w\d+a\d+"
    r"|block|dynamic|quantized)\b"
)

_Rank = Annotated[int, Meta(ge=1)]
_FEW = Meta(max_length=2048)  # patterns; PEFT may write one for each module


class _Config(msgspec.Struct):
    """The defaults are PEFT's."""

    r: _Rank = 8
    lora_alpha: float = 8
    use_rslora: bool | None = False
    rank_pattern: Annotated[dict[str, _Rank], _FEW] | None = None
    alpha_pattern: Annotated[dict[str, float], _FEW] | None = None
    base_model_name_or_path: str | None = None


class _Tensor(msgspec.Struct):
    dtype: str
    shape: list[int]
    data_offsets: tuple[int, int]


class Stored(NamedTuple):
    """A matrix in the file of weights."""

    dtype: str
    shape: list[int]
    start: int


class Module(NamedTuple):
    """One adapted projection, which gains `scale * B @ A`."""

    layer: int
    name: str  # within the layer
    rank: int
    outputs: int
    inputs: int
    scale: float
    down: Stored  # A
    up: Stored  # B

    def __str__(self) -> str:
        return f"layers.{self.layer}.{self.name}"


class Adapter(NamedTuple):
    folder: Path
    base_model: str | None
    modules: list[Module]

    def fingerprint(self) -> str:
        """Covers every byte of the weights, and all that the config changes."""
        try:
            with (self.folder / WEIGHTS_FILE).open("rb") as file:
                digest = hashlib.file_digest(file, "sha256")
        except OSError as error:
            raise UserError(f"cannot read {self.folder / WEIGHTS_FILE}: {error.strerror}") from None
        digest.update(json.dumps([module.scale for module in self.modules]).encode())
        return digest.hexdigest()[:32]


def read_adapter(folder: Path) -> Adapter:
    """Reads the config and the tensors' shapes."""
    if not all((folder / name).is_file() for name in (CONFIG_FILE, WEIGHTS_FILE)):
        raise UserError(f"{folder} {LACKS_A_FILE}")
    config = _read_config(folder / CONFIG_FILE)
    pairs: dict[str, dict[str, Stored]] = {}
    for name, tensor in sorted(_read_header(folder / WEIGHTS_FILE).items()):
        if (found := _TENSOR.fullmatch(name)) is None:
            raise UserError(f"it has the tensor {name!r:.200}, and only lora_A and lora_B weights are served")
        if tensor.dtype not in _FLOAT_BYTES or len(tensor.shape) != 2:
            raise UserError(f"its tensor {name!r:.200} is no matrix in {', '.join(_FLOAT_BYTES)}")
        pairs.setdefault(found[1], {})[found[2]] = tensor
    if not pairs:
        raise UserError(f"{folder / WEIGHTS_FILE} has no tensors")
    rank_of = _by_pattern(config.rank_pattern or {}, config.r)
    alpha_of = _by_pattern(config.alpha_pattern or {}, config.lora_alpha)
    modules = []
    for prefix, pair in pairs.items():
        rank, alpha = int(rank_of(path := prefix.removeprefix(_WRAPPER))), alpha_of(path)
        modules.append(_module(path, pair, rank, alpha, is_stabilised=bool(config.use_rslora)))
    if len(set(map(str, modules))) < len(modules):
        raise UserError("it has one projection under two names")
    return Adapter(folder, config.base_model_name_or_path, modules)


def check_base_name(adapter: Adapter, model: str, accepted: str | None) -> None:
    """Compares hub ids. Models of one size differ in nothing else that an adapter's files tell."""
    base, model = adapter.base_model or "", plain_name(model)
    are_ids = all(name.count("/") == 1 and may_be_on_hub(name) for name in (base, model))
    if are_ids and base != accepted and _plain(base) != _plain(model):
        raise UserError(
            f"it was trained on {base}, and the model is {model}; if it suits this model too, "
            f"set its baseModel to {base}"
        )


def check_base_sizes(adapter: Adapter, config: dict[str, Any]) -> None:
    """Compares with a model's config.json. A worker compares every shape."""
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    layers, hidden = text.get("num_hidden_layers"), text.get("hidden_size")
    for module in adapter.modules:
        width = module.inputs if module.name in _READERS else module.outputs
        if isinstance(layers, int) and module.layer >= layers:
            raise other_base_error(f"it has {module}, and the model has {layers} layers")
        if isinstance(hidden, int) and width != hidden:
            raise other_base_error(f"its {module} has a hidden size of {width}, and the model's is {hidden}")


def other_base_error(cause: str) -> UserError:
    return UserError(f"it is for another base model: {cause}")


def _read_config(path: Path) -> _Config:
    try:
        given = msgspec.json.decode(read_text(path, _MAX_CONFIG_BYTES), type=dict[str, Any])
        if (kind := given.get("peft_type")) != "LORA":
            raise UserError(f"its peft_type is {kind!r:.40}, and only LORA is served")
        config = msgspec.convert(given, _Config)
    except (msgspec.DecodeError, RecursionError) as error:
        raise UserError(f"{path} is not a valid config: {error}") from None
    lacking = [key for key in given if key in _FEATURES or (_VARIANT.fullmatch(key) and key not in _HARMLESS)]
    lacking = [key for key in lacking if given[key]] + ["bias"] * (given.get("bias") not in (None, "none"))
    if (start := given.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        raise UserError(
            f"its init_lora_weights is {start!r:.40}, which changes the base weights; save it as a plain "
            "LoRA adapter, with PEFT's path_initial_model_for_weight_conversion"
        )
    if lacking:
        raise UserError(
            f"it sets {', '.join(lacking):.200}, which pdserve lacks; merge it into the model, and serve that"
        )
    return config


def _read_header(path: Path) -> dict[str, Stored]:
    if (size := path.stat().st_size) > MAX_ADAPTER_BYTES:
        raise UserError(f"{path} is larger than {MAX_ADAPTER_BYTES >> 30} GiB, the limit for an adapter")
    length = int.from_bytes(read_bytes(path, 8), "little")
    try:
        if length > _MAX_HEADER_BYTES:
            raise ValueError("it has no header; if it is a Git LFS pointer, run `git lfs pull`")
        header = msgspec.json.decode(read_bytes(path, 8 + length)[8:], type=dict[str, Any])
        header.pop("__metadata__", None)
        tensors = msgspec.convert(header, dict[str, _Tensor])
        for each in tensors.values():
            (start, stop), itemsize = each.data_offsets, _FLOAT_BYTES.get(each.dtype)
            if 8 + length + stop > size:
                raise ValueError("it is cut short")
            if start < 0 or (itemsize and stop - start != math.prod(each.shape) * itemsize):
                raise ValueError("a tensor's size does not match its shape")
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not a safetensors file: {error}") from None
    return {name: Stored(t.dtype, t.shape, 8 + length + t.data_offsets[0]) for name, t in tensors.items()}


def _by_pattern(patterns: dict[str, int] | dict[str, float], default: float) -> Callable[[str], float]:
    """As in PEFT, the first pattern that matches the end of a module's path counts."""
    compiled = []
    for key, value in patterns.items():
        if (matches := matcher(rf"(.*\.)?({key})$")) is None:
            raise UserError(
                f"its rank_pattern or alpha_pattern has {key!r:.200}, which is an invalid pattern, "
                "or one that looks around or refers back"
            )
        compiled.append((matches, value))
    return lambda path: next((value for matches, value in compiled if matches(path)), default)


def _module(path: str, pair: dict[str, Stored], rank: int, alpha: float, *, is_stabilised: bool) -> Module:
    found = _LAYER_MODULE.fullmatch(path)
    if found is None or found[2] not in (*_READERS, *_WRITERS):
        served = ", ".join(name.partition(".")[2] for name in (*_READERS, *_WRITERS))
        raise UserError(f"it adapts {path!r:.200}, and only a layer's own {served} are served")
    if len(pair) < 2:
        raise UserError(f"its {path} lacks lora_A or lora_B")
    (down_rank, inputs), (outputs, up_rank) = pair["A"].shape, pair["B"].shape
    if not rank == down_rank == up_rank:
        raise UserError(
            f"its config gives {path} rank {rank}, but the tensors have {down_rank} and {up_rank}"
        )
    if rank > MAX_RANK:
        raise UserError(f"its {path} has rank {rank}, and the limit is {MAX_RANK}")
    scale = alpha / (math.sqrt(rank) if is_stabilised else rank)
    return Module(int(found[1]), found[2], rank, outputs, inputs, scale, pair["A"], pair["B"])


def _plain(hub_id: str) -> str:
    return _PACKAGING.sub("", hub_id.partition("/")[2].lower())
