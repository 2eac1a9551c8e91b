"""transformers' reading of a checkpoint."""

import json
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

# The smallest that each class builds. Tiny checkpoints have no tower, and text does not pass through one.
_QWEN_TOWER = {
    "depth": 0,
    "hidden_size": 8,
    "num_heads": 1,
    "out_hidden_size": 64,
    "num_position_embeddings": 4,
}
_TOWERS = {
    "qwen3_5": _QWEN_TOWER,
    "qwen3_5_moe": _QWEN_TOWER,
    "gemma3": {"num_hidden_layers": 0, "hidden_size": 8, "num_attention_heads": 1, "intermediate_size": 8},
}


def load(folder):
    """Fails unless the checkpoint has exactly the text model's tensors, and perhaps an MTP layer."""
    stated = json.loads((folder / "config.json").read_text())
    kind = getattr(transformers, stated["architectures"][0])
    tower = _TOWERS.get(stated["model_type"])
    stated["model_type"] = kind.config_class.model_type  # Kimi K2 is a DeepSeek V3 under another name
    config = kind.config_class.from_dict(stated | ({"vision_config": tower} if tower else {}))
    model, report = kind.from_pretrained(folder, config=config, dtype=torch.float32, output_loading_info=True)
    draft = ("mtp.", f"model.layers.{config.get_text_config().num_hidden_layers}.")
    assert not [name for name in report["unexpected_keys"] if not name.startswith(draft)], report
    assert not [name for name in report["missing_keys"] if "vis" not in name and "modal" not in name], report
    return model.requires_grad_(False)


def logits(model, tokens):
    return model(torch.tensor([tokens]), use_cache=False).logits[0]


def dequantised(folder, copy):
    """A copy of the checkpoint, with the weights that transformers' own routines unpack."""
    tensors = load_file(shutil.copytree(folder, copy) / "model.safetensors")
    for name in list(tensors):
        if (module := name.removesuffix(".weight_scale_inv")) != name:
            values = tensors[f"{module}.weight"]
            tensors[f"{module}.weight"] = Fp8Dequantize(None)._dequantize_one(
                values, tensors.pop(name), torch.float32
            )
        elif (module := name.removesuffix("_blocks")) != name:
            parts = tensors.pop(name), tensors.pop(f"{module}_scales")
            tensors[module] = convert_moe_packed_tensors(*parts, dtype=torch.float32).contiguous()
    save_file(tensors, copy / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (copy / "config.json").write_text(json.dumps(config))
    return copy
