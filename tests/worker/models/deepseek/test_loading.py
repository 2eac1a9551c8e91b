"""Checkpoints and settings that are refused, each by name."""

import re
import shutil

import msgspec
import pytest
import torch
from safetensors.torch import load_file, save_file

from pdserve_api.errors import UserError
from pdserve_kernels.reference import ReferenceOps
from pdserve_tools.tiny import tiny_config, write_tiny
from pdserve_worker.checkpoint.empty import EmptyCheckpoint
from pdserve_worker.models import load_model
from tests.worker.models.deepseek.rig import DSPARK, edit_config, fresh_draft_logits, load


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


def test_vision_tensors_are_ignored_and_the_markov_head_may_have_either_name(folder, copy):
    swaps = {"embed": "markov_w1", "head": "markov_w2", "markov_w1": "embed", "markov_w2": "head"}
    tensors = {
        re.sub(r"(?<=markov_head\.)\w+", lambda found: swaps[found[0]], name): tensor
        for name, tensor in load_file(copy / "model.safetensors").items()
    }
    tensors |= {name: torch.ones(8) for name in ("vision.norm.weight", "layers.1.ffn.gate.bias_vl")}
    save_file(tensors, copy / "model.safetensors")
    ours, theirs = (fresh_draft_logits(load(each, speculation=DSPARK), [5, 6, 7]) for each in (folder, copy))
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"compress_ratios": [0, 2]}, "compress_ratios must have an entry for each layer"),
        ({"kv_source_layer_ids": [1, 3]}, "layer 4 has ratio 1, but its nearest sources do not"),
        ({"kv_source_layer_ids": [1, 2, 4]}, "layer 2 is a source, so it needs a ratio and an indexer"),
        ({"index_source_layer_ids": [0, 1, 3, 4]}, "layer 0 is a source"),
        ({"candidate_source_layer_id": 3}, "layer 4 has ratio 1"),
        ({"candidate_block_size": 0}, "candidate_block_size must be positive"),
        ({"scoring_func": "softmax"}, "scoring_func"),
        ({"norm_topk_prob": False}, "norm_topk_prob must be true"),
        ({"num_experts_per_tok": 9}, "num_experts_per_tok must be from 2"),
        ({"o_groups": 3}, "o_groups must divide"),
        ({"qk_rope_head_dim": 64}, "qk_rope_head_dim must be"),
        ({"dspark_target_layer_ids": [8]}, "must name layers"),
        ({"engram_num_embeddings": [660, 863]}, "layer 3's n-grams hash to 864 rows"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_config_that_cannot_run_is_refused(overrides, message):
    checkpoint = EmptyCheckpoint(tiny_config("deepseek_v41", **overrides))
    with torch.device("meta"), pytest.raises(UserError, match=message):
        load_model(checkpoint, ReferenceOps(torch.device("meta"), torch.float32), "float32")


def test_engram_refuses_another_models_tokenizer(tmp_path):
    edit_config(write_tiny("deepseek_v41", tmp_path, draft=False), engram_compressed_vocab_size=258)
    with pytest.raises(UserError, match=r"259 distinct tokens for Engram, but .* is 258"):
        load(tmp_path)


def test_the_draft_inherits_the_backend_and_refuses_what_it_cannot_do(copy, monkeypatch):
    assert load(copy, speculation=DSPARK).engine._draft.attention_backend == "reference"
    with pytest.raises(UserError, match="'native' lacks: sparse"):
        load(copy, speculation=msgspec.structs.replace(DSPARK, attention_backend="native"))
    with pytest.raises(UserError, match="proposes at most 5 tokens"):
        load(copy, speculation=msgspec.structs.replace(DSPARK, block_size=6))
    edit_config(copy, dspark_block_size=0)
    with pytest.raises(UserError, match="holds no DSpark draft"):
        load(copy, speculation=DSPARK)
    monkeypatch.setenv("PDSERVE_KERNELS", "native")
    with pytest.raises(UserError, match="the native kernels have no sparse ops"):
        load(copy)
