"""Pastes a manual's commands into a shell, in a folder that has only the release's examples."""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from typing import NamedTuple

from tests.support.deployment import PDSERVE, Deployment

_PACKAGES = ("api", "cli", "kernels", "router", "worker")
_SERVES = re.compile(r"pdserve up (.*)|make run(?: MANIFEST=(\S+))?$")


class Block(NamedTuple):
    page: str
    language: str
    text: str

    @property
    def commands(self):
        """One at a time, and without comments."""
        lines = (re.sub(r"\s+# .*", "", line).strip() for line in self.text.replace("\\\n", "").splitlines())
        return [each.removeprefix(".venv/bin/") for line in lines for each in line.split(" && ")]


def read_blocks(release):
    pages = [release / "README.md", *sorted(release.glob("docs/*.md")), *release.glob("examples/**/*.md")]
    return [
        Block(str(page.relative_to(release)), language, text)
        for page in pages
        for language, text in re.findall(r"```(\w+)\n(.*?) *```", page.read_text(), re.DOTALL)
    ]


class Session(contextlib.AbstractContextManager):
    """`pdserve` is this tree's. What a command starts serves until the next start, on a free port."""

    def __init__(self, release, folder):
        self.folder, self.deployment = folder, None
        self._release, self._serving = release, contextlib.ExitStack()
        shutil.copytree(release / "examples", folder / "examples")

    def __exit__(self, *failure):
        return self._serving.__exit__(*failure)

    def run(self, command, *, stdin=""):
        """Returns the standard output."""
        if serves := _SERVES.match(command):
            manifest, *options = shlex.split(serves[1] or serves[2] or "examples/smollm2.yaml")
            assert set(options[::2]) <= {"--set"}
            self._serving.close()
            self.deployment = self._serving.enter_context(
                Deployment(manifest, *options[1::2], cwd=self.folder)
            )
            return self.deployment.output
        script = f'pdserve() {{ {shlex.join(PDSERVE)} "$@"; }}\n{self._aimed(command)}'
        return self._output(["sh", "-ec", script], stdin=stdin)

    def python(self, source):
        return self._output([sys.executable, "-c", self._aimed(source)])

    def released(self, *arguments):
        """Runs the release's own Python. Its kernels in torch need no build."""
        path = os.pathsep.join(str(self._release / each) for each in _PACKAGES)
        environment = os.environ | {"PYTHONPATH": path, "PDSERVE_KERNELS": "reference"}
        return self._output([sys.executable, "-P", *arguments], environment=environment)

    def _aimed(self, text):
        return re.sub(r"http://127\.0\.0\.1:8000|\bURL\b", lambda _: self.deployment.url, text)

    def _output(self, command, *, stdin="", environment=None):
        done = subprocess.run(
            command, cwd=self.folder, env=environment, input=stdin, capture_output=True, text=True
        )
        assert done.returncode == 0 and "Traceback" not in done.stderr, (
            f"{command}\n{done.stdout}{done.stderr}"
        )
        return done.stdout
