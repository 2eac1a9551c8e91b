"""Tells hub ids, buckets and folders apart, in each way that users write the place of a model or a draft."""

import re
from typing import NamedTuple
from urllib.parse import unquote

from pdserve_api.errors import UserError

# In the pods of a deployment with a `model.cache`, these name its two folders.
CHECKPOINTS_VARIABLE = "PDSERVE_CACHED_CHECKPOINTS"
KERNELS_VARIABLE = "PDSERVE_CACHED_KERNELS"

FOLDER_STARTS = ("/", ".", "~")
ID_FIX = "write a hub id as owner/name or hf://owner/name@revision, and start a folder with ./ or /"

_SCHEME = re.compile(r"([a-z][a-z0-9+.-]{0,31})://", re.IGNORECASE)
_HUB_SITE = re.compile(r"https?://(?:www\.)?(?:huggingface|hf)\.co(?:/|$)", re.IGNORECASE)
_PART = r"\w(?:[\w.-]{0,94}\w)?"
_ID = re.compile(rf"(?!.*(?:--|\.\.|\.git$))(?:{_PART}/)?{_PART}", re.ASCII)
_SHORT_PATH = re.compile(r"(?P<id>[^@:]+?)/?(?:[@:](?P<revision>[^\s@:]+))?")
_SITE_PATH = re.compile(
    r"(?P<id>[^/]+(?:/[^/]+)??)(?:\.git)?(?:/tree/(?P<revision>refs/\w+/[^/\s]+|[^/\s]+))?/?"
)
_S3_PATH = re.compile(
    r"(?P<bucket>[a-z0-9][a-z0-9._-]{1,253}[a-z0-9])(?:/(?P<prefix>[^?#]*?))??/*(?:@(?P<version>[0-9a-f]{40}))?"
)
_NOT_MODELS = ("datasets/", "spaces/", "collections/")
_ON_A_VOLUME = "set model.volume and give its folder there; locally, give a folder"
_FIXES = {
    "file": "leave out file://, and give the folder's path",
    "oci": f"mount the image as a volume: {_ON_A_VOLUME}",
    "pvc": "set model.volume to {persistentVolumeClaim: {claimName: CLAIM}}, and give the folder on it",
    "https": "give a hub id, with HF_ENDPOINT set for a mirror, or download the files and give their folder",
}
_FIXES["http"] = _FIXES["https"]


class HubId(NamedTuple):
    name: str
    revision: str | None = None


class S3Folder(NamedTuple):
    bucket: str
    prefix: str
    revision: str | None = None  # a digest of its listing, from a pin

    @property
    def name(self) -> str:
        return f"s3://{self.bucket}/{self.prefix}".rstrip("/")

    def key(self, file: str) -> str:
        return f"{self.prefix}/{file}" if self.prefix else file


class LocationError(UserError):
    """Refuses a location. It shows no more of a URL than the scheme, since the rest may hold a password."""

    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(problem, fix)
        self.problem, self.fix = problem, fix

    def __str__(self) -> str:
        return f"{self.problem}; {self.fix}"


def parse_url(location: str) -> HubId | S3Folder | None:
    """Returns what a URL names on the hub or in a bucket, or None if it is no URL. Others are refused."""
    if (found := _SCHEME.match(location)) is None:
        return None
    if site := _HUB_SITE.match(location):
        path = re.split(r"[?#]", location[site.end() :])[0]
        parts = _SITE_PATH.fullmatch(path.rstrip("/").removesuffix(".git"))
    elif (scheme := found[1].lower()) == "hf":
        parts = _SHORT_PATH.fullmatch(location[found.end() :])
    elif scheme == "s3":
        return _s3_folder(location[found.end() :])
    else:
        fix = _FIXES.get(scheme, f"copy or mount the checkpoint to a volume, {_ON_A_VOLUME}")
        raise LocationError(f"pdserve cannot fetch from this {scheme}:// address", fix)
    if parts is None or not _ID.fullmatch(parts["id"]) or parts["id"].startswith(_NOT_MODELS):
        raise LocationError(
            "this hub address does not name a whole model",
            "write hf://owner/name, hf://owner/name@revision or https://huggingface.co/owner/name/tree/revision",
        )
    return HubId(parts["id"], unquote(parts["revision"]) if parts["revision"] else None)


def remote_source(location: str, revision: str | None = None) -> HubId | S3Folder:
    """Returns what a location that is no folder names, with `revision` or the one in its URL."""
    found = parse_url(location) or HubId(location)
    if isinstance(found, S3Folder):
        if revision:
            raise LocationError("a bucket has no revisions", "leave it out, and give each version a prefix")
        return found
    if not _ID.fullmatch(found.name):
        raise LocationError(f"{location} is neither a folder nor a hub id", ID_FIX)
    if revision and found.revision not in (None, revision):
        raise LocationError(
            f"the address has revision {found.revision!r}, and {revision!r} is given too", "keep one of them"
        )
    return HubId(found.name, found.revision or revision)


def with_revision(location: str, revision: str) -> str:
    """Returns the address of one revision of a hub model."""
    if location.startswith(FOLDER_STARTS):
        raise LocationError("a folder has no revisions", "remove revision")
    if re.search(r"[\s@:]", revision):
        raise LocationError(f"{revision!r} is no branch, tag or commit", "write it without spaces, @ and :")
    return f"hf://{remote_source(location, revision).name}@{revision}"


def may_be_on_hub(location: str) -> bool:
    return bool(_SCHEME.match(location) or _ID.fullmatch(location))


def plain_name(location: str) -> str:
    """Returns a hub URL's id, and any other location as it is."""
    return (parse_url(location) or HubId(location)).name


def _s3_folder(path: str) -> S3Folder:
    if (parts := _S3_PATH.fullmatch(path)) is None or path.endswith((".safetensors", ".json")):
        raise LocationError(
            "this s3:// address does not name a folder in a bucket",
            "write s3://bucket/prefix, and give credentials and an endpoint in model.s3 or AWS variables",
        )
    return S3Folder(parts["bucket"], parts["prefix"] or "", parts["version"])
