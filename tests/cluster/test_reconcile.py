"""Children, drift, scaling and upgrades. No worker is scheduled, so these cost little."""

import contextlib
import json
import re
import time

import pytest
import requests

from tests.cluster.harness.cluster import ROOT, SYSTEM_NAMESPACE, eventually
from tests.cluster.objects import CHILD_KINDS, unscheduled, wait_for_pods
from tests.cluster.serving import pods, status, wait_for_reason


def start(namespace, *overrides):
    namespace.apply(unscheduled("demo", *overrides))
    eventually(lambda: "demo-router" in status(namespace)["Degraded"]["message"], "the pods to be diagnosed")
    wait_for_pods(namespace, "demo")


@pytest.fixture
def demo(namespace):
    start(namespace)
    return namespace


def decode_deployment(namespace):
    [found] = namespace.get("deployments", labels="pdserve.dev/role=decode")
    return found


def versions(namespace):
    items = (item for kind in ("pddeployments", "events", *CHILD_KINDS) for item in namespace.get(kind))
    return {item["metadata"]["uid"]: item["metadata"]["resourceVersion"] for item in items}


def reconciles(cluster):
    [operator] = cluster.namespace(SYSTEM_NAMESPACE).get("pods")
    text = requests.get(f"http://{operator['status']['podIP']}:8080/metrics", timeout=60).text
    return float(re.search(r'reconciles_total{result="ok"} (\S+)', text)[1])


def reconcile_again(namespace):
    """A change to a pod wakes the operator."""
    before = reconciles(namespace.cluster)
    namespace.kubectl("annotate", "pods", "--all", "--overwrite", f"nudge={time.monotonic()}")
    eventually(lambda: reconciles(namespace.cluster) > before, "a reconcile")


def writes(cluster):
    """As the API server counts them, even those that change nothing."""
    kinds = "|".join(("pddeployments", *CHILD_KINDS))
    pattern = (
        rf'^apiserver_request_total{{.*resource="(?:{kinds})".*verb="(?:APPLY|PATCH|POST|DELETE)".*}} (\d+)'
    )
    return sum(map(int, re.findall(pattern, cluster.kubectl("get", "--raw=/metrics").stdout, re.MULTILINE)))


def test_every_child_is_owned_and_a_steady_state_writes_nothing(demo):
    owner = demo.get("pddeployments", "demo")["metadata"]
    assert "finalizers" not in owner
    children = [item["metadata"] for kind in CHILD_KINDS for item in demo.get(kind)]
    assert len(children) == 15
    assert all([each["uid"] for each in child["ownerReferences"]] == [owner["uid"]] for child in children)

    def is_quiet():
        before = versions(demo), writes(demo.cluster)
        for _ in range(2):
            reconcile_again(demo)
        return (versions(demo), writes(demo.cluster)) == before and before[1]

    # Kubernetes' own controllers may still be settling. An operator that writes each time never passes.
    eventually(is_quiet, "reconciles that write nothing", 60)


def test_drift_is_repaired(demo):
    def state():
        items = (item for kind in CHILD_KINDS if kind != "secrets" for item in demo.get(kind))
        unassigned = {"clusterIP": None, "clusterIPs": None}
        return {
            (item["metadata"]["name"], json.dumps(item["spec"] | unassigned), str(item["metadata"]["labels"]))
            for item in items
        }

    before, decode = state(), decode_deployment(demo)["metadata"]["name"]
    demo.kubectl("set", "image", f"deployment/{decode}", "worker=tampered")
    demo.kubectl("scale", "deployment", decode, "demo-router", "--replicas=0")
    demo.kubectl("set", "selector", "service/demo-router", "app=other")
    demo.kubectl("patch", "networkpolicy/demo-workers", "--type=merge", '--patch={"spec": {"ingress": [{}]}}')
    demo.kubectl("label", "service/demo-prefill", "app.kubernetes.io/managed-by-")
    demo.kubectl("delete", "service/demo-decode", "pdb/demo-decode", "pdpool/demo-prefill")
    eventually(lambda: state() == before, "every child to be as it was")


