"""mlx-lm's Kimi K3, reading a checkpoint in the publisher's names."""

import json

import mlx.core as mx
import numpy as np
import torch
from mlx import nn
from mlx_lm.models import kimi_k3
from safetensors.torch import load_file

mx.disable_compile()  # it would run a C++ compiler for each fused function


def mlx_lm_k3(folder, tokens):
    """Logits, and the running sum after each layer. It unpacks the experts, and leaves no tensor unused."""
    model = kimi_k3.Model(kimi_k3.ModelArgs.from_dict(json.loads((folder / "config.json").read_text())))
    stored = {
        name: mx.array((tensor.float() if tensor.is_floating_point() else tensor).numpy())
        for name, tensor in load_file(folder / "model.safetensors").items()
    }
    weights = model.sanitize(stored)
    nn.quantize(model, 32, 4, mode="mxfp4", class_predicate=lambda path, _: f"{path}.scales" in weights)
    model.load_weights(list(weights.items()))
    model.eval()
    sums = []

    def watched(layer):
        def call(*arguments, **keywords):
            running, saved = layer(*arguments, **keywords)
            sums.append(_torch(running[0]))
            return running, saved

        call.is_linear = layer.is_linear
        return call

    model.model.layers = [watched(layer) for layer in model.model.layers]
    return _torch(model(mx.array([tokens]))[0]), sums


def _torch(array):
    return torch.from_numpy(np.array(array))
