"""What `make setup` installs on each kind of machine. The driver, nvidia-smi and pip are stand-ins."""

import os
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CPU_BUILD, CUDA_BUILD = "mooncake-transfer-engine-non-cuda", "mooncake-transfer-engine-cuda13"
# It logs its arguments, and makes and removes the files by which set-up knows what is installed.
PIP = f"""
import pathlib, shutil, sys
site, arguments = pathlib.Path(__file__).parent, sys.argv[1:]
with (site / "pip.log").open("a") as log:
    print(*arguments, file=log)
wanted = arguments[-1]
if arguments[0] == "uninstall":
    for name in arguments[2:]:
        shutil.rmtree(site / (name if name == "torch" else name + ".dist-info"))
elif wanted.startswith("torch"):
    (site / "torch").mkdir()
    (site / "torch/__init__.py").touch()
    (site / "torch/version.py").write_text("cuda = '13.0'" if "!=" in wanted else "cuda = None")
elif wanted.startswith(".["):
    name = {CUDA_BUILD!r} if "worker-cuda" in wanted else {CPU_BUILD!r}
    (site / (name + ".dist-info")).mkdir(exist_ok=True)
    (site / (name + ".dist-info/METADATA")).write_text("Name: " + name)
"""


class Machine:
    def __init__(self, folder):
        self.folder = folder
        venv.create(folder / "venv", symlinks=True)
        self.site = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder / "venv")}))
        (self.site / "pip.py").write_text(PIP)
        (self.site / "mooncake").mkdir()
        (self.site / "mooncake/engine.py").touch()
        self.set_driver(None)

    def set_driver(self, cuda):
        (self.folder / "nvidia-smi").write_text(f"#!/bin/sh\nexit {0 if cuda else 9}\n")
        (self.folder / "nvidia-smi").chmod(0o755)
        (library := self.folder / "libcuda.so.1").write_text("not a library")
        if cuda:
            source = f"int cuDriverGetVersion(int *version) {{ *version = {cuda}000; return 0; }}"
            subprocess.run(["cc", "-shared", "-xc", "-", "-o", library], input=source, text=True, check=True)

    def make(self, target="setup"):
        """Returns what it printed. pip's log is of this run alone."""
        (self.site / "pip.log").write_text("")
        environment = {"PATH": f"{self.folder}:{os.environ['PATH']}", "LD_LIBRARY_PATH": str(self.folder)}
        command = ["make", target, f"VENV={self.folder / 'venv'}", f"PYTHON={self.folder}/venv/bin/python"]
        result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout + result.stderr

    @property
    def installed(self):
        torch = (self.site / "torch/version.py").read_text().removeprefix("cuda = ").strip("'")
        return torch, [path.stem for path in self.site.glob("*.dist-info")]


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.mark.parametrize("target", ["setup", "setup-dev"])
def test_the_builds_follow_the_machine(machine, target):
    machine.make(target)
    assert machine.installed == ("None", [CPU_BUILD])
    machine.set_driver(13)
    machine.make(target)
    assert machine.installed == ("13.0", [CUDA_BUILD])
    machine.make(target)
    assert not (machine.site / "pip.log").read_text()
    machine.set_driver(None)
    machine.make(target)
    assert machine.installed == ("13.0", [CPU_BUILD])


def test_both_builds_at_once_are_replaced_by_a_whole_one(machine):
    machine.set_driver(13)
    machine.make()
    stray = shutil.copytree(machine.site / f"{CUDA_BUILD}.dist-info", machine.site / f"{CPU_BUILD}.dist-info")
    (stray / "METADATA").write_text(f"Name: {CPU_BUILD}")
    machine.make()
    assert f"uninstall --yes {CUDA_BUILD} {CPU_BUILD}" in (machine.site / "pip.log").read_text()
    assert machine.installed == ("13.0", [CUDA_BUILD])


def test_a_driver_that_is_too_old_is_named(machine):
    machine.set_driver(12)
    assert "the driver runs CUDA 12" in machine.make()
    assert machine.installed == ("13.0", [CPU_BUILD])
