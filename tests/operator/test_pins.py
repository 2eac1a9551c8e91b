"""When a revision's weights are pinned, and for how long."""

from dataclasses import replace
from types import SimpleNamespace

import msgspec
import pytest
import torch
from safetensors.torch import save_file
from xxhash import xxh3_128_hexdigest

from pdserve_api import UserError
from pdserve_api.pin import Pin
from pdserve_operator.names import WIRE
from pdserve_operator.observed_state import observe
from pdserve_operator.pins import next_pins, record_pins
from pdserve_operator.render.pods import worker_pod
from pdserve_operator.workers import next_step
from pdserve_worker.engine.pinning import check_first_release_pin, check_pinned
from tests.operator.examples import NOW, context, pod, report
from tests.operator.test_render import variables
from tests.operator.test_upgrades import workloads

FIRST = Pin(wire=int(WIRE), weights="first", tokenizer="t", commit="a" * 40)
MOVED = Pin(wire=int(WIRE), weights="moved", tokenizer="t", commit="b" * 40)
OLD, NEW = context(), context("model.revision=v2")
DRAFT = "speculative={method: dspark, draft: owner/draft}"
VOLUME = ("model.uri=./model", "model.volume.persistentVolumeClaim.claimName=a")
HUB = msgspec.structs.replace(FIRST, draft_weights="d", draft_commit="c" * 40)
FOLDER = msgspec.structs.replace(FIRST, commit=None)


def inherited(pin, **changes):
    return msgspec.structs.replace(pin, inherited=True, **changes)


def step(wanted, *running, replicas=1):
    live = [each for given in running for each in workloads(given)]
    return next_step(wanted, {"prefill": replicas, "decode": replicas}, live, [], observe([], {}, NOW))


@pytest.mark.parametrize(
    ("revision", "page_size", "expected"), [("a", 16, {"a": FIRST}), ("a", 32, {}), ("b", 16, {})]
)
def test_only_a_pair_of_one_revision_sets_its_pin(revision, page_size, expected):
    pods = [pod("p", "prefill", revision=revision), pod("d", "decode"), pod("r", "router")]
    answer = msgspec.structs.replace(report(p=page_size, d=16), pins={"d": FIRST})
    assert observe(pods, {"r": answer}, NOW).pins == expected


def test_the_first_pin_stands_through_other_weights_no_replicas_and_deleted_workloads():
    pins = next_pins({}, step(OLD, OLD), {OLD.revision: FIRST})
    assert pins == {OLD.revision: FIRST}
    assert next_pins(pins, step(OLD, OLD), {OLD.revision: MOVED}) == pins
    assert next_pins(pins, step(OLD, OLD, replicas=0), {}) == next_pins(pins, step(OLD), {}) == pins


def test_a_new_model_starts_unpinned_and_the_old_pin_goes_with_its_workloads():
    pins = {OLD.revision: FIRST}
    assert next_pins(pins, step(NEW, OLD), {}) == pins
    both = next_pins(pins, step(NEW, NEW, OLD), {NEW.revision: MOVED})
    assert next_pins(both, step(OLD, NEW, OLD), {}) == both == pins | {NEW.revision: MOVED}  # a revert
    assert next_pins(both, step(NEW, NEW), {}) == {NEW.revision: MOVED}


@pytest.mark.parametrize(
    ("before", "pin", "change", "expected"),
    [
        ([DRAFT], HUB, "kvCache.pageSize=32", inherited(HUB)),
        ([DRAFT], HUB, "model.dtype=float32", inherited(HUB)),
        ([DRAFT], HUB, "model.servedName=other", inherited(HUB)),
        ([DRAFT], HUB, "speculative.blockSize=3", inherited(HUB)),
        ([DRAFT], HUB, "image=worker:2", inherited(HUB, tokenizer="")),
        ([DRAFT], HUB, "model.aliases=[chat]", inherited(HUB)),
        ([DRAFT], HUB, "model.chatTemplate=/chat.jinja", inherited(HUB, tokenizer="")),
        ([DRAFT], HUB, "speculative.draft=owner/other", inherited(FIRST)),
        ([DRAFT], HUB, "speculative=null", inherited(FIRST)),
        ([DRAFT], HUB, "model.uri=owner/other", None),
        ([], FIRST, DRAFT, inherited(FIRST)),
        ([], FIRST, "decode.parallelism.tp=2", inherited(FIRST)),
        (VOLUME, FOLDER, "image=worker:2", inherited(FOLDER, tokenizer="")),
        (VOLUME, FOLDER, "model.volume.persistentVolumeClaim.claimName=b", None),
        (["model.uri=/in-image"], FOLDER, "kvCache.pageSize=32", inherited(FOLDER)),
        (["model.uri=/in-image"], FOLDER, "image=worker:2", None),
    ],
)
def test_a_new_revision_inherits_the_pin_of_files_that_it_names_alike(before, pin, change, expected):
    old, new = context(*before), context(*before, change)
    assert old.revision != new.revision
    assert next_pins({old.revision: pin}, step(new, old), {}).get(new.revision) == expected
    assert next_pins({}, step(new, old), {old.revision: pin}).get(new.revision) == expected


