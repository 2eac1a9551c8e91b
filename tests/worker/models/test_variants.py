"""A matrix of configs and weight files. Each gives transformers' logits, or is refused by name."""

import functools
import itertools
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from pdserve_api.errors import UserError
from pdserve_tools.tiny import write_tiny
from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.speculation.dspark.config import read_dspark_config
from tests.support.checkpoints import write_tiny_draft
from tests.support.workers import random_prompt
from tests.worker.models.deepseek import oracles
from tests.worker.models.deepseek.rig import chunked_logits, load

ABSENT = object()
TOKENS = random_prompt(24)
DENSE = ("llama", "qwen2", "qwen3")
ALL = (*DENSE, "deepseek_v3", "glm_moe_dsa", "deepseek_v4", "deepseek_v41", "kimi_k25", "kimi_k3")
EMBEDDING, HEAD, UP = "model.embed_tokens.weight", "lm_head.weight", "model.layers.0.mlp.up_proj"
SIZES = {
    "qwen3": {"head_dim": 128},
    "deepseek_v3": {"n_routed_experts": 16},
    "glm_moe_dsa": {"num_hidden_layers": 2, "indexer_types": ["full", "shared"]},
    "deepseek_v4": {"num_hash_layers": 3},
}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = YARN | {"type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
WINDOW = {"sliding_window": 5, "max_window_layers": 1}
SLIDING = {"layer_types": ["sliding_attention", "full_attention", "full_attention"]}


def absent(*keys):
    return dict.fromkeys(keys, ABSENT)


ROTARY = [
    {"rope_scaling": YARN, "rope_parameters": {"rope_type": "default", "rope_theta": 77.0}},
    {"rope_scaling": {}, "rope_parameters": YARN | {"rope_theta": 77.0}},
    {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7, "truncate": False}},
    {"rope_scaling": LLAMA3, "original_max_position_embeddings": 16},
    {"rope_scaling": {"rope_type": "linear", "factor": 2.0}, "partial_rotary_factor": 1.0},
]
CONFIGS = [
    *itertools.product(("llama", "deepseek_v3"), ROTARY),
    *itertools.product(
        DENSE,
        [
            absent("head_dim", "rms_norm_eps", "rope_theta", "hidden_act", "tie_word_embeddings"),
            {"rms_norm_eps": 0.1, "tie_word_embeddings": True},
            WINDOW,
            WINDOW | {"use_sliding_window": True},
            WINDOW | SLIDING | {"use_sliding_window": True},
        ],
    ),
    *itertools.product(
        ("deepseek_v3", "glm_moe_dsa"),
        [{"rms_norm_eps": 0.1}, absent("routed_scaling_factor", "n_group", "topk_group", "norm_topk_prob")],
    ),
    ("deepseek_v4", absent("routed_scaling_factor", "swiglu_limit", "num_hash_layers")),
    ("deepseek_v4", absent("rope_scaling") | {"rope_parameters": YARN, "partial_rotary_factor": 0.25}),
]


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    @functools.cache
    def folder_of(family):
        folder = tmp_path_factory.mktemp(family)
        return write_tiny(family, folder, quantised=False, draft=False, **SIZES.get(family, {}))

    return folder_of


@pytest.fixture
def variant(published, tmp_path):
    def write(family, changes=None, edit=lambda tensors: None):
        folder = shutil.copytree(published(family), tmp_path / "model")
        config = json.loads((folder / "config.json").read_text())
        section = config.get("text_config", config)
        section.update(changes or {})
        for key in [key for key, value in section.items() if value is ABSENT]:
            del section[key]
        (folder / "config.json").write_text(json.dumps(config))
        edit(tensors := load_file(folder / "model.safetensors"))
        save_file(tensors, folder / "new", {"format": "pt"})
        (folder / "new").replace(folder / "model.safetensors")
        return folder

    return write


@torch.no_grad()
def assert_matches(folder, family="llama"):
    if family == "deepseek_v4":
        expected = oracles.transformers_v4(folder, TOKENS)[0]
    else:
        oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        expected = oracle(torch.tensor([TOKENS]), use_cache=False).logits[0]
    found = chunked_logits(load(folder, dtype="float32", cache_rounding=False), TOKENS, [20])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("family", "changes"), CONFIGS)
def test_a_config_gives_transformers_logits(variant, family, changes):
    assert_matches(variant(family, changes), family)


