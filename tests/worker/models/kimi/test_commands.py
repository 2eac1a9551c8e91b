"""`plan` at the published model's sizes, and `init --tiny` through to a chat."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from pdserve_api import ManifestError
from pdserve_api.manifest import load_manifest
from pdserve_cli.__main__ import app
from pdserve_cli.plan.report import report
from pdserve_cli.plan.sizes import plan_deployment
from pdserve_tools.tiny import tiny_config
from pdserve_tools.tiny.families import standalone_draft_config
from tests.support.deployment import Deployment
from tests.worker.models.kimi.rig import delta_config

EXAMPLE = Path(__file__).parents[4] / "examples" / "kimi-k3.yaml"
MLA_LAYERS = [*range(4, 93, 4), 93]
K3 = tiny_config(
    "kimi_k3",
    vocab_size=163_840,
    hidden_size=7168,
    intermediate_size=33_792,
    max_position_embeddings=2**20,
    num_hidden_layers=93,
    attn_res_block_size=12,
    linear_attn_config=delta_config(
        kda_layers=sorted(set(range(1, 94)) - set(MLA_LAYERS)),
        full_attn_layers=MLA_LAYERS,
        num_heads=96,
        head_dim=128,
    ),
    num_attention_heads=96,
    q_lora_rank=1536,
    kv_lora_rank=512,
    qk_nope_head_dim=128,
    qk_rope_head_dim=64,
    v_head_dim=128,
    num_experts=896,
    num_experts_per_token=16,
    moe_intermediate_size=3072,
    routed_expert_hidden_size=3584,
)
DRAFT_SIZES = {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention"] * 5,
    "sliding_window": 2048,
    "num_attention_heads": 96,
    "num_key_value_heads": 16,
    "head_dim": 64,
    "intermediate_size": 14_336,
}


def test_the_example_is_sized(tmp_path):
    draft = standalone_draft_config(K3) | {"block_size": 8, "markov_rank": 256}
    draft["aux_hidden_state_layer_ids"] = [24, 48, 72, 88, 92]
    draft["transformer_layer_config"] |= DRAFT_SIZES
    for name, config in (("model", K3), ("draft", draft)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))
    overrides = [f"model.uri={tmp_path / 'model'}", f"speculative.draft={tmp_path / 'draft'}"]
    plan = plan_deployment(EXAMPLE, overrides, None)
    layout, text = plan.whole.layout, report(plan)

    def size(name, tokens=1):
        return sum(each.bytes_for(tokens) for each in layout.components if each.name == name)

    assert size("latents") == 27_648
    assert size("draft_keys") + size("draft_values") == 20_480
    assert "cache per token    48,128 bytes" in text
    assert size("delta_matrix") == 69 * 96 * 128 * 128 * 4
    assert size("delta_ring") == 69 * 96 * 32 * 400 * 2
    assert size("delta_inputs") == 69 * 96 * 20 * 384 * 2
    assert "cache per request  673.6 MiB" in text
    assert plan.roles["decode"].rank.layout.slot_bytes == pytest.approx(layout.slot_bytes / 8, rel=2e-4)
    routed, common = 92 * 896 * 3 * 3072 * 3584 * 17 // 32, (92 * 6144 + 33_792) * 3 * 7168 * 2
    assert plan.whole.weights["experts"] == routed + common
    assert "each on one B300" in text
    assert "warning" not in text


@pytest.mark.parametrize(
    ("overrides", "rule"),
    [
        (["speculative.attentionBackend=triton-mla"], "dspark-backend(.|\n)*sliding window"),
        (["speculative=null", "prefill.parallelism={tp: 4, cp: 2}"], "cp-family"),
        (["speculative={method: mtp}"], "mtp-family"),
    ],
)
def test_what_k3_cannot_do_is_refused_by_a_rule(overrides, rule):
    load_manifest(EXAMPLE, [])
    with pytest.raises(ManifestError, match=rule):
        load_manifest(EXAMPLE, overrides)


def test_a_tiny_checkpoint_serves_with_its_draft(tmp_path):
    assert CliRunner().invoke(app, ["init", "--tiny", "kimi_k3", str(tmp_path)]).exit_code == 0
    with Deployment(tmp_path / "manifest.yaml", env={"PDSERVE_POISON_PAGES": "1"}) as deployment:
        reply = deployment.client.chat.completions.create(
            model=deployment.model,
            messages=[{"role": "user", "content": "Hello"}],
            max_tokens=8,
            logit_bias={"1": -100},
        )
        assert reply.usage.completion_tokens == 8
        metrics = deployment.metrics("decode")
        assert metrics["pdserve_spec_steps_total"] > 0
        assert metrics["pdserve_kv_transfer_bytes_total"] > 0
        deployment.wait_idle()
