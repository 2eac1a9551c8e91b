"""Finds a checkpoint: a folder as it is, and a hub id or an S3 folder through a cache."""

import contextlib
import os
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, TypeVar

from pdserve_api.checkpoint_files import (
    LACKS_A_FILE,
    UNWANTED_FILES,
    WANTED_FILES,
    Listing,
    OnBytes,
    is_wanted,
)
from pdserve_api.downloads import Progress
from pdserve_api.errors import UserError
from pdserve_api.files import read_json as read_json
from pdserve_api.locations import (
    CHECKPOINTS_VARIABLE,
    FOLDER_STARTS,
    HubId,
    S3Folder,
    parse_url,
    remote_source,
)
from pdserve_api.store import Store

Result = TypeVar("Result")

_SILENCE_SECONDS = 30
_RETRY_SECONDS = (1, 4, 15)
_ABANDONED_SECONDS = 3600


def fetch_checkpoint(uri: str, revision: str | None = None) -> Path:
    """Returns the checkpoint's folder. For a hub id or a bucket, that folder belongs to one version."""
    if is_folder(uri):
        return Path(uri)
    source = remote_source(uri, revision)
    if filled := _in_model_cache(source):
        return filled
    if isinstance(source, S3Folder):
        return _from_bucket(source)
    _remove_abandoned_downloads(source.name)
    return _from_hub(lambda: _download(source.name, source.revision or "main"), *source)


def commit_of(uri: str, folder: Path) -> str | None:
    """Returns the version that `fetch_checkpoint` gave as `folder`, or None if `uri` is a folder."""
    return None if is_folder(uri) else folder.name


def at_commit(uri: str, commit: str) -> str:
    """Returns the address of one version, whatever revision `uri` names. A folder stays as it is."""
    if is_folder(uri):
        return uri
    source = remote_source(uri)
    return f"{'hf://' if isinstance(source, HubId) else ''}{source.name}@{commit}"


def needs_download(uri: str, revision: str | None = None) -> bool:
    """Tells whether the checkpoint is neither a folder nor wholly cached. It asks no server."""
    if is_folder(uri) or _in_model_cache(source := remote_source(uri, revision)):
        return False
    if isinstance(source, S3Folder):
        return _own_store(source).find(source.revision) is None
    return _complete_cached_folder(source.name, source.revision or "main") is None


def read_config(uri: str, revision: str | None = None) -> dict[str, Any]:
    if is_folder(uri):
        return read_json(Path(uri) / "config.json")
    if isinstance(source := remote_source(uri, revision), S3Folder):
        from pdserve_api.s3 import Bucket

        with tempfile.TemporaryDirectory() as folder:
            Bucket(source).download("config.json", Path(folder), lambda _: None)
            return read_json(Path(folder, "config.json"))
    from huggingface_hub import hf_hub_download

    path = _from_hub(lambda: hf_hub_download(source.name, "config.json", revision=source.revision), *source)
    return read_json(Path(path))


def list_checkpoint(source: HubId | S3Folder, only: Collection[str] = ()) -> Listing:
    """Asks a hub or a bucket for the files that a worker needs, or for those that it has of `only`."""
    if isinstance(source, S3Folder):
        from pdserve_api.s3 import Bucket

        return Bucket(source).listing(only)
    from pdserve_api.hub_files import list_files

    name, revision = source
    listing = _from_hub(lambda: list_files(name, *_commit_and_files(name, revision or "main", only)), *source)

    def download(file: str, folder: Path, on_bytes: OnBytes) -> None:
        _from_hub(lambda: listing.download(file, folder, on_bytes), name, revision)

    return listing._replace(download=download)


def is_folder(uri: str) -> bool:
    if parse_url(uri):
        return False
    if os.path.isdir(uri):  # noqa: PTH112 (pathlib raises for a long name)
        return True
    if uri.startswith(FOLDER_STARTS) or os.path.exists(uri):  # noqa: PTH110
        raise UserError(f"{uri} is not a folder; give a checkpoint's folder or a hub id")
    return False


def own_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pdserve" / "checkpoints"


def _in_model_cache(source: HubId | S3Folder) -> Path | None:
    """Returns None without a `model.cache`. With one, a worker never downloads."""
    if not (root := os.environ.get(CHECKPOINTS_VARIABLE)):
        return None
    if (folder := Store(Path(root), source.name).find(source.revision)) is None:
        raise UserError(
            f"model.cache lacks {source.name} at {source.revision or 'its default revision'}; "
            "delete the Job in status.cache.job, and a new one will fill it"
        )
    return folder


def _own_store(source: S3Folder) -> Store:
    return Store(own_cache(), source.name)


def _from_bucket(source: S3Folder) -> Path:
    """A bucket has only its present files. If they are not the pinned ones, a worker's fingerprint tells."""
    store = _own_store(source)
    if pinned := store.whole(source.revision):
        return pinned
    listing = list_checkpoint(source)
    shown = {} if store.whole(listing.version) else listing.sizes
    with contextlib.closing(Progress(source.name, shown)) as progress:
        return store.fill(listing, source.revision, progress)


def _download(uri: str, revision: str) -> Path:
    from huggingface_hub import errors

    from pdserve_api.hub_files import download_files, record_revision

    try:
        commit, names = _commit_and_files(uri, revision)
    except UserError:
        raise
    except Exception as error:  # the network's failures come as several libraries' exceptions
        folder = _complete_cached_folder(uri, revision)
        if folder is None or (isinstance(error, errors.RevisionNotFoundError) and folder.name != revision):
            raise
        return folder
    folder = download_files(uri, commit, names)
    record_revision(folder, revision)
    return folder


def _commit_and_files(uri: str, revision: str, only: Collection[str] = ()) -> tuple[str, list[str]]:
    """Asks only for the model's info, since some mirrors do not list a tree."""
    from huggingface_hub import model_info

    info = model_info(uri, revision=revision)
    if not info.sha or info.siblings is None:
        raise ValueError("its answer does not name the model's commit and files")
    names = [file.rfilename for file in info.siblings if is_wanted(file.rfilename, only)]
    if not only and "config.json" not in names:
        raise UserError(f"{uri} {LACKS_A_FILE}")
    return info.sha, names


def _complete_cached_folder(uri: str, revision: str) -> Path | None:
    from huggingface_hub import snapshot_download

    try:
        # The client notices missing files only if it began the download itself, from a tree listing.
        cached = snapshot_download(
            uri,
            revision=revision,
            allow_patterns=WANTED_FILES,
            ignore_patterns=UNWANTED_FILES,
            local_files_only=True,
        )
        index = (folder := Path(cached)) / "model.safetensors.index.json"
        weights = set(read_json(index)["weight_map"].values()) if index.exists() else {"model.safetensors"}
        return folder if all((folder / name).exists() for name in ("config.json", *weights)) else None
    except (OSError, UserError, KeyError, AttributeError, TypeError):  # not cached, or a damaged index
        return None


def _remove_abandoned_downloads(uri: str) -> None:
    """Removes the partial files of killed processes, which the client never resumes."""
    from huggingface_hub import constants

    blobs = Path(constants.HF_HUB_CACHE, f"models--{uri.replace('/', '--')}", "blobs")
    with contextlib.suppress(OSError, ValueError):  # such as a read-only cache
        for partial in blobs.glob("*.incomplete"):
            if time.time() - partial.stat().st_mtime > _ABANDONED_SECONDS:
                partial.unlink()


def _from_hub(call: Callable[[], Result], uri: str, revision: str | None) -> Result:
    """Calls the hub with a timeout and retries, which its client has for downloads but not for look-ups."""
    from huggingface_hub import get_session

    if _set_default_timeout not in (hooks := get_session().event_hooks["request"]):
        hooks.append(_set_default_timeout)
    with _hub_errors(uri, revision):
        for seconds in _RETRY_SECONDS:
            try:
                return call()
            except Exception as error:
                if _status(error) not in (429, 500, 502, 503, 504):
                    raise
            time.sleep(seconds)
        return call()


def _set_default_timeout(request: Any) -> None:
    limits = request.extensions.get("timeout", {})
    request.extensions["timeout"] = {phase: limit or _SILENCE_SECONDS for phase, limit in limits.items()}


def _status(error: BaseException | None) -> int | None:
    """Returns the HTTP status of the hub's answer that led to the error, if there was one."""
    while error is not None and getattr(error, "response", None) is None:
        error = error.__cause__
    return getattr(getattr(error, "response", None), "status_code", None)


@contextlib.contextmanager
def _hub_errors(uri: str, revision: str | None) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except UserError:
        raise
    except errors.GatedRepoError:
        raise UserError(f"{uri} is gated: accept its terms on the hub, and set HF_TOKEN") from None
    except errors.RepositoryNotFoundError:
        raise UserError(f"{uri} is neither a folder nor on the hub; if it is private, set HF_TOKEN") from None
    except errors.RevisionNotFoundError:
        raise UserError(f"{uri} has no revision {revision}") from None
    except errors.RemoteEntryNotFoundError:
        raise UserError(f"{uri} {LACKS_A_FILE}") from None
    except Exception as error:  # the network's failures come as several libraries' exceptions
        if _status(error) == 401:
            raise UserError(
                f"the hub refused the token for {uri}: check HF_TOKEN or model.secretRef"
            ) from None
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(f"{uri} is not a folder, and cannot be fetched from the hub: {reason}") from None
