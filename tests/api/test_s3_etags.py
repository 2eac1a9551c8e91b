"""Which ETags count as checksums, against botocore's model of S3's replies."""

import pytest
from botocore.stub import Stubber

from pdserve_api.locations import remote_source
from pdserve_api.s3 import Bucket


@pytest.mark.parametrize(
    ("name", "encryption", "is_md5"),
    [("models", "AES256", True), ("models", "aws:kms", False), ("models--usw2-az1--x-s3", "AES256", False)],
)
def test_an_etag_that_only_looks_like_an_md5_fails_no_download(
    tmp_path, monkeypatch, name, encryption, is_md5
):
    for variable in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(variable, "unused")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-west-2")
    (path := tmp_path / "config.json").write_text("{}")
    bucket, etag = Bucket(remote_source(f"s3://{name}/model")), f'"{"0" * 32}"'
    with Stubber(bucket._client) as store:
        store.add_response(
            "list_objects_v2", {"Contents": [{"Key": "model/config.json", "Size": 2, "ETag": etag}]}
        )
        store.add_response("head_object", {"ETag": etag, "ServerSideEncryption": encryption})
        assert bucket.listing().is_intact(path.name, path) != is_md5
