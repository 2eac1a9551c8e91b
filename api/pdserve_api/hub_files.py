"""Downloads a commit's files by name into the hub client's cache, and shows the progress."""

import contextlib
import os
import shutil
import sys
import time
import uuid
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, tqdm

_THREADS = 8
_REDRAW_SECONDS = 0.2
_LOG_SECONDS = 10.0


def download_files(uri: str, commit: str, names: list[str]) -> Path:
    """Returns the commit's folder. Weights come last, so a folder that has them all has the rest too."""
    threads = ThreadPoolExecutor(_THREADS)
    try:
        files = list(threads.map(lambda n: hf_hub_download(uri, n, revision=commit, dry_run=True), names))
        if other := next((file for file in files if file.commit_hash != commit), None):
            raise ValueError(f"it has {other.filename} of commit {other.commit_hash}, not of {commit}")
        missing = {file.filename: file.file_size or 0 for file in files if not Path(file.local_path).exists()}
        with contextlib.closing(_Progress(uri, missing)) as progress:
            for weights in (False, True):
                chosen = [name for name in missing if name.endswith(".safetensors") == weights]
                running = {threads.submit(_download, uri, commit, name, progress) for name in chosen}
                while running:
                    progress.show()
                    ended, running = wait(running, _REDRAW_SECONDS, FIRST_EXCEPTION)
                    for download in ended:
                        download.result()
    finally:
        threads.shutdown(cancel_futures=True)
    return Path(files[0].local_path).parents[names[0].count("/")]


def record_revision(folder: Path, revision: str) -> None:
    """Notes the commit that a branch or tag stands for, where the client looks when it is offline."""
    ref = folder.parents[1] / "refs" / revision
    with contextlib.suppress(OSError):  # such as a read-only cache
        if revision != folder.name and not (ref.exists() and ref.read_text() == folder.name):
            ref.parent.mkdir(parents=True, exist_ok=True)
            (new := ref.with_name(f"{ref.name}.{uuid.uuid4().hex}.tmp")).write_text(folder.name)
            new.replace(ref)


class _Progress:
    """Shows one bar for all files on stderr: redrawn on a terminal, and as occasional lines in a log."""

    def __init__(self, uri: str, sizes: dict[str, int]) -> None:
        self.sizes = sizes
        self.received = dict.fromkeys(sizes, 0)
        self._uri = uri
        self._in_place = sys.stderr.isatty()
        self._started = self._due = time.monotonic()

    def show(self) -> None:
        if self._in_place:
            self._write("")
        elif time.monotonic() >= self._due:
            self._due = time.monotonic() + _LOG_SECONDS
            self._write("\n")

    def close(self) -> None:
        self._write("\n")

    def _write(self, end: str) -> None:
        if not self.sizes or are_progress_bars_disabled():
            return
        counts = sum(self.received.values()), sum(self.sizes.values()), time.monotonic() - self._started
        width = shutil.get_terminal_size().columns - 1 if self._in_place else None
        bar = tqdm.format_meter(*counts, width, self._uri, ascii=" #", unit="B", unit_scale=True)
        with contextlib.suppress(OSError):
            os.write(sys.stderr.fileno(), ("\r" * self._in_place + bar + end).encode(errors="replace"))


def _download(uri: str, commit: str, name: str, progress: _Progress) -> None:
    class Counter(tqdm):
        """Takes the place of the client's bar for this file."""

        def __init__(self, **options: Any) -> None:
            super().__init__(**options | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: int = 1) -> None:
            progress.received[name] += n

        # Without these two, a Xet download makes a second bar, and its bytes would count twice.
        def update_transfer(self, n: int = 1) -> None: ...

        def set_transfer_postfix_str(self, postfix: str, refresh: bool = False) -> None: ...

    hf_hub_download(uri, name, revision=commit, tqdm_class=Counter)
    progress.received[name] = progress.sizes[name]  # another process may have fetched it
