"""Downloads a commit's files by name, into the hub client's cache or into a folder."""

import contextlib
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.utils.tqdm import tqdm

from pdserve_api.checkpoint_files import Listing, OnBytes, has_hub_etag
from pdserve_api.downloads import THREADS, Progress, run_downloads


def download_files(uri: str, commit: str, names: list[str]) -> Path:
    """Returns the commit's folder. Weights come last, so a folder that has them all has the rest too."""
    with ThreadPoolExecutor(THREADS) as threads:
        files = list(threads.map(lambda n: hf_hub_download(uri, n, revision=commit, dry_run=True), names))
    for file in files:
        _require_commit(file.filename, file.commit_hash, commit)
    missing = {file.filename: file.file_size or 0 for file in files if not Path(file.local_path).exists()}

    def download(name: str) -> None:
        _download(uri, commit, name, None, progress.counter(name))
        progress.received[name] = missing[name]  # another process may have fetched it

    with contextlib.closing(Progress(uri, missing)) as progress:
        for weights in (False, True):
            run_downloads(download, [n for n in missing if n.endswith(".safetensors") == weights], progress)
    return Path(files[0].local_path).parents[names[0].count("/")]


def list_files(uri: str, commit: str, names: list[str]) -> Listing:
    with ThreadPoolExecutor(THREADS) as threads:
        found = threads.map(lambda name: get_hf_file_metadata(hf_hub_url(uri, name, revision=commit)), names)
        files = dict(zip(names, found, strict=True))
    for name, file in files.items():
        _require_commit(name, file.commit_hash, commit)
    return Listing(
        version=commit,
        sizes={name: file.size or 0 for name, file in files.items()},
        download=lambda name, folder, on_bytes: _download(uri, commit, name, folder, on_bytes),
        is_intact=lambda name, path: has_hub_etag(path, files[name].etag or ""),
    )


def record_revision(folder: Path, revision: str) -> None:
    """Notes the commit that a branch or tag stands for, where the client looks when it is offline."""
    ref = folder.parents[1] / "refs" / revision
    with contextlib.suppress(OSError):  # such as a read-only cache
        if revision != folder.name and not (ref.exists() and ref.read_text() == folder.name):
            ref.parent.mkdir(parents=True, exist_ok=True)
            (new := ref.with_name(f"{ref.name}.{uuid.uuid4().hex}.tmp")).write_text(folder.name)
            new.replace(ref)


def _require_commit(name: str, found: str | None, commit: str) -> None:
    if found != commit:
        raise ValueError(f"it has {name} of commit {found}, not of {commit}")


def _download(uri: str, commit: str, name: str, folder: Path | None, on_bytes: OnBytes) -> None:
    class Counter(tqdm):
        """Takes the place of the client's bar for this file."""

        def __init__(self, **options: Any) -> None:
            super().__init__(**options | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: int = 1) -> None:
            on_bytes(n)

        # Without these two, a Xet download makes a second bar, and its bytes would count twice.
        def update_transfer(self, n: int = 1) -> None: ...

        def set_transfer_postfix_str(self, postfix: str, refresh: bool = False) -> None: ...

    hf_hub_download(uri, name, revision=commit, local_dir=folder, tqdm_class=Counter)
