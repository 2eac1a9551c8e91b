"""`plan`, on configs with the published models' sizes."""

import json
import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

from pdserve_api import load_manifest
from pdserve_api.errors import UserError
from pdserve_cli.__main__ import app
from pdserve_cli.plan.hardware import selected_gpu
from pdserve_cli.plan.report import report
from pdserve_cli.plan.sizes import plan_deployment
from pdserve_tools.tiny import tiny_config, write_tiny
from tests.support.deployment import write_manifest

EXAMPLES = Path(__file__).parents[2] / "examples"
GIB = 2**30

SHARED_SIZES = {
    "vocab_size": 129_280,
    "max_position_embeddings": 2**20,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "o_lora_rank": 1024,
    "index_head_dim": 128,
    "num_experts_per_tok": 6,
}
V41_FLASH = tiny_config(
    "deepseek_v41",
    **SHARED_SIZES,
    num_hidden_layers=40,
    hidden_size=5120,
    num_attention_heads=64,
    q_lora_rank=1280,
    o_groups=8,
    n_routed_experts=384,
    moe_intermediate_size=2304,
    compress_ratios=[0] * 2 + [2] * 18 + [1] * 20 + [0] * 3,
    kv_source_layer_ids=[2, 8, 14, 20],
    index_source_layer_ids=[2, 8, 14, 20, 24, 28, 32, 36],
    index_topk=512,
    candidate_source_layer_id=20,
    candidate_topk_blocks=2048,
    candidate_block_size=8,
    engram_layer_ids=[1, 14],
    engram_num_embeddings=[384_006_168, 384_016_682],
    engram_vocab_size=16_000_000,
    engram_n_heads=8,
    engram_head_dim=256,
    engram_compressed_vocab_size=99_092,
    num_nextn_predict_layers=3,
    dspark_target_layer_ids=[37, 38, 39],
    dspark_markov_rank=256,
    dspark_n_routed_experts=128,
    dspark_num_experts_per_tok=3,
)