def test_an_inherited_pin_is_passed_on_and_is_completed_once():
    second, third = context("model.dtype=float32"), context(DRAFT)
    pins = next_pins({second.revision: inherited(FIRST)}, step(third, second, replicas=0), {})
    assert pins[third.revision] == inherited(FIRST)
    for served in (HUB, MOVED):
        pins = next_pins(pins, step(third, third), {third.revision: served})
        assert pins == {third.revision: HUB}


def test_a_worker_is_held_to_just_the_inherited_fingerprints():
    pin = inherited(FIRST, tokenizer="")
    check_pinned(pin, "tokenizer", "other", "folder")
    check_pinned(pin, "draft_weights", "other", "folder")
    with pytest.raises(UserError, match="changed after"):
        check_pinned(pin, "weights", "other", "folder")


def test_a_new_wire_version_keeps_the_commits_and_takes_new_fingerprints():
    earlier, recorded = replace(OLD, wire="2"), msgspec.structs.replace(FIRST, wire=2, weights="otherwise")
    pins = next_pins({earlier.revision: recorded}, step(OLD, earlier), {})
    assert pins == {earlier.revision: recorded, OLD.revision: inherited(recorded)} and len(pins) == 2
    assert next_pins(pins, step(OLD, OLD, earlier), {OLD.revision: FIRST})[OLD.revision] == FIRST


@pytest.mark.parametrize("source", [["model.uri=owner/name"], VOLUME])
def test_an_upgrade_from_the_first_release_inherits_the_fingerprints_that_it_served(source):
    answer = report(p=16, d=16)
    answer.compatibilities[0] |= {"wire_version": 2, "draft_weights": "d"}
    pods = [pod("p", "prefill", wire=""), pod("d", "decode", wire=""), pod("r", "router", wire="")]
    pin = observe(pods, {"r": answer}, NOW).pins["a"]
    assert pin == Pin(wire=2, weights="w", tokenizer="", draft_weights="d")
    old, new = replace(context(*source, DRAFT), wire=""), context(*source, DRAFT, PDSERVE_WORKER_IMAGE="w:2")
    earlier = {old.revision: msgspec.structs.replace(pin, weights="before a restart")}
    assert next_pins(earlier, step(new, old), {old.revision: pin})[new.revision] == inherited(pin)


@pytest.mark.parametrize("part", ["weights", "draft_weights"])
def test_a_worker_refuses_other_files_than_the_first_release_served(tmp_path, part):
    (tmp_path / "config.json").write_text("{}")
    save_file({"w": torch.arange(8.0)}, tmp_path / "model.safetensors")
    tensors = xxh3_128_hexdigest(b"w F32 [8]" + torch.arange(8.0).numpy().tobytes())
    recorded = xxh3_128_hexdigest(f'[{{}}, "{tensors}"]'.encode())
    pin = Pin(**{"wire": 2, "weights": "", "tokenizer": "", part: recorded})
    check_first_release_pin(pin, part, str(tmp_path), tmp_path)
    save_file({"w": torch.ones(8)}, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match="changed after"):
        check_first_release_pin(pin, part, str(tmp_path), tmp_path)


async def test_damaged_and_unused_entries_are_removed_and_a_steady_state_writes_nothing():
    data, patches = {OLD.revision: "{", "gone": msgspec.json.encode(MOVED).decode()}, []

    async def find(*_):
        return {"data": data}

    async def patch(_, changes):
        patches.append(changes["data"])

    children = SimpleNamespace(find=find, patch_unwatched=patch)
    assert await record_pins(children, step(OLD, OLD), {}) is None
    data = {OLD.revision: msgspec.json.encode(FIRST).decode()}
    assert await record_pins(children, step(OLD, OLD), {OLD.revision: MOVED}) == FIRST
    assert patches == [{OLD.revision: None, "gone": None}]


def test_a_worker_starts_without_a_pin_and_an_older_image_need_not_know_of_it():
    found = variables(worker_pod(OLD, "decode", "image"))
    source = {"name": "demo-pinned-weights", "key": OLD.revision, "optional": True}
    assert found["PDSERVE_PIN"] == {"configMapKeyRef": source}
