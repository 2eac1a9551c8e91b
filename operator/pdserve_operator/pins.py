"""Keeps each revision's pin in a ConfigMap, from which a worker's container gets it at every start.

Writing a pin changes no pod template, and so restarts nothing.
"""

import contextlib
import json
from collections.abc import Mapping
from pathlib import PurePosixPath

import msgspec
from msgspec.structs import replace

from pdserve_api.launch import LAUNCH_VARIABLE
from pdserve_api.locations import may_be_on_hub
from pdserve_api.pin import FIRST_RELEASE_WIRE, Pin
from pdserve_operator.kube.children import Children
from pdserve_operator.names import (
    PINS_SUFFIX,
    REVISION_LABEL,
    ROLE_LABEL,
    Object,
    container,
    image_of,
    label,
    pod_template,
)
from pdserve_operator.render.checkpoints import MODEL_VOLUME
from pdserve_operator.render.workloads import recorded_workload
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
    pins = dict(recorded)
    for revision, pin in served.items():
        is_held = revision in pins and pins[revision].wire == pin.wire != FIRST_RELEASE_WIRE
        if not is_held or pins[revision].inherited:
            pins[revision] = pin
    if step.context.revision not in pins and (inherited := _inherited(pins, step)):
        pins[step.context.revision] = inherited
    in_use = {each.revision for each in step.plan.workloads}
    return {revision: pin for revision, pin in pins.items() if revision in in_use}


def _inherited(pins: Mapping[str, Pin], step: Step) -> Pin | None:
    """Returns what still holds of the pin of the newest revision that names the same model.

    The fingerprints of weights cover only the files, so no dtype, parallelism or block size changes them.
    """
    current = {label(each, ROLE_LABEL): each for each in step.current.values()}
    for live in step.live.values():
        if (pin := pins.get(label(live, REVISION_LABEL))) is None:
            continue
        # The record lacks the defaults that the API server adds to a volume.
        old = recorded_workload(step.context, live) or live
        new = current.get(label(live, ROLE_LABEL)) or current["decode"]
        (old_model, old_draft), (model, draft) = _sources(old, pin), _sources(new, pin)
        if model != old_model:
            continue
        if not draft or draft != old_draft:
            pin = replace(pin, draft_weights=None, draft_commit=None)
        # Another image's libraries may write the same tokenizer differently.
        if image_of(old) != image_of(new) or _launch(old).get("chat_template") != _launch(new).get(
            "chat_template"
        ):
            pin = replace(pin, tokenizer="")
        return replace(pin, inherited=True)
    return None


def _launch(workload: Object) -> Object:
    variables = container(pod_template(workload), "worker")["env"]
    launch: Object = next(json.loads(each["value"]) for each in variables if each["name"] == LAUNCH_VARIABLE)
    return launch.get("decode") or launch  # a paired pod's record holds both workers'


def _sources(workload: Object, pin: Pin) -> tuple[object, object]:
    """Returns what names a workload's model, and what names its draft if that has files of its own."""
    pod = pod_template(workload)
    worker, volumes = container(pod, "worker"), pod["spec"]["volumes"]
    launch = _launch(workload)
    volume = [each for each in volumes if each["name"] == MODEL_VOLUME]
    mount = worker.get("workingDir", "/")

    def source(uri: str, commit: str | None) -> object:
        is_on_hub = commit or (pin.wire == FIRST_RELEASE_WIRE and may_be_on_hub(uri))  # it has no commits
        if is_on_hub or (volume and PurePosixPath(mount, uri).is_relative_to(mount)):
            return uri, volume
        # Any other folder comes with the image or the pod template, and so may change with them.
        return uri, worker["image"], volumes, pod["spec"].get("initContainers")

    draft = (launch.get("speculation") or {}).get("draft")
    model = source(launch["model"], pin.commit), launch.get("revision")
    return model, draft and source(draft, pin.draft_commit)


def _decoded(stored: Mapping[str, str]) -> dict[str, Pin]:
    """Leaves out damaged entries, which would keep workers from starting."""
    pins = {}
    for revision, text in stored.items():
        with contextlib.suppress(msgspec.DecodeError):
            pins[revision] = msgspec.json.decode(text, type=Pin)
    return pins
