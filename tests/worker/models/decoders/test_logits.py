"""Chunked prefill, verify-sized steps and single steps, against one full pass of transformers."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, Gemma4ForCausalLM

from pdserve_api.families import built_in_draft
from pdserve_tools.tiny import tiny_config, write_tiny
from pdserve_worker.engine.load import load_worker
from tests.support.workers import launch_for, random_prompt
from tests.worker.models.decoders import oracle
from tests.worker.models.decoders.conftest import FAMILIES
from tests.worker.models.deepseek.rig import chunked_logits, load

EXACT = {"dtype": "float32", "cache_rounding": False, "page_size": 4, "kv_cache_tokens": 256}
TOKENS, CUTS = random_prompt(70), [1, 3, 34, 35, 42, 48, 69]
VARIANTS = [
    ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [0]}),
    ("gemma4", {"enable_moe_block": False, "attention_k_eq_v": False, "final_logit_softcapping": None}),
    ("glm4_moe", {"use_qk_norm": False, "n_group": 2}),
    ("minimax_m2", {"partial_rotary_factor": None}),
    ("granitemoe", {"tie_word_embeddings": True}),
]


def assert_matches(folder, expected):
    assert expected.std() > 0.3
    found = chunked_logits(load(folder, **EXACT), TOKENS, CUTS)
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_with_published_names_and_as_transformers_saves_them(tiny, tmp_path, family):
    model = oracle.load(folder := tiny(family, quantised=False))
    assert_matches(folder, expected := oracle.logits(model, TOKENS))

    model.save_pretrained(tmp_path)
    for path in folder.glob("tokenizer*"):
        shutil.copy(path, tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    assert saved["transformers_version"]
    saved.pop("vision_config", None)  # the oracle's tower is empty
    (tmp_path / "config.json").write_text(json.dumps(saved))
    assert_matches(tmp_path, expected)


@pytest.mark.parametrize(
    ("family", "keeps_names"), [("qwen3_5", False), ("qwen3_5_moe", True), ("gemma4", True)]
)
def test_a_fine_tune_that_is_saved_as_a_text_model_loads(tiny, tmp_path, family, keeps_names):
    model = AutoModelForCausalLM.from_pretrained(folder := tiny(family, quantised=False)).eval()
    if family == "gemma4":  # which that class loads whole
        whole, model = model, Gemma4ForCausalLM(model.config.text_config).eval()
        model.model, model.lm_head = whole.model.language_model, whole.lm_head
    model.save_pretrained(tmp_path, save_original_format=keeps_names)
    for path in folder.glob("tokenizer*"):
        shutil.copy(path, tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    assert saved["model_type"] == f"{family}_text" and built_in_draft(saved) is None
    worker = load_worker(launch_for(tmp_path, architecture=family, **EXACT))
    found = chunked_logits(worker, TOKENS, CUTS)
    torch.testing.assert_close(found, oracle.logits(model, TOKENS), atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", [name for name in FAMILIES if "quantization_config" in tiny_config(name)])
def test_a_published_format_matches_its_dequantised_copy(tmp_path, family):
    # transformers takes a block's size from the scales' shape, so no block may be partial.
    whole = {"qk_rope_head_dim": 32} if "qk_rope_head_dim" in tiny_config(family) else {}
    folder = write_tiny(family, tmp_path / "packed", draft=False, **whole)
    copy = oracle.dequantised(folder, tmp_path / "plain")
    assert (copy / "model.safetensors").stat().st_size > 2 * (folder / "model.safetensors").stat().st_size
    assert_matches(folder, oracle.logits(oracle.load(copy), TOKENS))


@pytest.mark.parametrize(("family", "changes"), VARIANTS, ids=[family for family, _ in VARIANTS])
def test_a_familys_other_forms_match(tmp_path, family, changes):
    folder = write_tiny(family, tmp_path, quantised=False, draft=False, **changes)
    assert_matches(folder, oracle.logits(oracle.load(folder), TOKENS))
