"""The names, labels and ports of a deployment's parts. Users and running pods rely on them."""

from dataclasses import dataclass
from typing import Any, Literal, cast

from pdserve_api.spec import API_VERSION, GROUP, KIND, Topology
from pdserve_api.wire import WIRE_VERSION

Object = dict[str, Any]  # a Kubernetes object, or part of one, as JSON
Part = Literal["prefill", "decode", "router"]
PARTS: tuple[Part, ...] = ("prefill", "decode", "router")

MANAGER = "pdserve-operator"

NAME_LABEL = "app.kubernetes.io/name"
COMPONENT_LABEL = "app.kubernetes.io/component"
MANAGER_LABEL = "app.kubernetes.io/managed-by"
DEPLOYMENT_LABEL = f"{GROUP}/deployment"
ROLE_LABEL = f"{GROUP}/role"
REVISION_LABEL = f"{GROUP}/revision"
TEMPLATE_LABEL = f"{GROUP}/template"
TOPOLOGY_LABEL = f"{GROUP}/topology"  # on paired and colocated pods, their workloads and their pool
MONITORED_LABEL = f"{GROUP}/monitored"
WIRE_LABEL = f"{GROUP}/wire"  # on pods and their workloads; release 0.1.0 set none
WIRE = str(WIRE_VERSION)  # its value for this release

# For workers that span nodes.
LWS_API_VERSION = "leaderworkerset.x-k8s.io/v1"
LWS_KIND = "LeaderWorkerSet"
GROUP_INDEX_LABEL = "leaderworkerset.sigs.k8s.io/group-index"
FOLLOWER = "follower"  # the role label of all of such a worker's pods but the first

DOWNLOAD = "download"  # the role label of the Job that fills a cache or measures a model, and of its pod

PINS_SUFFIX = "pinned-weights"  # of the ConfigMap that has a key for each revision
TRAFFIC_SUFFIX = "traffic"  # of the ConfigMap from which a router learns, as it starts, where requests go
TRAFFIC_KEY = "traffic"

MAX_REPLICAS = 1024  # of a PDPool

HTTP_PORT = 8000
CONTROL_PORT = 8001
RANKS_PORT = 8002
PARTNER_PORT = 8003  # of the prefill worker in a paired pod


@dataclass(frozen=True)
class Owner:
    """Identifies a PDDeployment, and makes the names, labels and owner references of its children."""

    namespace: str
    name: str
    uid: str

    @classmethod
    def of(cls, resource: Object) -> "Owner":
        metadata = resource["metadata"]
        return cls(metadata["namespace"], metadata["name"], metadata["uid"])

    def child(self, suffix: str) -> str:
        return f"{self.name}-{suffix}"

    def host(self, part: Part) -> str:
        """A pod's search path completes it, whatever the cluster's domain is."""
        return f"{self.child(part)}.{self.namespace}.svc"

    def selector(self, part: Part | None = None) -> dict[str, str]:
        return {DEPLOYMENT_LABEL: self.name} | ({ROLE_LABEL: part} if part else {})

    def labels(self, part: Part | None = None) -> dict[str, str]:
        component = {COMPONENT_LABEL: part} if part else {}
        return {NAME_LABEL: "pdserve", MANAGER_LABEL: MANAGER, **component, **self.selector(part)}

    def metadata(self, suffix: str, part: Part | None = None) -> Object:
        reference = {"apiVersion": API_VERSION, "kind": KIND, "name": self.name, "uid": self.uid}
        return {
            "name": self.child(suffix),
            "namespace": self.namespace,
            "labels": self.labels(part),
            "ownerReferences": [reference | {"controller": True, "blockOwnerDeletion": True}],
        }

    def owns(self, child: Object) -> bool:
        return any(each["uid"] == self.uid for each in child["metadata"].get("ownerReferences", []))


def label(child: Object, key: str) -> str:
    return str(child["metadata"].get("labels", {}).get(key, ""))


def topology_of(child: Object) -> Topology:
    return cast(Topology, label(child, TOPOLOGY_LABEL) or "split")


def topology_label(topology: str) -> dict[str, str]:
    return {} if topology == "split" else {TOPOLOGY_LABEL: topology}


def pod_template(workload: Object) -> Object:
    """A Deployment's pod, or the first of each group in a LeaderWorkerSet."""
    spec = workload["spec"]
    pod: Object = spec.get("template") or spec["leaderWorkerTemplate"]["leaderTemplate"]
    return pod


def container(pod: Object, name: str) -> Object:
    """Empty if the pod or template has no such container."""
    containers: list[Object] = pod.get("spec", {}).get("containers", [])
    return next((each for each in containers if each["name"] == name), {})


def image_of(workload: Object) -> str:
    program = "router" if label(workload, ROLE_LABEL) == "router" else "worker"
    return str(container(pod_template(workload), program).get("image", ""))


def is_terminating(child: Object) -> bool:
    return "deletionTimestamp" in child["metadata"]


def condition(child: Object, kind: str) -> Object:
    """Empty if the object has no such condition."""
    conditions: list[Object] = child.get("status", {}).get("conditions") or []
    return next((each for each in conditions if each["type"] == kind), {})