@pytest.mark.parametrize(
    "creation",
    [
        ("service", "clusterip", "demo-decode", "--tcp=80"),
        ("secret", "generic", "demo-api-key", "--from-literal=api-key=theirs"),
    ],
    ids=lambda creation: creation[0],
)
def test_an_object_of_someone_else_is_never_adopted(namespace, creation):
    kind, _, name, _ = creation
    namespace.kubectl("create", *creation)
    theirs = namespace.get(f"{kind}s", name)
    namespace.apply(unscheduled("demo"))

    assert name in wait_for_reason(namespace, "Degraded", "NameConflict")["Degraded"]["message"]
    assert namespace.get(f"{kind}s", name) == theirs
    assert not namespace.get("deployments")
    namespace.kubectl("delete", kind, name)
    wait_for_pods(namespace, "demo")


def test_a_pool_keeps_its_count_unless_the_manifest_sets_one(demo):
    def wait_for_count(count):
        def is_reached():
            pool = demo.get("pdpools", "demo-decode")
            return pool and pool["spec"]["replicas"] == pool.get("status", {}).get("replicas") == count

        eventually(is_reached, f"{count} decode workers")
        assert decode_deployment(demo)["spec"]["replicas"] == status(demo)["decode"]["replicas"] == count

    first = pods(demo).keys()
    demo.kubectl("scale", "pdpool/demo-decode", "--replicas=3")
    wait_for_count(3)
    demo.kubectl("replace", "--filename=-", stdin=unscheduled("demo", "router.replicas=2"))
    demo.apply(unscheduled("demo"))
    demo.kubectl("delete", "pdpool/demo-decode")
    wait_for_count(3)
    scale = demo.cluster.read(f"/apis/pdserve.dev/v1alpha1/namespaces/{demo.name}/pdpools/demo-decode/scale")
    assert len(demo.get("pods", labels=scale["status"]["selector"])) == scale["status"]["replicas"] == 3
    assert first <= pods(demo).keys()

    demo.apply(unscheduled("demo", "decode.replicas=2"))
    wait_for_count(2)
    demo.kubectl("scale", "pdpool/demo-decode", "--replicas=5")
    eventually(lambda: "ScaleReverted" in {each["reason"] for each in demo.get("events")}, "an explanation")
    wait_for_count(2)
    demo.apply(unscheduled("demo"))
    status(demo)
    wait_for_count(2)
    demo.kubectl("scale", "pdpool/demo-decode", "--replicas=0")
    wait_for_reason(demo, "Ready", "ScaledToZero")
    assert demo.kubectl("scale", "pdpool/demo-decode", "--replicas=1025", check=False).returncode


def test_the_example_autoscaler_scales_a_pool(demo):
    """With no metrics server here, it can only enforce its minimum."""
    example = (ROOT / "examples/autoscaling/hpa.yaml").read_text()
    demo.apply(example.replace("minReplicas: 1", "minReplicas: 2"))
    eventually(lambda: len(pods(demo)) == 4, "two workers of each role")


def test_an_operator_upgrade_restarts_no_worker(demo):
    workers = demo.get("deployments", labels="pdserve.dev/revision")
    try:
        demo.cluster.install_chart("--set=image.tag=next", "--set=workerImage.tag=next")

        def has_new_router():
            template = demo.get("deployments", "demo-router")["spec"]["template"]
            return template["spec"]["containers"][0]["image"].endswith(":next")

        eventually(has_new_router, "the new operator to reconcile")
        demo.apply(unscheduled("demo", "router.service.port=80"))
        assert status(demo)["endpoint"].endswith(":80/v1")
        assert demo.get("deployments", labels="pdserve.dev/revision") == workers
    finally:
        demo.cluster.install_chart("--reset-values")


