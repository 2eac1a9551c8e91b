"""The CUDA image's Python packages resolve, and agree on CUDA. uv reads only their metadata."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

PYPROJECT = Path(__file__).parents[2] / "pyproject.toml"


def requirements(extra):
    listed = tomllib.loads(PYPROJECT.read_text())["project"]["optional-dependencies"][extra]
    return {requirement.name: requirement.specifier for requirement in map(Requirement, listed)}


def test_the_cuda_extra_has_all_that_the_worker_extra_has():
    cpu, cuda = requirements("worker"), requirements("worker-cuda")
    assert {name for name in cpu if cpu[name] != cuda.get(name)} <= {
        "mooncake-transfer-engine-non-cuda",
        "torch",
    }


@pytest.mark.parametrize(("torch", "triton"), [("torch", "3.7."), ("torch<2.12", "3.6.")])
def test_the_cuda_extras_resolve_to_one_cuda_version(tmp_path, torch, triton):
    (tmp_path / "constraints.txt").write_text(torch)
    options = ["--system-certs", "--quiet", "--no-header", "--no-annotate", f"--cache-dir={tmp_path}"]
    debian_12 = ["--python-version=3.11", "--python-platform=x86_64-manylinux_2_36", "--only-binary=:all:"]
    extras = ["--extra=worker-cuda", "--extra=nixl", f"--constraints={tmp_path / 'constraints.txt'}"]
    resolved = subprocess.check_output(
        [sys.executable, "-m", "uv", "pip", "compile", PYPROJECT, *options, *debian_12, *extras], text=True
    )
    versions = dict(line.split("==") for line in resolved.split())
    assert versions["triton"].startswith(triton)
    assert versions["nvidia-cuda-runtime"].startswith("13.")
    assert [name for name in versions if name.startswith("mooncake")] == ["mooncake-transfer-engine-cuda13"]
    assert "nixl-cu13" in versions
    assert not [name for name in versions if name.startswith("nvidia") and name.endswith("cu12")]
