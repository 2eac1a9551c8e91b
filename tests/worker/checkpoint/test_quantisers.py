"""A layer of SmolLM2, as each quantiser's own library writes it, gives what that library reads back."""

import copy
import functools
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from pdserve_api.errors import UserError
from pdserve_kernels.reference import ReferenceOps
from pdserve_worker.checkpoint.empty import EmptyCheckpoint
from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.models import load_model
from tests.e2e.streams import MODEL
from tests.support import quantisers
from tests.support.workers import random_prompt
from tests.worker.models.test_dense import chunked_logits

VOCABULARY = 512
QUERY, DOWN = "model.layers.0.self_attn.q_proj", "model.layers.0.mlp.down_proj"


def compressed(preset, **changes):
    return functools.partial(quantisers.compressed_tensors, schemes={preset: changes})


def modelopt(recipe):
    return functools.partial(quantisers.modelopt, recipe=recipe)


# Each writer, and whether its checkpoint is made for FP8 inputs.
FORMATS = {
    "fp8 by block": (functools.partial(quantisers.fp8, block=(64, 64)), True),
    "fp8 by tensor": (quantisers.fp8, True),
    "compressed FP8 by block": (compressed("FP8_BLOCK"), True),
    "compressed FP8 by row": (compressed("FP8_DYNAMIC"), True),
    "compressed FP8 by tensor": (compressed("FP8"), True),
    "compressed INT8": (compressed("W8A8"), False),
    "compressed INT8 in words": (compressed("W8A16", strategy="channel", group_size=None), False),
    "compressed INT4": (compressed("W4A16", group_size=64), False),
    "compressed INT4 with zero points": (compressed("W4A16_ASYM", group_size=64), False),
    "compressed NVFP4": (compressed("NVFP4"), False),
    "compressed MXFP4": (compressed("MXFP4A16"), False),
    "compressed MXFP8": (compressed("MXFP8A16"), False),
    "compressed mixed": (
        functools.partial(
            quantisers.compressed_tensors,
            schemes={
                "FP8_DYNAMIC": {"targets": ["re:.*[qo]_proj"]},
                "W4A16": {"targets": ["re:.*(gate|down)_proj"], "group_size": 32},
                "W8A16": {"targets": ["re:.*(up|k)_proj"], "strategy": "group", "group_size": 64},
            },
        ),
        True,
    ),
    "awq": (quantisers.awq, False),
    "gptq": (quantisers.gptq, False),
    "gptq with act-order": (functools.partial(quantisers.gptq, sym=False, desc_act=True), False),
    "gptq of 8 bits by row": (functools.partial(quantisers.gptq, bits=8, group_size=-1, sym=False), False),
    "modelopt FP8": (modelopt("FP8_DEFAULT_CFG"), True),
    "modelopt FP8 by row": (modelopt("FP8_PER_CHANNEL_PER_TOKEN_CFG"), True),
    "modelopt FP8 by block": (modelopt("FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"), False),
    "modelopt INT8": (modelopt("INT8_WEIGHT_ONLY_CFG"), False),
    "modelopt NVFP4": (modelopt("NVFP4_DEFAULT_CFG"), False),
    "modelopt MXFP4": (modelopt("MXFP4_DEFAULT_CFG"), False),
    "modelopt MXFP8": (modelopt("MXFP8_DEFAULT_CFG"), True),
}


@pytest.fixture(scope="module")
def original():
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16, num_hidden_layers=1)
    model.resize_token_embeddings(VOCABULARY)
    return model.requires_grad_(False)


@pytest.fixture(scope="module")
def written(original, tmp_path_factory):
    @functools.cache
    def write(name):
        folder = tmp_path_factory.mktemp("quantised")
        return folder, FORMATS[name][0](copy.deepcopy(original), folder)

    return write


