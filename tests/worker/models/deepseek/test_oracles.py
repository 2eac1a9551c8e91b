"""Chunked prefill, verify-sized steps and single steps, against one full pass of each oracle."""

import pytest
import torch
from mlx_vlm.models.deepseek_v41.engram import build_compressed_token_map
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from pdserve_tools.tiny import write_tiny
from pdserve_worker.models.deepseek.engram import compress_vocabulary
from tests.support.drafts import draft_block
from tests.support.workers import random_prompt
from tests.worker.models.deepseek import oracles
from tests.worker.models.deepseek.rig import DSPARK, chunked_logits, edit_config, load, placed

EXACT = {"dtype": "float32", "cache_rounding": False}
SHORT, SHORT_CUTS = random_prompt(60), [1, 3, 34, 35, 36, 42, 48, 59]
LONG, LONG_CUTS = random_prompt(270), [3, 126, 127, 128, 129, 250, 255, 261, 262]


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def assert_draft_matches(folder, worker, tokens, taps):
    """`worker` has computed `tokens`. Its rings must also serve a slightly shorter context."""
    for count in (len(tokens), len(tokens) - 5):
        block = draft_block(worker, placed(worker, [*tokens[:count], 77]))
        assert_close(block.logits, oracles.mlx_vlm_draft(folder, [tap[:count] for tap in taps], 77))


@pytest.mark.parametrize(
    "overrides",
    [
        {"sliding_window": 8},
        {"compress_ratios": [128, 128, 4, 0], "num_hash_layers": 3},
        {"compress_ratios": [0, 4, 4, 0], "sliding_window": 8, "index_topk": 100},
    ],
    ids=["flash", "pro", "one ratio"],
)
def test_v4_matches_transformers_and_its_draft_mlx_vlm(tmp_path, overrides):
    folder = write_tiny("deepseek_v4", tmp_path, quantised=False, **overrides)
    expected, outputs = oracles.transformers_v4(folder, LONG)
    worker = load(folder, speculation=DSPARK, **EXACT)
    assert_close(chunked_logits(worker, LONG, LONG_CUTS), expected)
    assert_draft_matches(folder, worker, LONG, outputs[1:])


def test_a_new_ratio_matches_transformers(tmp_path):
    """It takes the number 128 as a layer's kind, and that kind's ratio from a key that we do not read."""
    rates = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 6}
    theirs = {"compress_ratios": [0, 4, 128, 128], "compress_rates": rates}
    folder = write_tiny("deepseek_v4", tmp_path, quantised=False, draft=False, compress_ratios=[0, 4, 6, 6])
    found = chunked_logits(load(folder, **EXACT), SHORT, SHORT_CUTS)
    edit_config(folder, **theirs)
    assert_close(found, oracles.transformers_v4(folder, SHORT)[0])


def test_v41_matches_mlx_lm_with_and_without_cache_rounding(tmp_path):
    folder = write_tiny("deepseek_v41", tmp_path, quantised=False, sliding_window=8, engram_layer_ids=[])
    exact = chunked_logits(load(folder, **EXACT), SHORT, SHORT_CUTS)
    assert_close(exact, oracles.mlx_lm_v41(folder, SHORT, rounding=False))
    # A value near a rounding boundary may fall either way, and so move the rows that read it.
    rounded = chunked_logits(load(folder, dtype="float32"), SHORT, SHORT_CUTS)
    assert (rounded - oracles.mlx_lm_v41(folder, SHORT, rounding=True)).abs().amax(1).median() < 1e-4
    assert (rounded - exact).abs().amax(1).median() > 0.1


def test_v41_with_engram_and_its_draft_match_mlx_vlm(tmp_path):
    folder = write_tiny("deepseek_v41", tmp_path, quantised=False, sliding_window=8)
    expected, taps = oracles.mlx_vlm_v41(folder, SHORT)
    worker = load(folder, speculation=DSPARK, **EXACT)
    assert_close(chunked_logits(worker, SHORT, SHORT_CUTS), expected)
    assert_draft_matches(folder, worker, SHORT, taps)
    chunked_logits(worker, SHORT[:7], [])
    assert_draft_matches(folder, worker, SHORT[:7], taps)


def test_a_quantised_v41_matches_mlx_vlm(tmp_path):
    folder = write_tiny("deepseek_v41", tmp_path, sliding_window=8)
    stored = {tensor.dtype for tensor in load_file(folder / "model.safetensors").values()}
    assert {torch.int8, torch.float8_e4m3fn, torch.float8_e8m0fnu} <= stored
    found = chunked_logits(load(folder, **EXACT), SHORT, SHORT_CUTS)
    assert_close(found, oracles.mlx_vlm_v41(folder, SHORT)[0])


def test_the_compressed_vocabulary_matches_mlx_vlm():
    texts = [
        "the",
        " The",
        "THE\n",
        "thé",
        "ﬁ",
        "fi",
        " ",
        "\n\n",
        " \t",
        "\u3000",
        "\x0b",
        "\u0301",
        "a  b",
        "A\nb",
    ]
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokens = [spell.pre_tokenize_str(text)[0][0] for text in texts] + ["Ã", "ã", "aÃ"]  # broken characters
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<END>", "<end>"])
    ids = compress_vocabulary(tokenizer)
    assert ids == build_compressed_token_map(tokenizer)[0]
    assert ids[:10] == [0, 0, 0, 0, 1, 1, 2, 2, 2, 2]
