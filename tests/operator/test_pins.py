"""When a revision's weights are pinned, and for how long."""

from dataclasses import replace
from types import SimpleNamespace

import msgspec
import pytest

from pdserve_api.pin import Pin
from pdserve_operator.names import WIRE
from pdserve_operator.observed_state import observe
from pdserve_operator.pins import next_pins, record_pins
from pdserve_operator.render.pods import worker_pod
from pdserve_operator.workers import next_step
from tests.operator.examples import NOW, context, pod, report
from tests.operator.test_render import variables
from tests.operator.test_upgrades import workloads

FIRST = Pin(wire=int(WIRE), weights="first", tokenizer="t", commit="a" * 40)
MOVED = Pin(wire=int(WIRE), weights="moved", tokenizer="t", commit="b" * 40)
OLD, NEW = context(), context("model.revision=v2")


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


def test_a_new_revision_starts_unpinned_and_the_old_pin_goes_with_its_workloads():
    pins = {OLD.revision: FIRST}
    assert next_pins(pins, step(NEW, OLD), {}) == pins
    both = next_pins(pins, step(NEW, NEW, OLD), {NEW.revision: MOVED})
    assert next_pins(both, step(OLD, NEW, OLD), {}) == both == pins | {NEW.revision: MOVED}  # a revert
    assert next_pins(both, step(NEW, NEW), {}) == {NEW.revision: MOVED}


def test_a_new_wire_version_keeps_the_commits_and_takes_new_fingerprints():
    earlier, recorded = replace(OLD, wire="2"), msgspec.structs.replace(FIRST, wire=2, weights="otherwise")
    pins = next_pins({earlier.revision: recorded}, step(OLD, earlier), {})
    assert pins == {earlier.revision: recorded, OLD.revision: recorded} and len(pins) == 2
    assert next_pins(pins, step(OLD, OLD, earlier), {OLD.revision: FIRST})[OLD.revision] == FIRST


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
