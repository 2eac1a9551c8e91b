"""Other people's implementations, each reading a checkpoint in the publisher's names."""

import json
from unittest import mock

import mlx.core as mx
import numpy as np
import torch
from mlx.utils import tree_flatten
from mlx_lm.models import deepseek_v41 as lm
from mlx_vlm.models import deepseek_v41 as vlm
from mlx_vlm.models.deepseek_v41 import fakequant
from mlx_vlm.models.deepseek_v41.engram import NgramHashState
from mlx_vlm.speculative.drafters import deepseek_v4_dspark, deepseek_v41_dspark
from safetensors.torch import load_file
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

mx.disable_compile()  # it would run a C++ compiler for each fused function


def transformers_v4(folder, tokens):
    """Logits, and the mean of the streams after each layer."""
    model, outputs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), []
    for layer in model.model.layers:
        layer.register_forward_hook(lambda _, __, streams: outputs.append(streams[0].mean(1)))
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0], outputs


def mlx_lm_v41(folder, tokens, *, rounding):
    model = lm.Model(lm.ModelArgs.from_dict(_config(folder)))
    model.load_weights(list(model.sanitize(_tensors(folder)).items()))
    if rounding:
        return _torch(model(mx.array([tokens]))[0])
    with mock.patch.multiple(lm, _fake_quant_fp8=_unchanged, _fake_quant_fp4=_unchanged):
        return _torch(model(mx.array([tokens]))[0])


@mock.patch.object(fakequant, "DISABLE", True)
def mlx_vlm_v41(folder, tokens):
    """Logits, and the draft's taps. It dequantises the checkpoint, and compresses the vocabulary, itself."""
    config = vlm.ModelConfig.from_dict(_config(folder) | {"vision_num_layers": 0})
    model = vlm.Model(config)
    prefix, text = "language_model.", model.language_model
    weights = model.sanitize(_tensors(folder))
    text.load_weights([(name.removeprefix(prefix), tensor) for name, tensor in weights.items()], strict=False)
    text.set_dtype(mx.float32)
    text.engram_hash = NgramHashState(
        config, text.layout, Tokenizer.from_file(str(folder / "tokenizer.json"))
    )
    output = text(mx.array([tokens]), capture_layer_ids=config.dspark_target_layer_ids)
    return _torch(output.logits[0]), [_torch(tap[0]) for tap in output.hidden_states]


@mock.patch.object(fakequant, "DISABLE", True)
def mlx_vlm_draft(folder, taps, anchor):
    """The logits of a greedy block, after a context with these taps."""
    whole, tensors = _config(folder), _tensors(folder)
    text = whole.get("text_config", whole)
    package = deepseek_v4_dspark if whole["model_type"] == "deepseek_v4" else deepseek_v41_dspark
    stages = {name: tensor for name, tensor in tensors.items() if name.startswith("mtp.")}
    settings = {"n_mtp_layers": len({name.split(".")[1] for name in stages}), "text_config": whole}
    settings |= {
        "markov_rank": text["dspark_markov_rank"],
        "target_layer_ids": text["dspark_target_layer_ids"],
    }
    settings["mask_token_id"] = text["dspark_noise_token_id"]
    draft = package.Model(package.ModelConfig.from_dict(settings))
    weights = draft.sanitize(stages)
    unused = {name: mx.zeros(value.shape) for name, value in _flat(draft) if name.endswith("bias_vl")}
    draft.load_weights(list((weights | unused).items()))
    draft._input_embed = lambda ids: tensors["embed.weight"][ids]
    draft._lm_head_fn = lambda hidden: hidden @ tensors["head.weight"].T
    logits, cache = [], draft.make_cache()
    context = torch.cat(taps, dim=1)
    # V4's draft keeps all of the first context that it is given, so it gets just the window.
    recent = context[-text["sliding_window"] :]
    for layer in cache:
        layer.offset = len(context) - len(recent)

    def greedy(step):
        logits.append(_torch(step))
        return step.argmax(-1)

    draft.draft_block(anchor, mx.array(recent.numpy())[None], cache, text["dspark_block_size"] + 1, greedy)
    return logits


def _config(folder):
    return json.loads((folder / "config.json").read_text())


def _tensors(folder):
    """Small floats come as bytes, as MLX reads them."""

    def converted(tensor):
        if tensor.is_floating_point():
            tensor = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor.float()
        return mx.array(tensor.numpy())

    return {name: converted(tensor) for name, tensor in load_file(folder / "model.safetensors").items()}


def _flat(model):
    return tree_flatten(model.parameters())


def _torch(array):
    return torch.from_numpy(np.array(array))


def _unchanged(x, *_, **__):
    return x
