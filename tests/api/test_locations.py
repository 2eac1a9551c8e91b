import contextlib

import pytest
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id
from hypothesis import given, settings
from hypothesis import strategies as st

from pdserve_api import UserError, admit
from pdserve_api.locations import may_be_on_hub, remote_source
from pdserve_api.quantities import parse_quantity
from pdserve_api.spec_to_launch import served_name
from tests.api.test_rules import MINIMAL


@pytest.mark.parametrize(
    ("location", "revision"),
    [
        ("Org/Name-1.5", None),
        ("hf://Org/Name-1.5", None),
        ("HF://Org/Name-1.5/", None),
        ("hf://Org/Name-1.5@v1.0", "v1.0"),
        ("hf://Org/Name-1.5:abc123", "abc123"),
        ("hf://Org/Name-1.5@refs/pr/3", "refs/pr/3"),
        ("https://huggingface.co/Org/Name-1.5", None),
        ("https://huggingface.co/Org/Name-1.5.git", None),
        ("https://hf.co/Org/Name-1.5/?library=transformers#usage", None),
        ("https://huggingface.co/Org/Name-1.5/tree/main/", "main"),
        ("https://www.huggingface.co/Org/Name-1.5/tree/refs%2Fpr%2F3", "refs/pr/3"),
    ],
)
def test_a_hub_url_is_its_id_and_is_served_under_it(location, revision):
    assert remote_source(location) == ("Org/Name-1.5", revision)
    assert served_name(admit(MINIMAL, [f"model.uri={location}"]).spec) == "Org/Name-1.5"


@pytest.mark.parametrize(
    ("location", "cause"),
    [
        ("s3://key:sesame@bucket/model", "s3://bucket/prefix"),
        ("s3://bucket/model?token=sesame", "s3://bucket/prefix"),
        ("s3://bucket/model/model.safetensors", "a folder in a bucket"),
        ("gs://bucket/model", "gs://.*model.volume"),
        ("oci://example.org/model:1", "oci://.*mount the image"),
        ("file:///models/a", "leave out file://"),
        ("https://huggingface.co.example.org/a/b?token=sesame", "HF_ENDPOINT"),
        ("https://huggingface.co/", "whole model"),
        ("https://huggingface.co/datasets/a", "whole model"),
        ("https://huggingface.co/a/b/blob/main/model.gguf", "whole model"),
        ("https://huggingface.co/a/b/tree/main/subfolder", "whole model"),
        ("hf://a/b/c", "whole model"),
        ("hf://a/b@", "whole model"),
        ("a/b:v1", "hf://owner/name@revision"),
    ],
)
def test_any_other_address_is_refused_without_its_secrets(location, cause):
    with pytest.raises(UserError, match=cause) as refusal:
        remote_source(location)
    assert "sesame" not in str(refusal.value)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*"aZ1_-./ @", ".git", "x" * 48]), max_size=6).map("".join))
def test_an_id_is_refused_only_if_the_hubs_client_refuses_it(name):
    with contextlib.suppress(HFValidationError):
        validate_repo_id(name)
        assert may_be_on_hub(name) or len(name.partition("/")[0]) > 96 or name.startswith("/")


def test_quantities_are_those_of_kubernetes():
    amounts = {"128974848": 128974848, "129e6": 129e6, "129M": 129e6, "128974848000m": 128974848}
    amounts |= {"123Mi": 128974848, ".5": 0.5, "+1.": 1, "1E": 10**18, "1E3": 1000, 1e22: 10**22, "2k": 2000}
    assert {text: parse_quantity(text) for text in amounts} == amounts
    for text in ("", "two", "16GB", "16gi", "1K", "1 Gi", "1e3Mi", "1,5", float("inf"), None):
        assert parse_quantity(text) is None
