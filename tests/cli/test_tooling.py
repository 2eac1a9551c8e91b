"""The benchmark and CI's own checks."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu.__main__ import gpu_paths

ROOT = Path(__file__).parents[2]


def run_module(*arguments):
    return subprocess.run(
        [sys.executable, "-m", *map(str, arguments)], cwd=ROOT, capture_output=True, text=True
    )


@pytest.mark.slow
def test_the_benchmark_reports_each_variant(tiny_manifest, tmp_path):
    result = run_module(
        *("benchmarks", "--manifest", tiny_manifest, "--variants", "off+colocated", "ngram"),
        *("--acceptance", "--max-tokens=48", "--idle-seconds=0.1", "--output", tmp_path / "out.json"),
        "--set=model.dtype=float32",
    )
    assert result.returncode == 0, result.stderr
    off, ngram = json.loads((tmp_path / "out.json").read_text())["runs"]
    assert (list(off["memory"]), list(ngram["memory"])) == (["colocated-0"], ["prefill-0", "decode-0"])
    [bfloat16_file] = tiny_manifest.parent.glob("*/model.safetensors")
    held = off["memory"]["colocated-0"]["weights_mib"] * 2**20
    assert held == pytest.approx(2 * bfloat16_file.stat().st_size, rel=0.02)
    for name in ("greedy", "sampled"):
        assert off["workloads"][name]["tokens"] == ngram["workloads"][name]["tokens"] > 0
        assert "acceptance_length" not in off["workloads"][name]
    assert ngram["workloads"]["greedy"]["acceptance_length"] > 1
    assert "| Acceptance length" in result.stdout


@pytest.mark.parametrize(
    ("source", "passes"),
    [
        ("@pytest.mark.gpu\ndef test_it(): pytest.skip()", True),
        ("def test_it(): pytest.skip()", False),
        ("@pytest.mark.xfail\ndef test_it(): assert False", False),
        ("pytest.importorskip('absent')", False),
    ],
)
def test_ci_allows_only_gpu_tests_to_be_skipped(tmp_path, source, passes):
    (tmp_path / "test_sample.py").write_text(f"import pytest\ndef test_other(): pass\n{source}\n")
    result = run_module("pytest", "--disable-plugin-autoload", "-p", "scripts.forbid_skips", tmp_path)
    assert (result.returncode == 0) == passes, result.stdout
    assert ("may be skipped" in result.stdout) != passes


def test_the_gpu_run_takes_marked_tests_from_every_folder(tmp_path):
    sources = {
        "gpu/test_any.py": "@pytest.mark.gpu\ndef test_it(): pass",
        "kernels/test_mixed.py": 'ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(True, reason="")]',
        "operator/test_other.py": 'import kopf\nTEXT = "pytest.mark.gpu"',
    }
    for name, source in sources.items():
        (path := tmp_path / "tests" / name).parent.mkdir(parents=True)
        path.write_text(source)
    assert gpu_paths(tmp_path / "tests") == ["tests/gpu", "tests/kernels/test_mixed.py"]
