"""A checkpoint in a cache is whole and verified, or it is not there."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from pdserve_api.errors import UserError
from pdserve_api.hub import at_commit, fetch_checkpoint, needs_download
from pdserve_api.launch import Listener
from pdserve_api.locations import CHECKPOINTS_VARIABLE, HubId
from pdserve_api.pin import Pin
from pdserve_operator.download_job import DownloadLaunch, Fill, Filled, remote_sources
from tests.support.hub import hub_in_this_process

URI = "owner/model"
FILES = {"config.json": b"{}", "a.safetensors": b"a" * 2**16, "b.safetensors": b"b" * 2**16}
TOTAL = sum(map(len, FILES.values()))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    (tmp_path / "volume").mkdir()
    monkeypatch.setenv(CHECKPOINTS_VARIABLE, str(tmp_path / "volume/checkpoints"))
    with hub_in_this_process(dict(FILES), tmp_path / "hub", monkeypatch) as server:
        yield server


@pytest.fixture
def fill(hub, tmp_path):
    def run(revision=None):
        (job := Fill(tmp_path / "volume", [HubId(URI, revision)])).run()
        return job.filled()

    return run


def cached(uri=URI):
    return {path.name: path.read_bytes() for path in fetch_checkpoint(uri).iterdir()}


def downloads(hub):
    return sorted(
        path.rpartition("/")[2] for verb, path in hub.requests if verb == "GET" and "/resolve/" in path
    )


def test_a_fill_that_fails_shows_nothing_and_the_next_fetches_only_the_rest(hub, fill):
    hub.withheld.add("b.safetensors")
    with pytest.raises(UserError, match="cannot be fetched"):
        fill()
    with pytest.raises(UserError, match=r"model\.cache lacks owner/model"):
        cached()
    hub.withheld.clear()
    hub.requests.clear()
    assert fill() == Filled(TOTAL, TOTAL) and downloads(hub) == ["b.safetensors"]
    hub.requests.clear()
    assert cached() == FILES and not needs_download(URI) and not hub.requests


@pytest.mark.parametrize("name", ["config.json", "a.safetensors"])
def test_a_damaged_download_is_repeated_once_and_then_refused(hub, fill, name):
    wrong = FILES[name][:-1] + b"?"
    hub.damage[name] = [wrong] * 3
    with pytest.raises(UserError, match=f"{name} of {URI} .* checksum"):
        fill()
    fill()
    assert cached() == FILES and not hub.damage[name]


def test_a_pinned_commit_stays_when_the_branch_moves_and_needs_no_hub(hub, fill):
    fill()
    first, hub.commit, hub.files["a.safetensors"] = hub.commit, "d" * 40, b"new"
    fill()
    assert cached()["a.safetensors"] == b"new" and cached(at_commit(URI, first)) == FILES
    hub.requests.clear()
    assert fill(first) == Filled(TOTAL, TOTAL) and not hub.requests


def test_the_job_fetches_what_the_pin_names_and_leaves_folders_alone(tmp_path):
    launch = DownloadLaunch(listener=Listener(port=0), model=URI, revision="v1", draft=str(tmp_path))
    pin = Pin(wire=0, weights="", tokenizer="", commit="c" * 40)
    assert remote_sources(launch, None) == [(URI, "v1")] and remote_sources(launch, pin) == [(URI, "c" * 40)]


def test_jobs_that_share_a_claim_download_each_file_once(hub, fill):
    with ThreadPoolExecutor(3) as threads:
        assert set(threads.map(fill, [None] * 3)) == {Filled(TOTAL, TOTAL)}
    assert cached() == FILES and downloads(hub) == sorted(FILES)


def test_a_volume_that_is_too_small_is_refused_before_any_download(hub, fill, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=TOTAL - 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(UserError, match=r"raise model\.cache\.size"):
        fill()
    assert not downloads(hub)


def test_a_hub_cannot_name_a_place_outside_the_cache(hub, fill):
    hub.files["additional_chat_templates/../../../a.jinja"] = b"text"
    fill()
    assert cached() == FILES
    hub.commit = "../outside"
    with pytest.raises(UserError):
        fill()
