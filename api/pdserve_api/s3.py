"""Lists and downloads a checkpoint in an S3 bucket. boto3 finds the credentials and the endpoint."""

import contextlib
import hashlib
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError
from s3transfer.exceptions import RetriesExceededError, S3DownloadFailedError

from pdserve_api.checkpoint_files import LACKS_A_FILE, Listing, OnBytes, is_wanted, s3_etag
from pdserve_api.errors import UserError
from pdserve_api.locations import S3Folder

_CONFIG = Config(connect_timeout=10, read_timeout=60, max_pool_connections=96, retries={"mode": "standard"})
_MAX_OBJECTS = 100_000
_MD5_ETAG = re.compile(r"[0-9a-f]{32}(?:-([1-9]\d{0,4}))?")
_DIRECTORY_BUCKET = "--x-s3"  # S3 reserves this ending for them
_CREDENTIALS = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or on a cluster model.s3.secretName"


class Bucket:
    """Reads the objects under one prefix."""

    def __init__(self, folder: S3Folder) -> None:
        self._folder = folder
        self._etags: dict[str, str] = {}
        with self._errors():
            self._client = boto3.Session().client("s3", config=_CONFIG)

    def listing(self, only: Collection[str] = ()) -> Listing:
        """Its version changes whenever a file of the checkpoint does."""
        prefix, sizes = self._folder.key(""), {}
        with self._errors():
            pages = self._client.get_paginator("list_objects_v2").paginate(
                Bucket=self._folder.bucket, Prefix=prefix
            )
            for count, item in enumerate(item for page in pages for item in page.get("Contents", [])):
                if count == _MAX_OBJECTS:
                    raise UserError(f"{self._folder.name} has over {_MAX_OBJECTS:,} objects; give one model")
                if is_wanted(name := item["Key"].removeprefix(prefix), only):
                    sizes[name], self._etags[name] = item["Size"], item["ETag"].strip('"')
        version = hashlib.sha256(json.dumps([sizes, self._etags], sort_keys=True).encode()).hexdigest()
        return Listing(version[:40], sizes, self.download, self._is_intact)

    def download(self, name: str, folder: Path, on_bytes: OnBytes) -> None:
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        with self._errors(), path.open("wb") as file:
            self._client.download_fileobj(
                self._folder.bucket, self._folder.key(name), file, Callback=on_bytes
            )

    def _is_intact(self, name: str, path: Path) -> bool:
        etag, head = self._etags[name], self._head(name)
        if head["ETag"].strip('"') != etag:
            raise UserError(f"{name} in {self._folder.name} changed during the download")
        # Under KMS, and in a directory bucket, an ETag only looks like an MD5.
        is_opaque = head.get("ServerSideEncryption", "AES256") != "AES256" or (
            self._folder.bucket.endswith(_DIRECTORY_BUCKET)
        )
        if is_opaque or (md5 := _MD5_ETAG.fullmatch(etag)) is None:
            return True
        if md5[1] is None:
            return s3_etag(path) == etag
        size, count = path.stat().st_size, int(md5[1])
        if (first := self._part_size(name, 1)) == size and count > 1:
            return True  # this server does not tell where the parts end
        even = [first] * (count - 1) + [size - first * (count - 1)]
        return s3_etag(path, even) == etag or (
            s3_etag(path, [self._part_size(name, number + 1) for number in range(count)]) == etag
        )

    def _part_size(self, name: str, number: int) -> int:
        """It asks with GET, since some servers answer a HEAD for a part with the size of the whole."""
        with self._errors():
            part = self._client.get_object(
                Bucket=self._folder.bucket, Key=self._folder.key(name), PartNumber=number
            )
            part["Body"].close()
        return int(part["ContentLength"])

    def _head(self, name: str) -> Any:
        with self._errors():
            return self._client.head_object(Bucket=self._folder.bucket, Key=self._folder.key(name))

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        name = self._folder.name
        try:
            yield
        except NoCredentialsError:
            raise UserError(f"there are no credentials for {name}; set {_CREDENTIALS}") from None
        except ClientError as error:
            code, status = (
                error.response["Error"]["Code"],
                error.response["ResponseMetadata"]["HTTPStatusCode"],
            )
            if status in (401, 403):
                raise UserError(
                    f"the store refused access to {name} ({code}); check {_CREDENTIALS}"
                ) from None
            if code == "NoSuchBucket":
                raise UserError(f"there is no bucket {self._folder.bucket}") from None
            raise UserError(
                f"{name} {LACKS_A_FILE}" if status == 404 else f"cannot read {name}: {code}"
            ) from None
        except (BotoCoreError, RetriesExceededError, S3DownloadFailedError, ValueError) as error:
            raise UserError(f"cannot read {name}: {error}") from None
