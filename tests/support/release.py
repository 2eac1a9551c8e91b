"""Gets the last release's files from git."""

import io
import subprocess
import tarfile
from pathlib import Path

RELEASE = "cab77b4"


def extract_release(folder, *paths):
    root = Path(__file__).parents[2]
    archive = subprocess.run(["git", "-C", root, "archive", RELEASE, *paths], capture_output=True)
    assert not archive.returncode, (
        f"this test needs commit {RELEASE}; in a shallow clone, run `git fetch --unshallow`: {archive.stderr}"
    )
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder
