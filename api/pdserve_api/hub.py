"""Finds a checkpoint: a folder as it is, or a Hugging Face hub id through the local cache."""

import contextlib
import json
import os
import time
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from pdserve_api.errors import UserError
from pdserve_api.families import DEEPSEEK_V4_ENCODER
from pdserve_api.files import read_bytes
from pdserve_api.locations import FOLDER_STARTS, hub_id, parse_url

# A repository often holds the same weights in further formats, most of them in subfolders.
_WANTED_FILES = ["*.json", "*.jinja", "*.safetensors", "tiktoken.model"]
_UNWANTED_FILES = ["*/*", "consolidated*"]
_WANTED_IN_SUBFOLDERS = ["additional_chat_templates/*.jinja", DEEPSEEK_V4_ENCODER]
_LACKS_A_FILE = "lacks a file: a checkpoint needs config.json and safetensors"
_SILENCE_SECONDS = 30
_RETRY_SECONDS = (1, 4, 15)
_ABANDONED_SECONDS = 3600


def fetch_checkpoint(uri: str, revision: str | None = None) -> Path:
    """Returns the checkpoint's folder. For a hub id that folder belongs to one commit."""
    if _is_folder(uri):
        return Path(uri)
    uri, revision = hub_id(uri, revision)
    _remove_abandoned_downloads(uri)
    return _from_hub(lambda: _download(uri, revision or "main"), uri, revision)


def commit_of(uri: str, folder: Path) -> str | None:
    """Returns the hub commit that `fetch_checkpoint` gave as `folder`, or None if `uri` is a folder."""
    return None if _is_folder(uri) else folder.name


def at_commit(uri: str, commit: str) -> str:
    """Returns the address of a hub model's commit, whatever revision `uri` names. A folder stays as it is."""
    return uri if _is_folder(uri) else f"hf://{hub_id(uri).name}@{commit}"


def needs_download(uri: str, revision: str | None = None) -> bool:
    """Tells whether the checkpoint is neither a folder nor wholly cached. It does not ask the hub."""
    if _is_folder(uri):
        return False
    uri, revision = hub_id(uri, revision)
    return _complete_cached_folder(uri, revision or "main") is None


def read_config(uri: str, revision: str | None = None) -> dict[str, Any]:
    if _is_folder(uri):
        return read_json(Path(uri) / "config.json")
    from huggingface_hub import hf_hub_download

    uri, revision = hub_id(uri, revision)
    path = _from_hub(lambda: Path(hf_hub_download(uri, "config.json", revision=revision)), uri, revision)
    return read_json(path)


def read_json(path: Path) -> dict[str, Any]:
    """Reads one of a checkpoint's JSON files, with or without a byte-order mark."""
    try:
        content = json.loads(read_bytes(path))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object")
    return content


def _is_folder(uri: str) -> bool:
    if parse_url(uri):
        return False
    if os.path.isdir(uri):  # noqa: PTH112 (pathlib raises for a long name)
        return True
    if uri.startswith(FOLDER_STARTS) or os.path.exists(uri):  # noqa: PTH110
        raise UserError(f"{uri} is not a folder; give a checkpoint's folder or a hub id")
    return False


def _download(uri: str, revision: str) -> Path:
    """Asks only for the model's info and for single files, since some mirrors do not list a tree."""
    from huggingface_hub import errors, model_info

    from pdserve_api.hub_files import download_files, record_revision

    try:
        info = model_info(uri, revision=revision)
    except Exception as error:  # the network's failures come as several libraries' exceptions
        folder = _complete_cached_folder(uri, revision)
        if folder is None or (isinstance(error, errors.RevisionNotFoundError) and folder.name != revision):
            raise
        return folder
    if not info.sha or info.siblings is None:
        raise ValueError("its answer does not name the model's commit and files")
    names = [file.rfilename for file in info.siblings if _is_wanted(file.rfilename)]
    if "config.json" not in names:
        raise UserError(f"{uri} {_LACKS_A_FILE}")
    folder = download_files(uri, info.sha, names)
    record_revision(folder, revision)
    return folder


def _is_wanted(name: str) -> bool:
    def matches(patterns: list[str]) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in patterns)

    return matches(_WANTED_IN_SUBFOLDERS) or (matches(_WANTED_FILES) and not matches(_UNWANTED_FILES))


def _complete_cached_folder(uri: str, revision: str) -> Path | None:
    from huggingface_hub import snapshot_download

    try:
        # The client notices missing files only if it began the download itself, from a tree listing.
        cached = snapshot_download(
            uri,
            revision=revision,
            allow_patterns=_WANTED_FILES,
            ignore_patterns=_UNWANTED_FILES,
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


def _from_hub(call: Callable[[], Path], uri: str, revision: str | None) -> Path:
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
        raise UserError(f"{uri} {_LACKS_A_FILE}") from None
    except Exception as error:  # the network's failures come as several libraries' exceptions
        if _status(error) == 401:
            raise UserError(
                f"the hub refused the token for {uri}: check HF_TOKEN or model.secretRef"
            ) from None
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(f"{uri} is not a folder, and cannot be fetched from the hub: {reason}") from None
