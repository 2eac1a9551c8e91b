"""The GLM example's own layout, as real processes on a tiny NVFP4 checkpoint."""

import pytest
import yaml

from pdserve_tools.tiny import write_tiny
from tests.cli.test_plan import EXAMPLES
from tests.support.deployment import Deployment
from tests.support.workers import colocated, random_prompt


@pytest.mark.slow
async def test_the_example_serves_what_one_plain_rank_does(tmp_path):
    # Ranks add in another order, so the prompt must not bring two experts within a rounding of each other.
    folder, prompt = write_tiny("glm_moe_dsa", tmp_path / "model"), random_prompt(40, seed=1)
    manifest = yaml.safe_load((EXAMPLES / "glm-5.2.yaml").read_text())
    spec = manifest["spec"]
    spec["model"] |= {"uri": str(folder), "maxContext": 128, "dtype": "float32"}
    spec |= {"device": "cpu", "kvCache": {"rounding": False}}
    for role in ("prefill", "decode"):
        spec[role] |= {"resources": {}, "maxBatchTokens": 16}
    (tmp_path / "manifest.yaml").write_text(yaml.safe_dump(manifest))

    async with colocated(folder, architecture="glm_moe_dsa", dtype="float32", cache_rounding=False) as pair:
        expected = await pair.generate(prompt, 8, temperature=0, logit_bias={1: -100})
    with Deployment(tmp_path / "manifest.yaml", env={"PDSERVE_POISON_PAGES": "1"}) as deployment:
        reply = deployment.client.completions.create(
            model=deployment.model,
            prompt=prompt,
            max_tokens=8,
            temperature=0,
            logit_bias={"1": -100},
            extra_body={"return_token_ids": True},
        )
        assert reply.choices[0].token_ids == expected.tokens
        metrics = deployment.metrics("decode")
        assert metrics["pdserve_spec_steps_total"] > 0
        assert metrics["pdserve_kv_transfer_bytes_total"] > 0
