"""`python -m tests.gpu [pytest arguments]` runs the tests that need a GPU, side by side on one card.

It fails without a GPU, and if a test is skipped.
"""

import os
import re
import sys
import time
from pathlib import Path

import pytest
import torch

TIMEOUT_SECONDS = 450  # for one test
_MARKED = re.compile(r'^[^"\n]*\bmark\.gpu\b', re.MULTILINE)  # and not within a string


class Progress:
    """Prints figures and failures as they come, so that a run that is cut short still shows them."""

    def __init__(self):
        self.skipped = []
        self._started = time.monotonic()
        self._memory = []  # the card's bytes in use, the test's own, and its name

    def pytest_sessionstart(self, session):
        self._write = session.config.pluginmanager.get_plugin("terminalreporter").write_line

    def pytest_collectreport(self, report):
        if report.skipped:
            self.skipped.append(report.nodeid)

    def pytest_runtest_logreport(self, report):
        if report.skipped:
            self.skipped.append(report.nodeid)
        heading = f"\n[{time.monotonic() - self._started:.0f} s] {report.nodeid} {report.outcome}"
        if report.failed:
            self._write(f"{heading}\n{report.capstdout[-4000:]}\n{report.longreprtext[-2000:]}")
        elif report.when == "call" and report.capstdout:
            self._write(f"{heading}\n{report.capstdout.rstrip()}")
        if "own_bytes" in (noted := dict(report.user_properties)):
            self._memory.append((noted["card_bytes"], noted["own_bytes"], report.nodeid))

    def pytest_terminal_summary(self):
        if self._memory:
            self._write(
                f"Up to {max(self._memory)[0] / 2**30:.0f} GiB of the card were in use as tests ended."
            )
        for _, own, name in sorted(self._memory, key=lambda each: -each[1])[:3]:
            self._write(f"{own / 2**30:.1f} GiB in {name}")
        for name in dict.fromkeys(self.skipped):
            self._write(f"FAILED, since no GPU test may be skipped: {name}")


def gpu_paths(tests=Path(__file__).parents[1]):
    """This folder, and the other files that use the marker. The rest may import what a GPU host lacks."""
    others = (path for path in sorted(tests.rglob("test_*.py")) if path.parent != tests / "gpu")
    marked = (path for path in others if _MARKED.search(path.read_text()))
    return [path.relative_to(tests.parent).as_posix() for path in (tests / "gpu", *marked)]


def main(arguments):
    # The other cores are for the servers that tests start.
    processes = max(2, min(12, len(os.sched_getaffinity(0)) * 3 // 4))
    options = ["-m", "gpu", f"--override-ini=testpaths={' '.join(gpu_paths())}"]
    options += ["-q", "--tb=short", "--durations=12"]
    options += [f"--numprocesses={processes}", "--dist=loadgroup", f"--timeout={TIMEOUT_SECONDS}"]
    code = pytest.main([*options, *arguments], plugins=[progress := Progress()])
    return code or int(bool(progress.skipped))


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit(f"These tests need a GPU, and torch {torch.__version__} finds none.")
    sys.exit(main(sys.argv[1:]))
