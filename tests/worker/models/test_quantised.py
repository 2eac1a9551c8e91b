"""Every kind of layer takes quantised weights, and FP8 from the manifest, on one rank or several."""

import copy
import functools
import json
import re
import shutil
import types

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from pdserve_api.attention_backends import select_backend
from pdserve_api.families import FAMILIES, traits_of
from pdserve_api.identity import differences
from pdserve_api.launch import ParallelConfig
from pdserve_api.layout import StateLayout
from pdserve_kernels.select import load_ops
from pdserve_tools.tiny import write_tiny
from pdserve_worker.cache.pool import Pool
from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.engine.load import load_worker
from pdserve_worker.models import family_of, load_model
from pdserve_worker.models.layers.weights import NO_FP8, Fp8
from pdserve_worker.runner.model_runner import Runner
from pdserve_worker.runner.shapes import Shapes
from pdserve_worker.sequence import Span
from tests.support import quantisers
from tests.support.ranks import REQUESTS, assert_alike
from tests.support.slow import slow
from tests.support.workers import colocated, disaggregated, launch_for, random_prompt

QUICK = (
    "qwen2",
    "qwen3_5_moe",
    "gpt_oss",
    "gemma4",
    "minimax_m2",
    "deepseek_v41",
    "glm_moe_dsa",
    "kimi_k3",
)
LINEAR = re.compile(r".*(_proj\w*|\.w[123qkov]\w*|head)\.weight")
TOKENS = random_prompt(24)


def logits(folder, fp8=NO_FP8, kernels=None):
    checkpoint = Checkpoint(folder)
    kernels = kernels or select_backend(family_of(checkpoint).attention_needs | {"cpu"})
    ops = load_ops(kernels, torch.device("cpu"), torch.float32)
    model = load_model(checkpoint, ops, "float32", 128, cache_rounding=False, fp8=fp8)
    pool = Pool(StateLayout(page_size=32, components=model.components), 1, ops.device)
    pool.poison_all()
    runner = Runner(model, ops, pool, Shapes(chunk_tokens=32, streams=1, context=128))
    return ops.logits(runner.forward([Span([0], 0, TOKENS, len(TOKENS))]).hidden, model.head)


def quantised(source, scheme, pattern=LINEAR):
    """Returns a quantised copy of the checkpoint, and a plain one with the weights that the library reads."""
    packed, plain = load_file(source / "model.safetensors"), {}
    for name, weight in list(packed.items()):
        plain[name] = weight
        if pattern.fullmatch(name) and weight.dim() == 2 and weight.shape[1] % 32 == 0:
            tensors, plain[name] = quantisers.compressed_tensor(packed.pop(name), scheme)
            packed |= {name.removesuffix("weight") + end: each.contiguous() for end, each in tensors.items()}
    folders = [shutil.copytree(source, source.with_name(name)) for name in ("packed", "unpacked")]
    for folder, tensors in zip(folders, (packed, plain), strict=True):
        save_file(tensors, folder / "model.safetensors")
    groups = {"group_0": scheme.model_dump(mode="json")}
    section = {"quant_method": "compressed-tensors", "format": scheme.format, "config_groups": groups}
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": section}
    (folders[0] / "config.json").write_text(json.dumps(config))
    return folders


def tiny(family, folder):
    return write_tiny(family, folder / "source", quantised=False, draft=False)


@pytest.mark.parametrize("family", [name if name in QUICK else slow(name) for name in FAMILIES])
def test_a_family_takes_int4_in_every_linear_layer_and_fp8_as_it_loads(family, tmp_path):
    scheme = quantisers.compressed_scheme("W4A16_ASYM", group_size=16)
    scheme.format = "pack-quantized"
    packed, unpacked = quantised(source := tiny(family, tmp_path), scheme)
    torch.testing.assert_close(logits(packed), int4 := logits(unpacked), atol=1e-3, rtol=0)
    exact, fp8 = logits(source), logits(source, Fp8(weights=True, cache=traits_of(family).fp8_cache))
    assert 1e-3 < (fp8 - exact).abs().median() < (int4 - exact).abs().median()


@pytest.mark.parametrize("module", ["experts", "moe.experts"])
def test_gemma_4s_experts_load_under_either_name_that_quantisers_give_them(module, tmp_path):
    expected = logits(folder := tiny("gemma4", tmp_path))
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("experts.gate_up_proj")]:
        layer = name.removesuffix("experts.gate_up_proj")
        stacks = *tensors.pop(name).chunk(2, dim=1), tensors.pop(f"{layer}experts.down_proj")
        for kind, stack in zip(("gate", "up", "down"), stacks, strict=True):
            for number, weight in enumerate(stack):
                tensors[f"{layer}{module}.{number}.{kind}_proj.weight"] = weight.clone()
    assert any(f".{module}.0." in name for name in tensors)
    save_file(tensors, folder / "model.safetensors")
    assert torch.equal(logits(folder), expected)


def test_fp8_as_it_loads_is_compressed_tensors_fp8_by_row(tmp_path):
    scheme = quantisers.compressed_scheme("FP8_DYNAMIC")
    scheme.format = "float-quantized"
    _, unpacked = quantised(source := tiny("llama", tmp_path), scheme, re.compile(r".*_proj\.weight"))
    torch.testing.assert_close(logits(source, Fp8(weights=True)), logits(unpacked), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kernels", ["native", "reference"])
def test_an_fp8_cache_is_transformers_with_rounded_keys_and_values(tmp_path, kernels, monkeypatch):
    from transformers import DynamicCache

    def rounding(cache, keys, values, *others, **options):
        return update(
            cache, *(each.to(torch.float8_e4m3fn).float() for each in (keys, values)), *others, **options
        )

    folder, update = tiny("llama", tmp_path), DynamicCache.update
    monkeypatch.setattr(DynamicCache, "update", rounding)
    expected = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([TOKENS])).logits[0]
    error, unrounded = ((logits(folder, Fp8(cache=each), kernels) - expected).abs() for each in (True, False))
    assert error.median() < 1e-5 and unrounded.median() > 1e-3