def test_labels_reach_the_children_and_restart_nothing(demo):
    def labelled(selector):
        return sum(len(demo.get(kind, labels=selector)) for kind in CHILD_KINDS if kind != "secrets")

    before = {pod["metadata"]["uid"] for pod in demo.get("pods")}
    demo.kubectl("label", "pdd/demo", "team=search", "app.kubernetes.io/instance=argo-app")
    eventually(lambda: labelled("team=search") == 13, "the label on each child")
    assert not labelled("app.kubernetes.io/instance")
    demo.kubectl("label", "pdd/demo", "team-")
    eventually(lambda: not labelled("team"), "the label to go")
    assert {pod["metadata"]["uid"] for pod in demo.get("pods")} == before
    assert {pod["status"]["qosClass"] for pod in demo.get("pods")} == {"Burstable"}


def test_secrets_and_policies_follow_the_manifest(namespace):
    def templates():
        return [each["spec"]["template"] for each in namespace.get("deployments")]

    def set_key(value):
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "mine"}}
        namespace.apply(secret | {"stringData": {"only": value}})
        namespace.kubectl(
            "annotate", "pdd/demo", "--overwrite", f"nudge={time.monotonic()}"
        )  # saves the wait

    own_key = "router.apiKeySecretRef.name=mine"
    namespace.apply(unscheduled("demo", own_key))
    assert (
        "mine does not exist"
        in wait_for_reason(namespace, "Degraded", "SecretUnusable")["Degraded"]["message"]
    )
    set_key("\n")
    eventually(lambda: "has no value" in status(namespace)["Degraded"]["message"], "an empty key's refusal")
    set_key("two words")
    eventually(lambda: "line 1" in status(namespace)["Degraded"]["message"], "a malformed key's refusal")
    assert "two words" not in json.dumps([status(namespace), namespace.get("events")])
    set_key("first")
    wait_for_pods(namespace, "demo")
    found = wait_for_reason(namespace, "Degraded", "Unschedulable")
    assert found["apiKeySecretRef"] == {"name": "mine", "key": "only"}
    assert not namespace.get("secrets", "demo-api-key")

    first = templates()
    set_key("second")
    namespace.apply(unscheduled("demo", own_key, "networkPolicy.enabled=false"))
    assert status(namespace)["revision"] == found["revision"]
    assert templates() == first and not namespace.get("networkpolicies")

    def answer_to(key):
        """None until a router listens."""
        for pod in pods(namespace, "router").values():
            with contextlib.suppress(KeyError, requests.ConnectionError):
                url = f"http://{pod['status']['podIP']}:8000/v1/models"
                return requests.get(url, headers={"Authorization": f"Bearer {key}"}, timeout=60).status_code
        return None

    namespace.apply(unscheduled("demo", own_key, "router.podTemplate.spec.nodeSelector={}"))
    eventually(lambda: answer_to("second") == 200, "a router to accept the key")
    namespace.kubectl("delete", "secret", "mine")
    eventually(lambda: answer_to("second") == 401, "the deleted Secret's key to be revoked")
    set_key("third")
    eventually(lambda: answer_to("third") == 200, "the new Secret's key")
    assert answer_to("second") == 401


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("decode.podTemplate.spec.nodeSelectr.a=b", 'unknown field "spec.template.spec.nodeSelectr"'),
        ("prefill.resources.requests.hugepages-2Mi=2Mi", "Limit must be set"),
        ("model.volume={persistentVolumeClaim: {}}", "claimName: Required value"),
        ("router.podTemplate.spec.restartPolicy=Never", "restartPolicy: Unsupported value"),
    ],
)
def test_what_kubernetes_would_refuse_is_refused_at_once(module_namespace, override, cause):
    refusal = module_namespace.apply(unscheduled("demo", override), check=False).stderr
    assert "[kubernetes]" in refusal and cause in refusal


def test_a_rollout_that_would_interrupt_service_is_warned_of(module_namespace):
    body = unscheduled("demo", "rollout.maxUnavailable=1", "prefill.replicas=1", "decode.replicas=2")
    warning = module_namespace.apply(body, "--dry-run=server").stderr
    assert "every prefill worker" in warning and "decode" not in warning
