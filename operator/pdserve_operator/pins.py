"""Keeps each revision's pin in a ConfigMap, from which a worker's container gets it at every start.

Writing a pin changes no pod template, and so restarts nothing.
"""

import contextlib
from collections.abc import Mapping

import msgspec

from pdserve_api.pin import Pin
from pdserve_operator.kube.children import Children
from pdserve_operator.names import PINS_SUFFIX, REVISION_LABEL, WIRE_LABEL, label
from pdserve_operator.revisions import revision_hash
from pdserve_operator.workers import Step


async def record_pins(children: Children, step: Step, served: Mapping[str, Pin]) -> Pin | None:
    """Returns the pin of the revision that the spec asks for. `served` has those of the serving pairs."""
    owner = step.context.owner
    live = await children.find("ConfigMap", owner.child(PINS_SUFFIX))
    stored: dict[str, str] = (live or {}).get("data", {})
    recorded = _decoded(stored)
    pins = next_pins(recorded, step, served)
    changes = dict.fromkeys(stored.keys() - pins.keys()) | {
        revision: msgspec.json.encode(pin).decode()
        for revision, pin in pins.items()
        if pin != recorded.get(revision)
    }
    if changes and live:
        await children.patch_unwatched(live, {"data": changes})
    elif changes:
        metadata = owner.metadata(PINS_SUFFIX)
        await children.create(
            {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": changes}
        )
    return pins.get(step.context.revision)


def next_pins(recorded: Mapping[str, Pin], step: Step, served: Mapping[str, Pin]) -> dict[str, Pin]:
    """Returns the pins by revision. Each lasts while its revision has a workload, even of no replicas."""
    pins, context = dict(recorded), step.context
    # A new wire version starts a revision though the spec is the same, so that one inherits the commits.
    for workload in step.live.values():
        revision = label(workload, REVISION_LABEL)
        if revision in pins and revision == revision_hash(context.spec, label(workload, WIRE_LABEL)):
            pins.setdefault(context.revision, pins[revision])
    for revision, pin in served.items():
        if revision not in pins or pins[revision].wire != pin.wire:
            pins[revision] = pin
    in_use = {each.revision for each in step.plan.workloads}
    return {revision: pin for revision, pin in pins.items() if revision in in_use}


def _decoded(stored: Mapping[str, str]) -> dict[str, Pin]:
    """Leaves out damaged entries, which would keep workers from starting."""
    pins = {}
    for revision, text in stored.items():
        with contextlib.suppress(msgspec.DecodeError):
            pins[revision] = msgspec.json.decode(text, type=Pin)
    return pins