def v4(layers, ratios, hidden, heads, q_lora_rank, experts, width):
    return tiny_config(
        "deepseek_v4",
        draft=False,
        **SHARED_SIZES,
        quantization_config={"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]},
        num_hidden_layers=layers,
        num_hash_layers=3,
        compress_ratios=ratios + [4, 128] * 30,
        hidden_size=hidden,
        num_attention_heads=heads,
        o_groups=heads // 8,
        q_lora_rank=q_lora_rank,
        index_n_heads=64,
        n_routed_experts=experts,
        moe_intermediate_size=width,
    )


def configured(folder, config, **spec):
    (folder / "config.json").write_text(json.dumps(config))
    manifest = write_manifest(folder / "manifest.yaml", ".", **spec)
    return manifest, [f"model.architecture={config['model_type']}"]


def planned(folder, config, *overrides, gpu_gib=None):
    manifest, architecture = configured(folder, config)
    return plan_deployment(manifest, [*architecture, *overrides], gpu_gib)


def test_the_host_tier_is_divided_among_prefills_ranks(tmp_path):
    overrides = ["kvCache.hostMemory=64Gi", "prefill.parallelism.tp=4"]
    plan = planned(tmp_path, V41_FLASH, *overrides, gpu_gib=140)
    role = plan.roles["prefill"]
    assert 0.999 * 16 * GIB < role.cache_bytes(role.tier) <= 16 * GIB
    assert f"64.0 GiB for {role.tier.pages * 64:,} tokens and {role.tier.slots:,} snapshots" in report(plan)
    assert plan.roles["decode"].tier is None


def test_the_v41_example_is_sized(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(V41_FLASH))
    plan = plan_deployment(EXAMPLES / "deepseek-v4.1.yaml", [f"model.uri={tmp_path}"], None)
    text, role = report(plan), plan.roles["decode"]
    assert "cache per token    890 bytes" in text
    assert role.table_bytes == (384_006_168 + 384_016_682) * (256 + 8)
    routed = (40 * 384 + 3 * 128) * 3 * 2304 * 5120 * 17 // 32
    shared = 43 * 3 * 2304 * 5120 * 1025 // 1024
    assert plan.whole.weights["experts"] == routed + shared
    assert plan.whole.device_bytes / 4 < role.rank.device_bytes < 0.26 * plan.whole.device_bytes
    assert "one H200 of 140.0 GiB" in text
    assert "188.8 GiB of tables" in text
    assert "does not fit" not in text


@pytest.mark.parametrize(
    ("config", "per_token", "gib"),
    [
        (v4(43, [0, 0], 4096, 64, 1024, 256, 2048), "3,850", 146),  # Flash
        (v4(61, [128, 128], 7168, 128, 1536, 384, 3072), "5,511", 793),  # Pro
    ],
)
def test_v4_is_sized(tmp_path, config, per_token, gib):
    plan = planned(tmp_path, config, gpu_gib=140)
    assert f"cache per token    {per_token} bytes" in report(plan)
    assert plan.whole.device_bytes == pytest.approx(gib * GIB, rel=0.01)
    assert "warning: decode does not fit" in report(plan)
    assert "requests that fit  none" in report(plan)


@pytest.mark.parametrize("architecture", ["qwen2", "deepseek_v41"])
def test_weights_are_those_of_the_real_files(tmp_path, architecture):
    from safetensors.torch import load_file

    write_tiny(architecture, tmp_path, quantised=False)
    draft = ["speculative.draft=draft"] if (tmp_path / "draft").exists() else []
    config = json.loads((tmp_path / "config.json").read_text())
    settings = ["model.dtype=float32", "model.maxContext=2", "speculative.method=dspark", *draft]
    held = planned(tmp_path, config, *settings).whole.weights
    stored = sum(each.nbytes for file in tmp_path.rglob("*.safetensors") for each in load_file(file).values())
    assert held.total() == pytest.approx(stored, rel=0.03)  # a standalone draft packs its keys twice


def test_int8_matrices_take_8_and_a_half_bits(tmp_path):
    plain, rounded = (
        planned(tmp_path, tiny_config("llama"), *settings).whole.weights
        for settings in ([], ["model.quantization=int8"])
    )
    assert rounded == {"matrices": plain["matrices"] * 8.5 / 16, "other": plain["other"]}


def test_fp8_halves_the_cache_and_the_layers_matrices(tmp_path):
    config = tiny_config("llama", tie_word_embeddings=False)
    plain, rounded = (
        planned(tmp_path, config, *settings).whole
        for settings in ([], ["model.quantization=fp8", "kvCache.dtype=fp8"])
    )
    assert 2 * rounded.layout.page_bytes == plain.layout.page_bytes
    vocabulary = 2 * 2 * config["vocab_size"] * config["hidden_size"]
    assert 0.5 < (rounded.weights["matrices"] - vocabulary) / (plain.weights["matrices"] - vocabulary) < 0.54


def test_a_draft_with_a_reduced_vocabulary_is_sized(tmp_path):
    sizes = {"vocab_size": 49152, "hidden_size": 576, "num_hidden_layers": 30}
    draft = f"speculative={{method: dspark, draft: '{EXAMPLES / 'drafts/smollm2-135m'}'}}"
    alone, both = (planned(tmp_path, tiny_config("llama", **sizes), *each).whole for each in ([], [draft]))
    stored = (EXAMPLES / "drafts/smollm2-135m/model.safetensors").stat().st_size
    packed_twice, rotary = 2 * 2 * 576 * 576 * 2, 2048 * 64 * 4  # two layers' keys and values
    assert both.device_bytes - alone.device_bytes == pytest.approx(stored + packed_twice + rotary, rel=0.005)


# 128 KiB a token, and 15 GiB of weights.
DENSE = tiny_config(
    "llama",
    vocab_size=128_256,
    hidden_size=4096,
    intermediate_size=14_336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    head_dim=128,
    max_position_embeddings=2**17,
)


def selecting(name):
    return ["device=cuda", f"decode.podTemplate.spec.nodeSelector={{nvidia.com/gpu.product: {name}}}"]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (selecting("NVIDIA-H100-80GB-HBM3"), "53 of 8,192 tokens, or 3 of 131,072 tokens; at most 1,007"),
        (selecting("nvidia-l4"), "decode does not fit: .* 131,072 tokens take 31.0 GiB, but it has 19.8 GiB"),
        (
            selecting("NVIDIA-A100-SXM4-80GB-MIG-1g.10gb"),
            "GPU memory needed  34.5 GiB each; give --gpu-memory",
        ),
        (
            [*selecting("NVIDIA-H200"), "decode.kvCacheTokens=1000000"],
            "decode does not fit: .* 1,000,000 tokens",
        ),
        ([*selecting("NVIDIA-H200"), "decode.kvCacheTokens=16384"], "limits a request to 16,384 tokens"),
        (["decode.parallelism.tp=16"], "cache per token and rank +16,384 bytes"),
        (["prefill.parallelism.pp=4"], "cache per token and rank +32,768 bytes"),
        (["decode.resources.limits.memory=8Gi"], "decode does not fit: .* but it has 8.0 GiB"),
    ],
)
def test_hardware_comes_from_the_manifest(tmp_path, overrides, expected):
    assert re.search(expected, report(planned(tmp_path, DENSE, *overrides)))


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_the_kimi_example_selects_a_gpu_that_the_plan_knows(role):
    workers = load_manifest(EXAMPLES / "kimi-k3.yaml").spec.workers(role)
    assert workers.pod_template["spec"]["nodeSelector"] == {"nvidia.com/gpu.product": "NVIDIA-B300-SXM6-AC"}
    assert selected_gpu(workers) == ("B300", 268 * GIB)


