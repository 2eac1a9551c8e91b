"""The package as users get it: built from a copy of the sources, and installed somewhere else."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import psutil
import pytest

from tests.support.deployment import Deployment
from tests.support.slow import slow

ROOT = Path(__file__).parents[2]
FOLDERS = ["api", "cli", "kernels", "router", "tools", "worker"]
FILES = ["LICENSE", "MANIFEST.in", "README.md", "pyproject.toml", "setup.py"]


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def copy_sources(folder):
    for name in FOLDERS:
        shutil.copytree(
            ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.so", "*.egg-info", "*.pyc")
        )
    for name in FILES:
        shutil.copy(ROOT / name, folder)
    return folder


def wheel(sources):
    """By way of the source archive. The optimiser would take most of the test's time."""
    unoptimised = """CC=sh -c 'exec cc "$@" -O0' cc"""
    run("env", unoptimised, sys.executable, "-m", "build", "--no-isolation", cwd=sources)
    (path,) = sources.glob("dist/*.whl")
    return str(path)


def git_url(sources):
    shutil.copy(ROOT / ".gitignore", sources)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false")
    for arguments in (["init"], ["add", "."], [*author, "commit", "-m", "Add the sources"]):
        run("git", *arguments, cwd=sources)
    return f"git+{sources.as_uri()}"


def environment_with_our_dependencies(prefix):
    """Python reads no .pth files in a folder that a .pth file adds, so an editable install stays out."""
    venv.create(prefix, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(prefix)}))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    if (unpacked_libraries := Path(sys.prefix) / "lib" / "pdserve").exists():
        (prefix / "lib" / "pdserve").symlink_to(unpacked_libraries)
    return prefix / "bin" / "python"


@pytest.mark.parametrize("package", [wheel, slow(git_url)])
def test_an_installed_copy_serves_with_the_native_kernels(package, tiny_manifest, tmp_path, monkeypatch):
    for variable in ("PYTHONPATH", "PDSERVE_KERNELS"):
        monkeypatch.delenv(variable, raising=False)
    sources, prefix = copy_sources(tmp_path / "sources"), tmp_path / "environment"
    python = environment_with_our_dependencies(prefix)
    offline = ("--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--ignore-installed")
    run(python, "-m", "pip", "install", *offline, package(sources), cwd=tmp_path)
    shutil.rmtree(sources)

    for folder in FOLDERS:
        origin = run(
            python, "-c", f"import pdserve_{folder} as package; print(package.__file__)", cwd=tmp_path
        )
        assert Path(origin).is_relative_to(prefix)
    with Deployment(tiny_manifest, command=[prefix / "bin" / "pdserve"], cwd=tmp_path) as deployment:
        answer = deployment.client.completions.create(
            model=deployment.model, prompt="Hello", max_tokens=4, logit_bias={"70": 100}
        )
        assert answer.usage.completion_tokens == 4
        assert deployment.output.count("native kernels") == 2
        for worker in deployment.workers():
            maps = psutil.Process(worker["pid"]).memory_maps()
            (kernels,) = (Path(mapped.path) for mapped in maps if "pdserve_kernels" in mapped.path)
            assert kernels.is_relative_to(prefix)
