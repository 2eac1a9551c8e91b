"""Writes a combination's tiny model, draft and adapter."""

import json

import torch
from safetensors.torch import save_file

from pdserve_api.adapter_source import AdapterSource
from pdserve_api.peft import CONFIG_FILE, WEIGHTS_FILE
from pdserve_tools.tiny import tiny_config, tiny_files, write_new_files
from pdserve_worker.checkpoint.empty import EmptyCheckpoint
from pdserve_worker.engine.assemble import assemble_target

_INT4 = {"num_bits": 4, "strategy": "group", "group_size": 16}
_FORMATS = {
    "fp8": {"quant_method": "fp8", "weight_block_size": [16, 16], "ignored_layers": ["lm_head"]},
    "int4": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"weights": _INT4}},
    },
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]},
}


def write_model(folder, combination):
    """Returns its config. A draft that is not built in goes to `draft`."""
    method = None if combination.draft == "ngram" else combination.draft
    section, draft = _FORMATS.get(combination.weights), {"draft": bool(method), "method": method}
    config = tiny_config(combination.family, quantised=not section, images=combination.images, **draft)
    config |= {"quantization_config": section, "dtype": "bfloat16"} if section else {}
    write_new_files(folder, tiny_files(config, **draft))
    return config


def write_adapter(folder, config):
    """It adapts all of each layer's attention and dense MLP."""
    with torch.device("meta") as meta:
        model = assemble_target(EmptyCheckpoint(config), meta, "bfloat16").model
    generator, tensors = torch.Generator().manual_seed(0), {}
    for layer, matrices in model.adaptable.items():
        for part in (part for matrix in matrices for part in matrix.parts if part.name.count(".") == 1):
            for letter, shape in (("A", (4, part.inputs)), ("B", (part.outputs, 4))):
                name = f"base_model.model.model.layers.{layer}.{part.name}.lora_{letter}.weight"
                tensors[name] = 0.1 * torch.randn(shape, generator=generator)
    folder.mkdir()
    save_file(tensors, folder / WEIGHTS_FILE)
    (folder / CONFIG_FILE).write_text(json.dumps({"peft_type": "LORA", "r": 4}))
    return AdapterSource(name="adapter", uri=str(folder))