@pytest.mark.parametrize("name", FORMATS)
def test_weights_are_the_librarys_whole_and_in_any_ranks_share(written, name):
    """compressed-tensors reads FP4 in bfloat16. A third of the heads ends inside a block of 128."""
    folder, expected = written(name)
    checkpoint = Checkpoint(folder)
    config_only = EmptyCheckpoint(checkpoint.config)
    assert checkpoint.packed(QUERY, 576, 576, "linear").fp8_inputs == FORMATS[name][1]
    for module, weight in expected.items():
        matrix = checkpoint.packed(module, *weight.shape, "linear")
        torch.testing.assert_close(whole := matrix.dequantise(), weight.float(), rtol=2**-7, atol=0)
        assert matrix.nbytes < 1.1 * weight.numel()
        planned = config_only.packed(module, *weight.shape, "linear")
        assert planned.nbytes == pytest.approx(matrix.nbytes, rel=0.04)
        rows, columns = (range(size // 3, 2 * size // 3) for size in weight.shape)
        for part in ((rows, None), (None, columns), (range(5, 18), range(32, 80))):
            share = checkpoint.packed(module, *weight.shape, "linear", part).dequantise()
            assert torch.equal(share, whole[part[0] or slice(None)][:, part[1] or slice(None)])


@pytest.mark.parametrize("name", FORMATS)
def test_logits_are_those_of_transformers_with_the_librarys_weights(original, written, name):
    folder, weights = written(name)
    oracle, tokens = copy.deepcopy(original).float(), random_prompt(58)
    unquantised = oracle(torch.tensor([tokens])).logits[0]
    for module, weight in weights.items():
        oracle.get_submodule(module).weight.copy_(weight)
    expected = oracle(torch.tensor([tokens])).logits[0]
    error = (chunked_logits(folder, tokens) - expected).std()
    assert error < 0.1 * (unquantised - expected).std() and error < 0.003 * expected.std()


def rewritten(source, folder, change=len, **section):
    tensors, config = (
        load_file(source / "model.safetensors"),
        json.loads((source / "config.json").read_text()),
    )
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    config["quantization_config"] = (
        config["quantization_config"] | section if section != {"absent": True} else None
    )
    (folder / "config.json").write_text(json.dumps(config))
    return Checkpoint(folder)


def test_older_modelopt_fp8_needs_no_word_in_the_config(written, tmp_path):
    folder, weights = written("modelopt FP8")
    found = rewritten(folder, tmp_path, absent=True).packed(QUERY, 576, 576, "linear")
    torch.testing.assert_close(found.dequantise(), weights[QUERY])


def test_gptqs_second_format_stores_the_zeros_themselves(written, tmp_path):
    def add_one(tensors):
        tensors[f"{QUERY}.qzeros"] += 0x11111111

    folder, weights = written("gptq with act-order")
    found = rewritten(folder, tmp_path, add_one, checkpoint_format="gptq_v2").packed(
        QUERY, 576, 576, "linear"
    )
    torch.testing.assert_close(found.dequantise(), weights[QUERY])


def test_gptqs_patterns_may_give_modules_other_bits(written, tmp_path):
    folder, weights = written("gptq")
    section = {"bits": 8, "group_size": 32, "dynamic": {r"+:.*(?<=\.)q_proj": {"bits": 4, "group_size": 128}}}
    found = rewritten(folder, tmp_path, **section).packed(QUERY, 576, 576, "linear")
    torch.testing.assert_close(found.dequantise(), weights[QUERY])


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("awq", lambda tensors: tensors.pop(f"{DOWN}.qzeros"), f"no tensor {DOWN}.qzeros"),
        ("awq", lambda tensors: tensors[f"{DOWN}.scales"][3].fill_(torch.inf), "scales .* infinity"),
        ("gptq", lambda tensors: tensors[f"{DOWN}.g_idx"][7].fill_(12), "g_idx .* from 0 to 11"),
        ("gptq", lambda tensors: tensors[f"{DOWN}.bias"].fill_(1), "bias .* has no place"),
        ("gptq with act-order", lambda tensors: tensors.pop(f"{DOWN}.g_idx"), f"no tensor {DOWN}.g_idx"),
        ("compressed NVFP4", lambda tensors: tensors[f"{DOWN}.weight_global_scale"].zero_(), "global_scale"),
    ],
)
def test_a_damaged_tensor_is_named(written, tmp_path, name, change, cause):
    with pytest.raises(UserError, match=cause):
        load_model(
            rewritten(written(name)[0], tmp_path, change),
            ReferenceOps(torch.device("cpu"), torch.float32),
            "float32",
        )