def test_only_the_config_is_fetched(tmp_path, monkeypatch):
    manifest, _ = configured(tmp_path, tiny_config("llama"))
    fetched = []
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: fetched.append("everything"))
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda uri, name, revision: fetched.append(name) or tmp_path / name
    )
    result = CliRunner().invoke(app, ["plan", str(manifest), "--set", "model.uri=owner/model"])
    assert (result.exit_code, fetched) == (0, ["config.json"])
    assert "on this machine's CPUs" in result.stdout


@pytest.mark.parametrize(
    ("config", "arguments", "cause"),
    [
        ({}, ["--gpu-memory=0"], "--gpu-memory is in GiB"),
        ({}, ["--gpu-memory=nan"], "--gpu-memory is in GiB"),
        ({}, ["--gpu-memory=80", "--set=device=cpu"], "does not apply"),
        ({}, ["--set=decode.parallelism.pp=2"], r"\[decode-pp\]"),
        ({}, ["--set=decode.parallelism.tp=3"], "heads"),
        ({}, ["--set=model.architecture=qwen3"], "has model_type 'llama'"),
        ({}, ["--set=model.maxContext=4096"], "limit is 2048"),
        ({}, ["--set=model.uri=./absent"], "there is no folder"),
        ({"hidden_size": None}, [], "config.json is not supported: .*hidden_size"),
        ({"rope_scaling": {"factor": float("nan")}}, [], r"finite number.*rope_scaling\.factor"),
        ({"hidden_size": 2**24, "vocab_size": 2**24}, [], "one of over"),
    ],
)
def test_bad_input_is_explained(tmp_path, config, arguments, cause):
    manifest, _ = configured(tmp_path, tiny_config("llama", **config))
    with pytest.raises(UserError, match=cause):
        CliRunner().invoke(app, ["plan", str(manifest), *arguments], catch_exceptions=False)
