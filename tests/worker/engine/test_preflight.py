import sys

import pytest

from pdserve_tools.tiny import tiny_config
from pdserve_worker.engine.preflight import build_stages
from tests.support.workers import launch_for


@pytest.mark.parametrize("architecture", ["idefics3", "deepseek_v41"])
def test_a_model_with_a_tower_is_checked_without_triton(architecture, tmp_path, monkeypatch):
    """The tests' environment has Triton, but an install for CPUs does not."""
    for name in ["triton", *sys.modules]:
        if name == "triton" or name.startswith("pdserve_kernels.cuda"):
            monkeypatch.setitem(sys.modules, name, None)
    launch = launch_for(tmp_path, architecture=architecture)
    [(target, _)] = build_stages(launch, tiny_config(architecture, images=True), None)
    assert target.vision is not None
