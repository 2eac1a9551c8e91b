"""Each cause of trouble reaches the status, in the words of whatever found it."""

import json

from tests.cluster.harness.cluster import eventually, manifest
from tests.cluster.objects import unscheduled
from tests.cluster.serving import client_of, pods, served, status, stream_text, wait_for_reason


def cause(namespace, reason):
    found = wait_for_reason(namespace, "Degraded", reason)
    assert found["Ready"]["status"] == "False"

    def warnings():
        return {each["reason"] for each in namespace.get("events") if each["type"] == "Warning"}

    eventually(lambda: reason in warnings(), "an Event")
    return found["Degraded"]["message"]


def test_too_few_gpus(namespace):
    namespace.apply(
        unscheduled("demo", "decode.podTemplate=null", r"decode.resources.limits.example\.com/gpu=1")
    )
    eventually(lambda: "Insufficient example.com/gpu" in cause(namespace, "Unschedulable"), "the scheduler")


def test_pod_security(cluster):
    """Only a worker's hostPath keeps it from the `restricted` level."""
    with cluster.temporary_namespace("restricted", level="restricted") as namespace:
        namespace.apply(unscheduled("demo", "model.volume.hostPath.path=/models"))
        assert 'restricted volume type "hostPath"' in cause(namespace, "PodsRefused")
        namespace.apply(unscheduled("demo"))
        eventually(lambda: len(namespace.get("pods")) == 3, "every pod to be admitted")


def test_a_workers_own_start_up_error(namespace, models):
    elsewhere = [f"{part}.podTemplate.spec.nodeSelector.pool=none" for part in ("prefill", "router")]
    volume = f"model.volume.hostPath.path={models}"
    namespace.apply(manifest("demo", volume, "model.architecture=qwen3", *elsewhere))
    assert "model.architecture is 'qwen3', but the checkpoint's model_type is 'llama'" in cause(
        namespace, "StartFailed"
    )


def test_a_secret_that_a_container_prints_stays_out_of_the_status(namespace):
    script = "echo my key is $(cat $PDSERVE_API_KEY_FILE); exit 1"
    template = json.dumps({"spec": {"containers": [{"name": "router", "args": ["sh", "-c", script]}]}})
    namespace.apply(unscheduled("demo", f"router.podTemplate={template}"))

    def message():
        return "my key is" in (text := status(namespace)["Degraded"]["message"]) and text

    assert "my key is [secret]" in eventually(message, "the router's last words")
    key = namespace.secret("demo-api-key", "api-key")
    assert key in namespace.logs() and key not in json.dumps(namespace.get("events"))


def test_a_refused_handshake_is_mended_without_a_spare_device(namespace, models):
    """Decode's volume holds another model, which no rule can know. Each worker needs the node's last slot."""
    from tests.support.checkpoints import write_tiny_model

    write_tiny_model(models / "other/model", seed=1)
    namespace.cluster.run("chmod", "-R", "a+rX", models)
    slots = {"status": {part: {"example.com/slot": "2"} for part in ("capacity", "allocatable")}}
    namespace.kubectl("patch", "node/test-node", "--subresource=status", "--patch", json.dumps(slots))
    common = [
        "speculative=null",
        "rollout={maxSurge: 0, maxUnavailable: 1}",
        *(rf"{role}.resources.limits.example\.com/slot=1" for role in ("prefill", "decode")),
    ]
    other = f"decode.podTemplate.spec.volumes=[{{name: pdserve-model, hostPath: {{path: {models}/other}}}}]"
    namespace.apply(served(models, *common, other))

    assert "model.weights: prefill has" in cause(namespace, "HandshakeRefused")
    wait_for_reason(namespace, "Ready", "NoCompatiblePair")
    prefill = pods(namespace, "prefill").keys()

    namespace.apply(served(models, *common))
    namespace.wait("pdd/demo")
    with client_of(namespace) as client:
        assert "".join(stream_text(client, seed=0))
    assert pods(namespace, "prefill").keys() == prefill

    # Only the pair that served is pinned, and a container that starts from now on is held to it.
    found = namespace.get("pddeployments", "demo")["status"]
    pins = namespace.get("configmaps", "demo-pinned-weights")["data"]
    assert json.loads(pins[found["revision"]])["weights"] == found["weights"]["fingerprint"]
    namespace.apply(served(models, *common, other))
    assert "changed after this deployment began to serve" in cause(namespace, "StartFailed")
