"""A worker that is given a pin serves the pinned files, or does not start."""

import msgspec
import pytest
from msgspec.structs import replace

from pdserve_api import UserError
from pdserve_api.launch import PIN_VARIABLE, Speculation
from pdserve_api.pin import FIRST_RELEASE_WIRE, pin_of
from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.engine.load import load_worker
from tests.support.checkpoints import write_tiny_draft, write_tiny_model
from tests.support.hub import hub_in_this_process
from tests.support.workers import launch_for


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def with_draft(model, draft):
    return launch_for(model, speculation=Speculation(method="dspark", draft=str(draft)), replay=False)


@pytest.fixture
def load(monkeypatch):
    def loaded_pin(launch, pin=None):
        monkeypatch.setenv(PIN_VARIABLE, msgspec.json.encode(pin).decode() if pin else "")
        return pin_of(load_worker(launch).info)

    return loaded_pin


@pytest.mark.parametrize("part", ["model", "draft"])
def test_the_pinned_commit_is_fetched_after_the_branch_has_moved(tmp_path, monkeypatch, load, part):
    write = write_tiny_model if part == "model" else write_tiny_draft
    first, moved = (files_of(write(tmp_path / str(seed), seed=seed)) for seed in (0, 1))
    launch = (
        replace(launch_for("owner/model"), revision="v1")
        if part == "model"
        else with_draft(write_tiny_model(tmp_path / "model"), "hf://owner/draft@v1")
    )
    with hub_in_this_process(first, tmp_path / "cache", monkeypatch) as hub:
        pin = load(launch)
        assert (pin.commit, pin.draft_commit) == (
            (hub.commit, None) if part == "model" else (None, hub.commit)
        )
        hub.history[hub.commit], hub.files, hub.commit = first, moved, "d" * 40
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "another pod"))

        assert load(launch, pin) == pin
        assert load(launch, replace(pin, wire=pin.wire + 1, weights="taken otherwise")) == pin
        unpinned = load(launch)
        assert (unpinned.weights, unpinned.draft_weights) != (pin.weights, pin.draft_weights)


@pytest.mark.parametrize("cause", ["model's weights", "model's tokenizer", "draft's weights"])
def test_replaced_files_are_refused(tmp_path, load, cause):
    model, draft = write_tiny_model(tmp_path / "model"), write_tiny_draft(tmp_path / "draft")
    pin = load(launch := with_draft(model, draft))
    if cause == "model's weights":
        write_tiny_model(model, seed=1)
    elif cause == "draft's weights":
        write_tiny_draft(draft, seed=1)
    else:
        (model / "chat_template.jinja").write_text("another")
    with pytest.raises(UserError, match=f"{cause}.* changed after .* restore the files, or "):
        load(launch, pin)


def test_a_pin_of_the_first_release_holds_by_that_release_s_fingerprint(tmp_path, load):
    pin = load(launch := launch_for(model := write_tiny_model(tmp_path)))
    old = replace(pin, wire=FIRST_RELEASE_WIRE, weights=Checkpoint(model).first_release_fingerprint())
    assert load(launch, old) == pin
    write_tiny_model(model, seed=1)
    with pytest.raises(UserError, match=r"weights or config .* changed after .* restore the files, or "):
        load(launch, old)
