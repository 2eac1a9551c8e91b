"""Runs transformers on a checkpoint in a published format, which it unpacks without the product's code."""

import json
import re

import torch
from safetensors.torch import load_file
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

_E2M1 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
_TEXT_PREFIX = re.compile(r"(language|text)_model\.")
_INT4 = list(range(-8, 8))
_SCALES = ("scale", "weight_scale", "weight_scale_inv")
_PACKING = (*_SCALES, "weight", "weight_packed", "weight_scale_2", "weight_shape", "input_scale")


class TransformersOracle:
    def __init__(self, folder, device):
        self._config = json.loads((folder / "config.json").read_text())
        self._device = device
        stored = {}
        for path in folder.glob("*.safetensors"):
            stored |= {_TEXT_PREFIX.sub("", name, 1): each for name, each in load_file(path).items()}
        self._weights = _unpacked(stored, self._config, device)

    @torch.no_grad()
    def logits(self, texts, dtype):
        """From one pass over each text. Only torch's plain attention has no TF32 inside it."""
        config = text_config(self._config)
        model, report = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
            None,
            config=config,
            state_dict=dict(self._weights),
            dtype=dtype,
            experts_implementation="eager",
            output_loading_info=True,
        )
        assert not any(report.values()), report
        for module in model.modules():
            # V4 keeps these in float32, and its next product then refuses their output. They lose no bits.
            if type(module).__name__ == "DeepseekV4RMSNorm":
                module.to(dtype)
        model.to(self._device)
        with sdpa_kernel(SDPBackend.MATH):
            passes = (model(torch.tensor([text], device=self._device), use_cache=False) for text in texts)
            return torch.cat([each.logits[0].float().cpu() for each in passes])


def text_config(config):
    """That of the unquantised text model. Kimi K2's is a DeepSeek V3."""
    text = config.get("text_config", config) | {"pad_token_id": None}
    model_type = "deepseek_v3" if text["model_type"] == "kimi_k2" else text["model_type"]
    kept = {key: value for key, value in text.items() if key not in ("model_type", "quantization_config")}
    return AutoConfig.for_model(model_type, **kept)


def _unpacked(stored, config, device):
    """Each quantised module's tensors become one float32 weight, on the host."""
    scaled = {module for name in stored for module, _, end in [name.rpartition(".")] if end in _SCALES}
    for module in scaled - {module for module in scaled if module.endswith(".router")}:  # Gemma's is a norm
        parts = {end: stored.pop(f"{module}.{end}") for end in _PACKING if f"{module}.{end}" in stored}
        stored[f"{module}.weight"] = _dequantise(parts, config, device).cpu()
    for module in [name.removesuffix("_blocks") for name in stored if name.endswith("_blocks")]:  # gpt-oss's
        codes, scales = stored.pop(f"{module}_blocks"), stored.pop(f"{module}_scales")
        parts = {"weight": codes.flatten(0, 1).flatten(1), "scale": scales.flatten(0, 1)}
        stored[module] = (
            _dequantise(parts, config, device).unflatten(0, codes.shape[:2]).mT.contiguous().cpu()
        )
    return stored


def _dequantise(parts, config, device):
    codes = parts.get("weight_packed", parts.get("weight")).to(device)
    (scales,) = (parts[end] for end in _SCALES if end in parts)
    if scales.dtype in (torch.uint8, torch.float8_e8m0fnu):
        scales = torch.exp2(scales.view(torch.uint8).float() - 127)
    scales = (scales.float() * parts.get("weight_scale_2", 1.0)).to(device)
    if codes.dtype == torch.float8_e4m3fn:
        values, (height, width) = codes.float(), config["quantization_config"]["weight_block_size"]
    else:
        table = torch.tensor(_INT4 if codes.dtype == torch.int32 else _E2M1, device=device).float()
        pairs = codes.view(torch.uint8).int()
        values = table[torch.stack([pairs % 16, pairs // 16], dim=2).flatten(1)]
        height, width = 1, values.shape[1] // scales.shape[1]
    rows, columns = (torch.arange(size, device=device) for size in values.shape)
    return values * scales[rows // height][:, columns // width]
