"""From `pdserve init --tiny` to a chat, through real processes."""

import pytest
from typer.testing import CliRunner

from pdserve_cli.__main__ import app
from tests.support.deployment import Deployment


@pytest.mark.parametrize("architecture", ["deepseek_v4", "deepseek_v41"])
def test_a_tiny_checkpoint_serves_with_the_draft_inside_it(tmp_path, architecture):
    assert CliRunner().invoke(app, ["init", "--tiny", architecture, str(tmp_path)]).exit_code == 0
    with Deployment(tmp_path / "manifest.yaml", env={"PDSERVE_POISON_PAGES": "1"}) as deployment:
        replies = [
            deployment.client.chat.completions.create(
                model=deployment.model,
                messages=[{"role": "user", "content": "Hello"}],
                max_tokens=8,
                seed=3,
                logit_bias={"1": -100},
                logprobs=True,
            )
            for _ in range(2)
        ]
        assert replies[0].usage.completion_tokens == 8
        assert replies[0].choices == replies[1].choices
        metrics = deployment.metrics("decode")
        assert metrics["pdserve_spec_steps_total"] > 0
        assert metrics["pdserve_kv_transfer_bytes_total"] > 0
        deployment.wait_idle()
