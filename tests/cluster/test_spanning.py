"""A worker that spans nodes. The test stands in for LeaderWorkerSet's controller.

It also stands in for the CRD, unless `LWS_CRD` names a file with that project's own.
"""

import json
import os

import pytest

from pdserve_operator.render.merge import merge
from tests.cluster.harness.cluster import VERSION, eventually
from tests.cluster.serving import client_of, metric, pods, served, status, stream_text, wait_for_reason

GROUP = "leaderworkerset.x-k8s.io"
SPANNING = ("speculative=null", "decode={nodes: 2, parallelism: {tp: 2}}")
ANY_OBJECT = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
CRD = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": f"leaderworkersets.{GROUP}"},
    "spec": {
        "group": GROUP,
        "scope": "Namespaced",
        "names": {"kind": "LeaderWorkerSet", "plural": "leaderworkersets"},
        "versions": [
            {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": ANY_OBJECT}}
        ],
    },
}


@pytest.fixture
def install_crd(cluster):
    yield lambda: cluster.kubectl("create", "--filename", os.environ.get("LWS_CRD", "-"), stdin=CRD)
    cluster.kubectl("delete", "crd", f"leaderworkersets.{GROUP}", "--ignore-not-found")


def sets(namespace):
    return (
        namespace.cluster.read(f"/apis/{GROUP}/v1/namespaces/{namespace.name}/leaderworkersets") or {}
    ).get("items")


def start_group(namespace, workload):
    """Its first group, with the variables and label that the controller gives it."""
    group, leader = workload["spec"]["leaderWorkerTemplate"], "unknown"
    for index, template in enumerate(
        [group["leaderTemplate"], *[group["workerTemplate"]] * (group["size"] - 1)]
    ):
        variables = {"LWS_WORKER_INDEX": str(index), "LWS_LEADER_ADDRESS": leader}
        container = {"name": "worker", "env": [{"name": k, "value": v} for k, v in variables.items()]}
        metadata = {"name": f"node-{index}", "labels": {"leaderworkerset.sigs.k8s.io/group-index": "0"}}
        additions = {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": metadata,
            "spec": {"containers": [container]},
        }
        namespace.apply(merge(template, additions))
        leader = eventually(lambda: namespace.get("pods", "node-0")["status"].get("podIP"), "an address")


def test_a_worker_spans_nodes_once_the_crd_is_there(namespace, models, install_crd):
    namespace.apply(served(models, *SPANNING))
    wait_for_reason(namespace, "Degraded", "LeaderWorkerSetMissing")
    assert not pods(namespace)

    install_crd()
    [workload] = eventually(lambda: sets(namespace), "the LeaderWorkerSet")
    record = json.loads(workload["metadata"]["annotations"]["pdserve.dev/pod-template"])
    stored = workload["spec"]["leaderWorkerTemplate"]
    assert merge(stored, record) == stored  # the schema has pruned nothing
    start_group(namespace, workload)
    namespace.wait("pdd/demo")
    with client_of(namespace) as client:
        assert "".join(stream_text(client, seed=0))
    assert metric(namespace.get("pods", "node-0"), "pdserve_generated_tokens_total")
    counts = {"replicas": 1, "readyReplicas": 1, "updatedReplicas": 1}
    assert status(namespace)["decode"] == counts | {"images": [f"pdserve-worker:{VERSION}"]}

    namespace.kubectl("scale", "pdpool/demo-decode", "--replicas=3")
    eventually(lambda: sets(namespace)[0]["spec"]["replicas"] == 3, "the set to be scaled")

    # Back to one node: the set is emptied only once the new worker serves, and goes with its last pod.
    namespace.apply(served(models, *SPANNING, "decode.nodes=1", "decode.replicas=1"))
    eventually(lambda: sets(namespace)[0]["spec"]["replicas"] == 0, "the set to be emptied")
    eventually(lambda: status(namespace)["decode"]["updatedReplicas"], "the status", timeout=30)
    assert status(namespace)["Progressing"]["reason"] == "RollingOut"
    namespace.kubectl("delete", "pods", "node-0", "node-1")
    eventually(lambda: not sets(namespace), "the set to be deleted")
    wait_for_reason(namespace, "Progressing", "Complete")
