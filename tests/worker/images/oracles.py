"""Other people's preprocessing, towers and text models. Each takes pictures and tokens, and gives logits."""

import json
from types import SimpleNamespace
from unittest import mock

import mlx.core as mx
import numpy as np
import torch
import transformers
from mlx import nn
from mlx_lm.models import kimi_k3
from mlx_vlm.models import deepseek_v41
from mlx_vlm.models import kimi_k3 as kimi_k3_vision
from mlx_vlm.models.deepseek_v41 import fakequant
from mlx_vlm.models.deepseek_v41.engram import NgramHashState
from mlx_vlm.models.deepseek_v41.processing_deepseek_v41 import prepare_vl_inputs
from mlx_vlm.models.kimi_k3.kimi_k3 import KimiK3MultiModalProjector
from mlx_vlm.models.kimi_k3.processing_kimi_k3 import KimiK3ImageProcessor
from tokenizers import Tokenizer

from tests.worker.models.deepseek.oracles import _config, _tensors, _torch

IMAGE_TOKEN = 287


def _settings(folder):
    return json.loads((folder / "preprocessor_config.json").read_text())


@torch.no_grad()
def _by_transformers(folder, tokens, config=None, **inputs):
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, config=config
    )
    assert not report["missing_keys"] and not report["mismatched_keys"]
    return model(input_ids=torch.tensor([tokens]), **inputs).logits[0]


def _types(tokens):
    return (torch.tensor([tokens]) == IMAGE_TOKEN).long()


def idefics3(folder, pictures, tokens):
    inputs = transformers.Idefics3ImageProcessorPil(**_settings(folder))([pictures], return_tensors="pt")
    return _by_transformers(folder, tokens, **inputs)


def qwen3_5(folder, pictures, tokens):
    inputs = transformers.Qwen2VLImageProcessorPil(**_settings(folder))(pictures, return_tensors="pt")
    return _by_transformers(folder, tokens, mm_token_type_ids=_types(tokens), **inputs)


def gemma3(folder, pictures, tokens):
    inputs = transformers.Gemma3ImageProcessorPil(**_settings(folder))(pictures, return_tensors="pt")
    return _by_transformers(folder, tokens, token_type_ids=_types(tokens), pixel_values=inputs.pixel_values)


def gemma4(folder, pictures, tokens):
    inputs = transformers.Gemma4ImageProcessorPil(**_settings(folder))(pictures, return_tensors="pt")
    del inputs["num_soft_tokens_per_image"]
    return _by_transformers(folder, tokens, mm_token_type_ids=_types(tokens), **inputs)


def _moonvit_inputs(folder, pictures):
    """mlx-vlm's, since the one in transformers needs torchvision."""
    inputs = KimiK3ImageProcessor(**_settings(folder)["media_proc_cfg"])(pictures)
    return inputs["pixel_values"], inputs["grid_thws"]


def kimi_k25(folder, pictures, tokens):
    """transformers has names of its own for the tower's sizes."""
    whole = _config(folder)
    vision = {
        key.removeprefix("vt_").removeprefix("init_"): value for key, value in whole["vision_config"].items()
    }
    config = transformers.Kimi_K25Config(
        text_config=whole["text_config"],
        vision_config=vision,
        projection_hidden_size=vision["hidden_size"],
        image_token_id=IMAGE_TOKEN,
        tie_word_embeddings=False,
    )
    pixels, grids = map(_torch, _moonvit_inputs(folder, pictures))
    return _by_transformers(folder, tokens, config, pixel_values=pixels, image_grid_thw=grids.long())


def kimi_k3_(folder, pictures, tokens):
    """mlx-vlm's tower in front of mlx-lm's text model."""
    whole, tensors = _config(folder), _tensors(folder)
    vision = kimi_k3_vision.VisionConfig.from_dict(whole["vision_config"])
    config = kimi_k3_vision.ModelConfig(SimpleNamespace(**whole["text_config"]), vision)
    tower, projector = kimi_k3_vision.VisionModel(config.vision_config), KimiK3MultiModalProjector(config)
    for module, prefix in ((tower, "vision_tower."), (projector, "mm_projector.")):
        own = {
            name.removeprefix(prefix): tensors.pop(name) for name in list(tensors) if name.startswith(prefix)
        }
        module.load_weights(
            [(name, each.transpose(0, 2, 3, 1) if each.ndim == 4 else each) for name, each in own.items()]
        )
    pixels, grids = _moonvit_inputs(folder, pictures)
    rows = projector(tower(pixels.transpose(0, 2, 3, 1), grids))
    model = kimi_k3.Model(kimi_k3.ModelArgs.from_dict(whole))
    model.load_weights(list(model.sanitize(tensors).items()))
    model.eval()
    embedded = model.model.embed_tokens(mx.array([tokens]))
    embedded[0, mx.array(np.flatnonzero(np.array(tokens) == IMAGE_TOKEN))] = rows
    model.model.embed_tokens = lambda _: embedded
    return _torch(model(mx.array([tokens]))[0])


@mock.patch.object(fakequant, "DISABLE", True)
def deepseek_v41_(folder, pictures, tokens):
    config = deepseek_v41.ModelConfig.from_dict(_config(folder))
    model = deepseek_v41.Model(config)
    model.load_weights(list(model.sanitize(_tensors(folder)).items()))
    model.aligner.act = nn.GELU()  # vLLM and others have the exact one here, and not tanh's approximation
    text = model.language_model
    text.engram_hash = NgramHashState(
        config, text.layout, Tokenizer.from_file(str(folder / "tokenizer.json"))
    )
    short = [
        token
        for token, before in zip(tokens, [0, *tokens], strict=False)
        if not token == before == IMAGE_TOKEN
    ]
    expanded, *_, images = prepare_vl_inputs(short, pictures, config)
    assert expanded == tokens
    return _torch(model(mx.array([tokens]), [images]).logits[0])


ORACLES = {
    "idefics3": idefics3,
    "deepseek_v41": deepseek_v41_,
    "kimi_k25": kimi_k25,
    "kimi_k3": kimi_k3_,
    "qwen3_5": qwen3_5,
    "gemma3": gemma3,
    "gemma4": gemma4,
}
