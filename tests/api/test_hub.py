"""The real hub client, against a hub on loopback that fails as the real one may."""

import os

import pytest
from huggingface_hub import constants, hf_api

from pdserve_api import UserError, _hub
from tests.support.hub import serve_hub

URI = "owner/model"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serve_hub({"config.json": b'{"a": 1}', "model.safetensors": b"weights"}) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(_hub, "_RETRY_SECONDS", (0, 0, 0))
        yield server


@pytest.mark.parametrize("has_config", [False, True])
def test_a_busy_hub_is_asked_again(hub, has_config):
    if has_config:
        assert _hub.read_config(URI) == {"a": 1}
    hub.faults = [429, 503, 502]
    assert (_hub.fetch_checkpoint(URI) / "model.safetensors").read_bytes() == b"weights"
    assert not hub.faults


@pytest.mark.parametrize(("status", "cause"), [(429, "429"), (401, "refused the token")])
def test_a_cached_config_does_not_hide_why_the_weights_are_missing(hub, status, cause):
    _hub.read_config(URI)
    hub.faults = [status] * 20
    with pytest.raises(UserError, match=cause):
        _hub.fetch_checkpoint(URI)


def test_a_cached_checkpoint_serves_while_the_hub_is_silent(hub, monkeypatch):
    folder = _hub.fetch_checkpoint(URI)
    monkeypatch.setattr(_hub, "_SILENCE_SECONDS", 0.5)
    hub.faults = ["silence"]
    assert _hub.fetch_checkpoint(URI) == folder
    assert not hub.faults


def test_a_repository_without_a_config_is_explained(hub):
    del hub.files["config.json"]
    with pytest.raises(UserError, match=r"needs config\.json"):
        _hub.read_config(URI)


def test_only_abandoned_downloads_are_removed(hub):
    blobs = _hub.fetch_checkpoint(URI).parents[1] / "blobs"
    for name in ("old", "running"):
        (blobs / f"{name}.incomplete").touch()
    os.utime(blobs / "old.incomplete", (0, 0))
    _hub.fetch_checkpoint(URI)
    assert [path.stem for path in blobs.glob("*.incomplete")] == ["running"]