async def test_fp8_crosses_the_handoff_at_half_the_size_and_pairs_only_with_fp8(tmp_path):
    folder, settings = tiny("llama", tmp_path), {"quantization": "fp8", "cache_dtype": "fp8"}
    plain = load_worker(launch_for(folder)).info.compatibility
    async with colocated(folder, **settings) as pair:
        expected = await pair.generate_all(REQUESTS)
    async with disaggregated(folder, prefill={"max_batch_tokens": 32}, **settings) as pair:
        assert await pair.generate_all(REQUESTS) == expected
        await pair.wait_idle()
        assert await pair.decode.metric("kv_transfer_bytes_total") == 19 * plain.layout.page_bytes / 2
        found = "\n".join(differences(plain, pair.decode.worker.info.compatibility))
    assert "model.quantization" in found and "model.cache_dtype" in found


async def test_ranks_that_cut_groups_with_act_order_answer_as_one_does(tmp_path):
    folder = tiny("qwen2", tmp_path)
    model = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    quantisers.gptq(model, folder, group_size=32, sym=False, desc_act=True)
    settings = {"architecture": "qwen2", "dtype": "float32"}
    async with colocated(folder, **settings) as pair:
        expected = await pair.generate_all(REQUESTS)
    async with colocated(folder, ranks=ParallelConfig(tp=2), **settings) as pair:
        assert_alike(await pair.generate_all(REQUESTS), expected)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3", "mistral", "gemma3_text"])
@pytest.mark.parametrize("library", ["awq", "gptq", "fp8", "compressed", "modelopt"])
async def test_each_librarys_checkpoint_answers_on_two_ranks_as_on_one(tmp_path, family, library):
    model = AutoModelForCausalLM.from_pretrained(folder := tiny(family, tmp_path)).requires_grad_(False)
    write = {
        "awq": functools.partial(quantisers.awq, group_size=32),
        "gptq": functools.partial(quantisers.gptq, group_size=32),
        "fp8": functools.partial(quantisers.fp8, block=(32, 32)),
        "compressed": functools.partial(quantisers.compressed_tensors, schemes={"NVFP4": {}}),
        "modelopt": functools.partial(quantisers.modelopt, recipe="MXFP4_DEFAULT_CFG"),
    }[library]
    oracle, weights = copy.deepcopy(model), write(model, folder)
    for module, weight in weights.items():
        oracle.get_submodule(module).weight.copy_(weight)
    torch.testing.assert_close(logits(folder), oracle(torch.tensor([TOKENS])).logits[0], atol=0.05, rtol=0)
    settings = {"architecture": family, "dtype": "float32"}
    async with colocated(folder, **settings) as pair:
        expected = await pair.generate_all(REQUESTS)
    async with colocated(folder, ranks=ParallelConfig(tp=2), **settings) as pair:
        assert_alike(await pair.generate_all(REQUESTS), expected)


def with_a_module_for_each_expert(folder):
    """As transformers 4 built such models, which is what AWQ's and GPTQ's libraries quantise."""
    model, config = torch.nn.Module(), json.loads((folder / "config.json").read_text())
    model.config = types.SimpleNamespace(tie_word_embeddings=False, to_dict=lambda: config)
    for name, tensor in sorted(load_file(folder / "model.safetensors").items(), reverse=True):
        *path, last = name.split(".")
        module = model
        for part in path:
            if not hasattr(module, part):
                is_linear = part is path[-1] and ".layers." in name and LINEAR.fullmatch(name)
                linear = is_linear and torch.nn.Linear(*tensor.shape[::-1], bias=False)
                module.add_module(part, linear or torch.nn.Module())
            module = getattr(module, part)
        setattr(module, last, torch.nn.Parameter(tensor.half().float(), requires_grad=False))
    return model


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_moe", "glm4_moe", "minimax_m2"])
@pytest.mark.parametrize(
    ("write", "options"),
    [(quantisers.awq, {}), (quantisers.gptq, {}), (quantisers.gptq, {"sym": False, "desc_act": True})],
    ids=["awq", "gptq", "act-order"],
)
async def test_experts_take_awq_and_gptq_on_one_rank_or_split(tmp_path, family, write, options):
    packed = shutil.copytree(plain := tiny(family, tmp_path), tmp_path / "packed")
    model = with_a_module_for_each_expert(plain)
    tensors = {name: each.clone() for name, each in model.state_dict().items()}
    read = write(model, packed, group_size=32, **options)
    assert any(".experts.1." in name for name in read)
    tensors |= {f"{name}.weight": each.detach().contiguous() for name, each in read.items()}
    save_file(tensors, plain / "model.safetensors")
    torch.testing.assert_close(logits(packed), logits(plain), atol=1e-2, rtol=0)
    settings = {"architecture": family, "dtype": "float32"}
    async with colocated(packed, **settings) as pair:
        expected = await pair.generate_all(REQUESTS)
    prefill, decode = ({"ranks": ParallelConfig(tp=2, ep=ep)} for ep in (1, 2))
    async with disaggregated(packed, prefill=prefill, decode=decode, **settings) as pair:
        assert_alike(await pair.generate_all(REQUESTS), expected)
