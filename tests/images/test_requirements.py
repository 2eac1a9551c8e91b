"""The CUDA image's Python packages resolve, and agree on CUDA. uv reads only their metadata."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
PYPROJECT = ROOT / "pyproject.toml"
(CUDA_TORCH,) = re.findall(r"ARG CUDA_TORCH=(\S+)", (ROOT / "Dockerfile.worker").read_text())


def requirements(extra):
    listed = tomllib.loads(PYPROJECT.read_text())["project"]["optional-dependencies"][extra]
    return {requirement.name: requirement.specifier for requirement in map(Requirement, listed)}


def test_the_cuda_extra_has_all_that_the_worker_extra_has():
    cpu, cuda = requirements("worker"), requirements("worker-cuda")
    assert {name for name in cpu if cpu[name] != cuda.get(name)} <= {
        "mooncake-transfer-engine-non-cuda",
        "torch",
    }


def test_a_checkout_gets_the_cuda_images_torch():
    assert f"\ncuda_version={CUDA_TORCH} " in (ROOT / "scripts/install-torch.sh").read_text()


@pytest.mark.parametrize(("torch", "triton"), [("torch", "3.7."), (f"torch=={CUDA_TORCH}", "3.6.")])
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
