"""Writes quantised checkpoints with each format's own library, which scripts/install-quantisers.sh installs.

A writer takes a model of transformers, which it may change, and a folder. It returns each quantised module's
weight as the library reads it back.
"""

import importlib
import json
import sys
import types
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

_LIBRARIES = Path(sys.prefix) / "quantisers"
sys.path.append(str(_LIBRARIES))


def linears(model):
    found = model.model.layers.named_modules(prefix="model.layers")
    return {name: module for name, module in found if isinstance(module, torch.nn.Linear)}


def save(model, folder, tensors, section):
    """`tensors` take the place of their modules' weights."""
    replaced = {name.rpartition(".")[0] + ".weight" for name in tensors}
    kept = {name: each for name, each in model.state_dict().items() if name not in replaced}
    if model.config.tie_word_embeddings:
        del kept["lm_head.weight"]
    save_file(
        {name: each.contiguous() for name, each in (kept | tensors).items()}, folder / "model.safetensors"
    )
    (folder / "config.json").write_text(json.dumps(model.config.to_dict() | {"quantization_config": section}))


def fp8(model, folder, block=None):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=block)
    quantiser, tensors, read = types.SimpleNamespace(quantization_config=config), {}, {}
    for name, module in linears(model).items():
        tensors |= (own := Fp8Quantize(quantiser).convert({f"{name}.weight": module.weight.data}))
        read[name] = Fp8Dequantize(None)._dequantize_one(*own.values(), torch.float32)
    save(model, folder, tensors, config.to_dict())
    return read


def compressed_scheme(preset, targets=("Linear",), **changes):
    from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme

    scheme = preset_name_to_scheme(preset, list(targets))
    scheme.weights = QuantizationArgs(**scheme.weights.model_dump() | changes)
    return scheme


def compressed_tensors(model, folder, schemes, ignore=("lm_head",)):
    """`schemes` has each preset's changes."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    groups = {preset: compressed_scheme(preset, **changes) for preset, changes in schemes.items()}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=list(ignore)))
    modules = {name: each for name, each in model.named_modules() if hasattr(each, "quantization_scheme")}
    for module in modules.values():
        for name, value in _observe(module.weight.data, module.quantization_scheme.weights).items():
            if hasattr(module, name):
                getattr(module, name).data.copy_(value.view_as(getattr(module, name)))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    state = model.state_dict()
    save(model, folder, {name: state[name] for name in state if name.rpartition(".")[0] in modules}, None)
    compressor.update_config(str(folder))
    for module in modules.values():  # or it would round what it reads to bfloat16
        if module.weight_scale.dtype == torch.bfloat16:
            module.weight_scale.data = module.weight_scale.data.float()
    compressor.decompress_model(model)
    return {name: module.weight.data.float() for name, module in modules.items()}


def compressed_tensor(weight, scheme):
    """Returns one weight's tensors, and what they mean."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import fake_quantize

    kind = BaseCompressor.get_value_from_registry(scheme.format)
    observed = {name: value for name, value in _observe(weight, scheme.weights).items() if value is not None}
    meant = fake_quantize(weight, observed["weight_scale"], observed["weight_zero_point"], scheme.weights)
    return kind.compress(observed | {"weight": weight}, scheme), meant


def _observe(weight, arguments):
    """Gives the library each block's extremes, as llm-compressor's plainest observer does."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    height = weight.shape[0] if arguments.strategy == "tensor" else 1
    block = arguments.block_structure or (height, arguments.group_size or weight.shape[1])
    low, high = (
        sign * torch.nn.functional.max_pool2d(sign * weight[None], block, ceil_mode=True)[0]
        for sign in (-1, 1)
    )
    overall = generate_gparam(low.min(), high.max()) if arguments.strategy == "tensor_group" else None
    scales, zeros = calculate_qparams(low, high, arguments, overall)
    return {"weight_scale": scales, "weight_zero_point": zeros, "weight_global_scale": overall}


def _inner(name):
    """Imports a module without its packages' `__init__`s, which need an older transformers."""
    parts = name.split(".")
    for count in range(1, len(parts)):
        package = sys.modules.setdefault(parent := ".".join(parts[:count]), types.ModuleType(parent))
        package.__path__ = [str(_LIBRARIES.joinpath(*parts[:count]))]
    return importlib.import_module(name)


