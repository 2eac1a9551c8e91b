"""`helm upgrade` from the last release, whose chart, operator, routers and workers come from git."""

import json
import subprocess

import pytest

from pdserve_api.wire import WIRE_VERSION
from tests.cluster.harness import images
from tests.cluster.harness.cluster import SYSTEM_NAMESPACE, Cluster, eventually
from tests.cluster.objects import CHILD_KINDS, unscheduled, wait_for_pods
from tests.cluster.serving import Traffic, served, status, wait_for_reason
from tests.support.release import extract_release

OLD_WORKER, OLD_ROUTER = "pdserve-worker:released", "pdserve-operator:released"
NEW_WORKER, NEW_ROUTER = "pdserve-worker:next", "pdserve-operator:next"
# Beside the one that serves. They have no processes, and show only what the operator decides.
OTHERS = {
    "pinned": [f"image={OLD_WORKER}", "model.servedName=kept"],
    "tight": ["rollout.maxSurge=0", "rollout.maxUnavailable=1"],
    "zero": [],
}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folders = ("api", "charts", "kernels", "operator", "router", "worker")
    tree = extract_release(tmp_path_factory.mktemp("release"), *folders)
    subprocess.run(["chmod", "-R", "a+rX", tree], check=True)
    return tree


@pytest.fixture
def released(release, models, tmp_path):
    """A namespace in a cluster of its own, where the release runs all the deployments."""
    with Cluster(tmp_path) as cluster:
        # Its kernels in torch need no build, and so do not depend on what becomes of the C kernels.
        images.register(cluster.folder, "released", release, PDSERVE_KERNELS="reference")
        tags = "--set=image.tag=released,workerImage.tag=released"
        cluster.install_chart(tags, chart=release / "charts/pdserve")
        namespace = cluster.namespace("default")
        namespace.apply(served(models))
        for name, overrides in OTHERS.items():
            namespace.apply(unscheduled(name, *overrides))
            wait_for_pods(namespace, name)
        namespace.kubectl("scale", "pdpool", "zero-prefill", "zero-decode", "--replicas=0")
        namespace.wait("pdd/demo")
        yield namespace


def stored(namespace):
    """Every object but the workers' Deployments, with what users put in it. Policies follow the release."""
    found = {}
    for kind in ("pddeployments", *CHILD_KINDS):
        for item in namespace.get(kind, labels="!pdserve.dev/revision"):
            content = item.get("data") or (kind not in ("deployments", "networkpolicies") and item["spec"])
            found[kind, item["metadata"]["name"]] = item["metadata"]["uid"], content
    return found


def running(namespace, name):
    """The deployment's pods by name, each with its image, and whether it has been told to stop."""
    return {
        pod["metadata"]["name"]: (
            pod["spec"]["containers"][0]["image"],
            "deletionTimestamp" in pod["metadata"],
        )
        for pod in namespace.get("pods", labels=f"pdserve.dev/deployment={name}")
    }


def test_an_upgrade_under_load_keeps_every_object_and_drops_no_stream(released):
    objects, old = stored(released), running(released, "demo")
    held = {name: running(released, name) for name in ("pinned", "tight")}
    seen, pins = [], []

    def is_upgraded():
        seen.append(set(running(released, "demo").values()))
        found = status(released)
        stored_pins = released.get("configmaps", "demo-pinned-weights") or {}
        pins.append(json.loads(stored_pins.get("data", {}).get(found["revision"], "{}")))
        return seen[-1] == {(NEW_WORKER, False), (NEW_ROUTER, False)} and (
            found["Progressing"]["reason"] == "Complete" and len(running(released, "demo")) == 3
        )

    with Traffic(released) as traffic, traffic.throughout():
        tags = "--set=image.tag=next,workerImage.tag=next"
        released.cluster.install_chart("--reset-then-reuse-values", tags)
        eventually(is_upgraded, "every pod to be of this release")

    assert stored(released) == objects
    assert any(pin.get("inherited") and pin["wire"] == 2 and pin["draftWeights"] for pin in pins)
    assert pins[-1]["wire"] == WIRE_VERSION
    # The old router served while the new workers loaded, and its workers stayed until it had drained.
    assert any({(OLD_ROUTER, False), (NEW_WORKER, False)} <= each for each in seen)
    assert any({(OLD_ROUTER, True), (OLD_WORKER, False)} <= each for each in seen)
    assert not any({(OLD_ROUTER, True), (OLD_WORKER, True)} <= each for each in seen)
    [old_router] = [name for name, (image, _) in old.items() if image == OLD_ROUTER]
    assert released.logs(old_router).count("linked to the") == 2
    assert f"which does not speak wire version {WIRE_VERSION}" in released.logs("demo-decode-*")
    assert "it speaks another wire version" in released.logs(f"demo-router-wire{WIRE_VERSION}-*")
    warnings = [each for each in released.get("events") if each["type"] == "Warning"]
    assert not [each["message"] for each in warnings if each["involvedObject"]["name"] == "demo"]
    found = status(released)
    assert [found[part]["images"] for part in ("decode", "router")] == [[NEW_WORKER], [NEW_ROUTER]]

    for name, pods in held.items():
        assert running(released, name) == pods
        assert status(released, name)["router"]["images"] == [OLD_ROUTER]
    assert set(running(released, "zero").values()) == {(NEW_ROUTER, False)}
    found = wait_for_reason(released, "Progressing", "Complete", "zero")
    assert (found["decode"]["images"], found["Ready"]["reason"]) == ([NEW_WORKER], "ScaledToZero")
    assert "Traceback" not in released.cluster.namespace(SYSTEM_NAMESPACE).logs()