EDITS = {
    "only an embedding": lambda tensors: tensors.pop(HEAD),
    "only a head": lambda tensors: tensors.pop(EMBEDDING),
    "both, and equal": lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].clone()}),
    "float16": lambda tensors: tensors.update({name: each.half() for name, each in tensors.items()}),
    "mixed": lambda tensors: tensors.update({HEAD: tensors[HEAD].float() * 1.001}),
    "harmless extras": lambda tensors: tensors.update(
        {f"{UP}.bias": torch.zeros(96), "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    ),
}


@pytest.mark.parametrize("edit", EDITS)
def test_tied_tensors_give_transformers_logits(variant, edit):
    assert_matches(variant("qwen2", {"tie_word_embeddings": True}, EDITS[edit]))


def write_shards(folder, shards, index, name="model.safetensors.index.json"):
    for file, tensors in shards.items():
        save_file(tensors, folder / f"{file}.safetensors", {"format": "pt"})
    weight_map = {tensor: f"{file}.safetensors" for tensor, file in index.items()}
    (folder / name).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


@pytest.mark.parametrize("layout", ["stale index", "stray shard", "two copies", "named file", "named index"])
def test_the_files_are_those_that_transformers_loads(variant, layout):
    named = {"named file": "a.safetensors", "named index": "a.safetensors.index.json"}.get(layout)
    folder = variant("llama", {"transformers_weights": named} if named else {})
    tensors = {name: -each for name, each in load_file(folder / "model.safetensors").items()}
    index = dict.fromkeys(tensors, "a") | ({HEAD: "b"} if layout == "two copies" else {})
    write_shards(
        folder, {"a": tensors, "b": {HEAD: tensors[HEAD] * 2}}, index, *([named] * (layout == "named index"))
    )
    if layout in ("stray shard", "two copies"):
        (folder / "model.safetensors").unlink()
    assert_matches(folder)


def test_copies_that_loaders_disagree_on_are_refused(variant):
    tensors = load_file((folder := variant("llama")) / "model.safetensors")
    shards = {"model": {HEAD: -tensors[HEAD], EMBEDDING: tensors[EMBEDDING].clone()}, "a": tensors}
    write_shards(
        folder,
        {name: {k: v.clone() for k, v in each.items()} for name, each in shards.items()},
        dict.fromkeys(tensors, "a") | {EMBEDDING: "model"},
    )
    with pytest.raises(UserError, match=f"{HEAD} is in both"):
        load(folder)


@pytest.mark.parametrize(
    ("family", "name", "size"),
    [
        ("llama", "model.layers.1.self_attn.q_proj.bias", 64),
        ("qwen2", "model.layers.1.self_attn.q_norm.weight", 16),
        ("qwen3", "lm_head.bias", 288),
        ("deepseek_v3", f"{UP}.bias", 128),
    ],
)
def test_a_parameter_that_the_config_leaves_out_is_refused(variant, family, name, size):
    with pytest.raises(UserError, match=f"{name} .* has no place"):
        load(variant(family, edit=lambda tensors: tensors.update({name: torch.ones(size)})))


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        *((family, {"is_causal": False}, "is_causal") for family in ALL),
        *((family, {"hidden_act": "gelu"}, "hidden_act") for family in ALL),
        *((family, {"partial_rotary_factor": 0.5}, "partial_rotary_factor") for family in ALL[:-1]),
        ("llama", {"per_layer_config": {"0": {"rms_norm_eps": 1}}}, "per_layer_config"),
        ("llama", {"rope_scaling": {"type": "yarn"}}, "needs a factor"),
        ("llama", {"rope_scaling": {"type": "longrope"}}, "longrope"),
        ("llama", {"mlp_bias": True}, "mlp_bias"),
        ("qwen2", {"rope_parameters": {"full_attention": YARN}}, "rope_parameters must be the same"),
        ("qwen2", absent("num_key_value_heads"), "num_key_value_heads"),
        ("qwen3", WINDOW | SLIDING, "needs use_sliding_window"),
        ("glm_moe_dsa", {"num_experts": 4}, "num_experts"),
        ("deepseek_v4", {"layer_types": ["sliding_attention"] * 4}, "layer_types"),
        ("deepseek_v4", {"mlp_layer_types": ["moe"] * 4}, "mlp_layer_types"),
        ("deepseek_v4", {"compress_rates": {"heavily_compressed_attention": 6}}, "compress_rates"),
        ("deepseek_v4", {"rope_scaling": YARN | {"attention_factor": 2.0}}, "attention_factor"),
    ],
)
def test_what_is_not_computed_is_refused_by_name(variant, family, changes, cause):
    with pytest.raises(UserError, match=rf"config\.json is not supported: .*{cause}"):
        load(variant(family, changes))


@pytest.mark.parametrize(
    ("method", "keys", "row"),
    [
        ({"speculative_tokens": 4}, {}, 1),
        ({}, {}, 1),
        ({"speculative_tokens": 5}, {}, 0),
        ({"speculative_tokens": 4}, {"sample_from_anchor": True}, 0),
    ],
)
def test_an_older_speculators_draft_predicts_from_its_mask_rows(tmp_path, method, keys, row):
    speculation = {"verifier": {}, "proposal_methods": [method]}
    folder = write_tiny_draft(tmp_path, speculators_config=speculation, **keys)
    assert read_dspark_config(Checkpoint(folder)).first_predicting_row == row