def _rounded(module, groups, bits, symmetric):
    """Rounds a module's weight to the nearest codes. Returns scales and zeros `[outputs, groups]`."""
    quantiser, found = _inner("auto_gptq.quantization.quantizer").Quantizer(), []
    quantiser.configure(bits, perchannel=True, sym=symmetric)
    for group in range(groups.max() + 1):
        quantiser.find_params(columns := module.weight.data[:, groups == group].float(), weight=True)
        quantiser.scale = quantiser.scale.half().float()
        module.weight.data[:, groups == group] = quantiser.quantize(columns).to(module.weight.dtype)
        found.append((quantiser.scale, quantiser.zero))
    return (torch.cat(each, dim=1) for each in zip(*found, strict=True))


def gptq(model, folder, bits=4, group_size=128, sym=True, desc_act=False):
    kind, tensors, read = _inner("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear, {}, {}
    for name, module in linears(model.float()).items():
        outputs, inputs = module.weight.shape
        shuffled = torch.randperm(inputs, generator=torch.Generator().manual_seed(0))
        order = shuffled if desc_act else torch.arange(inputs)
        groups = (order // (inputs if group_size == -1 else group_size)).int()
        packed = kind(bits, group_size, inputs, outputs, bias=True)
        packed.pack(module, *_rounded(module, groups, bits, sym), groups)
        read[name] = (packed(torch.eye(inputs)) - packed.bias).T
        tensors |= packed.half().state_dict(prefix=f"{name}.")
    section = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    save(model.half(), folder, tensors, {"quant_method": "gptq"} | section)
    return read


def awq(model, folder, group_size=64):
    kind, utilities = _inner("awq.modules.linear.gemm").WQLinear_GEMM, _inner("awq.utils.packing_utils")
    tensors, read = {}, {}
    for name, module in linears(model.float()).items():
        scales, zeros = _rounded(module, torch.arange(module.in_features) // group_size, 4, symmetric=False)
        packed = kind.from_linear(module, 4, group_size, scales=scales.T, zeros=zeros.T)
        tensors |= packed.state_dict(prefix=f"{name}.")
        read[name] = utilities.dequantize_gemm(
            packed.qweight, packed.qzeros, packed.scales.float(), 4, group_size
        ).T
    section = {"zero_point": True, "group_size": group_size, "bits": 4, "version": "gemm"}
    save(model.half(), folder, tensors, {"quant_method": "awq", "modules_to_not_convert": None} | section)
    return read


def modelopt(model, folder, recipe):
    import modelopt.torch.quantization as quantisation
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization import qtensor

    shapes = {name: module.weight.shape for name, module in linears(model).items()}
    quantisation.quantize(model, getattr(quantisation, recipe), lambda each: each(torch.arange(32)[None]))
    export_hf_checkpoint(model, export_dir=folder)
    stored, read = load_file(folder / "model.safetensors"), {}
    for name, shape in shapes.items():
        codes, scale = stored[f"{name}.weight"], stored[f"{name}.weight_scale"]
        if (factor := stored.get(f"{name}.weight_scale_2")) is not None:
            options = {"scale": scale, "double_scale": factor, "block_sizes": {-1: 16}}
            read[name] = qtensor.NVFP4QTensor(shape, torch.float32, codes).dequantize(**options)
        elif scale.dtype == torch.uint8:
            kind = qtensor.MXFP4QTensor if codes.dtype == torch.uint8 else qtensor.MXFP8QTensor
            read[name] = kind(shape, torch.float32, codes).dequantize(scale=scale, block_sizes={-1: 32})
        else:
            kind = qtensor.INT8QTensor if codes.dtype == torch.int8 else qtensor.FP8QTensor
            blocks = {-1: 128, -2: 128} if scale.dim() > 2 else None
            scale = scale.squeeze() if blocks else scale.view(-1, 1)
            read[name] = kind(shape, torch.float32, codes).dequantize(scale=scale, block_sizes=blocks)
    return read
