"""`pdserve plan` on the examples for one GPU, with the real models' shapes."""

import json
from pathlib import Path

import pytest

from benchmarks.gpu.shapes import real_config
from pdserve_cli.plan.report import report
from pdserve_cli.plan.sizes import plan_deployment

EXAMPLES = Path(__file__).parents[4] / "examples"


@pytest.mark.parametrize(
    ("name", "paged_layers", "row_bytes", "gigabytes"),
    [("gpt-oss-20b", 12, 8 * 64 * 2, 13.8), ("qwen3.5-35b", 10 + 1, 2 * 256 * 2, 36.5)],
)
def test_only_layers_of_full_attention_take_pages(tmp_path, name, paged_layers, row_bytes, gigabytes):
    (tmp_path / "config.json").write_text(json.dumps(real_config(name, draft=True)))
    plan = plan_deployment(EXAMPLES / f"{name}.yaml", [f"model.uri={tmp_path}"], 80)
    assert f"cache per token    {paged_layers * 2 * row_bytes:,} bytes" in report(plan)
    assert plan.whole.device_bytes == pytest.approx(gigabytes * 1e9, rel=0.02)
