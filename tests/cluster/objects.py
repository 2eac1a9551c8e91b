"""Deployments that cost nothing to keep, and what a namespace holds."""

from tests.cluster.harness.cluster import eventually, manifest

CHILD_KINDS = ("pdpools", "deployments", "services", "secrets", "poddisruptionbudgets", "networkpolicies")
INVALID = ("speculative={method: dspark, draft: draft}", "decode.speculative.blockSize=3")
# Kubernetes looks at a terminating namespace again only after half of its pods' grace period.
SHORT_DRAIN = (
    "rollout.drainSeconds=1",
    *(
        f"{part}.podTemplate.spec.terminationGracePeriodSeconds=16"
        for part in ("prefill", "decode", "router")
    ),
)

_NOWHERE = [f"{part}.podTemplate.spec.nodeSelector.pool=none" for part in ("prefill", "decode", "router")]


def unscheduled(name, *overrides):
    """It gets all its children, but no node matches its pods, so no process starts."""
    return manifest(name, *SHORT_DRAIN, *_NOWHERE, *overrides)


def wait_for_pods(namespace, name):
    labels = f"pdserve.dev/deployment={name}"
    eventually(lambda: len(namespace.get("pods", labels=labels)) == 3, f"the three pods of {name}")


def contents(namespace):
    """All that a deployment can make, directly or through Kubernetes' controllers, as `kind/name`."""
    kinds = ("pddeployments", *CHILD_KINDS, "replicasets", "pods", "endpointslices")
    return {f"{kind}/{item['metadata']['name']}" for kind in kinds for item in namespace.get(kind)}
