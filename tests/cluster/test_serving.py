"""One deployment's life, in order: from its first answer through every kind of change, under load."""

import json
import re
import secrets
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import requests

from tests.cluster.harness.cluster import SYSTEM_NAMESPACE, VERSION, eventually
from tests.cluster.objects import CHILD_KINDS
from tests.cluster.serving import (
    CHAT,
    SEEDS,
    Traffic,
    change,
    client_of,
    is_ready,
    metric,
    pods,
    reference,
    served,
    settle,
    status,
    stream_text,
    wait_for_reason,
)

ROLES = ("prefill", "decode")
LOST = 'pdserve_router_failovers_total{cause="decode_lost"}'
HANDED_OVER = 'pdserve_router_failovers_total{cause="draining"}'
LONG_DRAIN_SECONDS, LONG_STREAM_TOKENS = 15, 400


@pytest.fixture(scope="module")
def demo(module_namespace, models):
    module_namespace.apply(served(models))
    module_namespace.wait("pdd/demo")
    return module_namespace


@pytest.fixture(scope="module")
def clients(demo, models):
    with Traffic(demo, reference(models)[1]) as traffic:
        yield traffic


@pytest.fixture(scope="module")
def secret_values(demo):
    """All that the deployment has had."""
    return [demo.secret("demo-api-key", "api-key"), demo.secret("demo-internal", "secret")]


@pytest.fixture
def traffic(clients):
    with clients.throughout():
        yield


def revision_of(pod):
    return pod["metadata"]["labels"]["pdserve.dev/revision"]


def tokens(pod):
    return metric(pod, "pdserve_generated_tokens_total")


def test_a_chat_gives_the_tokens_of_pdserve_up(demo, models):
    with client_of(demo) as client:
        assert client.chat.completions.create(model="model", **CHAT).choices[0] == reference(models)[0]
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").models.list()
    [decode] = pods(demo, "decode").values()
    assert metric(decode, "pdserve_kv_transfer_bytes_total") and metric(decode, "pdserve_spec_steps_total")

    found = settle(demo)
    assert found["endpoint"] == f"http://demo-router.{demo.name}.svc:8000/v1"
    counts = {"replicas": 1, "readyReplicas": 1, "updatedReplicas": 1}
    assert found["decode"] == counts | {"images": [f"pdserve-worker:{VERSION}"]}
    assert re.search(r"demo +True +Complete +False +1 +1 +model", demo.kubectl("get", "pdd").stdout)
    assert "Serving" in {event["reason"] for event in demo.get("events")}


def test_a_block_size_change_survives_the_operators_death(demo, traffic):
    old, routers = pods(demo), pods(demo, "router")
    system = demo.cluster.namespace(SYSTEM_NAMESPACE)
    [operator] = system.get("pods")

    change(demo, speculative={"blockSize": 3})
    during = wait_for_reason(demo, "Progressing", "RollingOut")
    system.process(operator["metadata"]["name"]).kill()

    assert old.keys() <= pods(demo).keys()
    assert (during["Ready"]["status"], during["Ready"]["reason"]) == ("True", "ServingDuringRollout")
    demo.wait("pdd/demo")
    assert not old.keys() & {name for name, pod in pods(demo).items() if is_ready(pod)}
    revision = settle(demo)["revision"]
    assert (
        {revision_of(pod) for pod in pods(demo).values()} == {revision} != set(map(revision_of, old.values()))
    )
    [decode] = pods(demo, "decode").values()
    eventually(lambda: tokens(decode) >= 200, "the new decode worker to serve more than probes")
    assert system.get("pods")[0]["status"]["containerStatuses"][0]["restartCount"] > 0
    assert pods(demo, "router").keys() == routers.keys()
    eventually(
        lambda: demo.get("configmaps", "demo-pinned-weights")["data"].keys() == {revision},
        "the new revision's pin to replace the old one",
    )


def test_a_revision_that_never_gets_ready_leaves_the_old_one_serving(demo, traffic):
    old = pods(demo)
    with demo.cluster.unpullable("missing:1") as image:
        change(demo, image=image)
        found = wait_for_reason(demo, "Degraded", "ImagePullFailed")
        assert (found["Ready"]["status"], found["Progressing"]["status"]) == ("True", "True")
        assert demo.kubectl(
            "wait", "pdd/demo", "--for=condition=Ready", "--timeout=1s", check=False
        ).returncode
        change(demo, image=None)
        settle(demo)
    assert pods(demo).keys() == old.keys()


def test_a_model_that_cannot_load_never_lends_its_name_to_the_old_weights(demo, traffic):
    workers, [router] = pods(demo), pods(demo, "router")
    change(demo, model={"uri": "./missing"})  # the name follows it
    wait_for_reason(demo, "Degraded", "StartFailed")
    eventually(lambda: router not in pods(demo, "router"), "the routers to roll")
    with client_of(demo) as client:
        assert [model.id for model in client.models.list()] == ["model"]
        with pytest.raises(openai.InternalServerError, match="503"):
            client.chat.completions.create(model="./missing", **CHAT)
    change(demo, model={"uri": "model"})
    settle(demo)
    eventually(lambda: len(pods(demo, "router")) == 1, "the other router to exit")
    assert pods(demo).keys() == workers.keys()


def test_scaling_up_restarts_nothing(demo, traffic):
    old = pods(demo)
    demo.kubectl("scale", "pdpool", "demo-prefill", "demo-decode", "--replicas=2")
    eventually(lambda: all(status(demo)[role]["replicas"] == 2 for role in ROLES), "the new count")
    settle(demo)
    added = [pod for name, pod in pods(demo).items() if name not in old]
    assert (len(pods(demo)), len(added)) == (4, 2)
    for pod in added:
        eventually(lambda pod=pod: metric(pod, "pdserve_kv_transfer_bytes_total"), "a new worker to get work")


def test_adapters_come_and_go_without_a_restart(demo, models, traffic):
    from tests.support.adapters import write_adapter

    for name in ("sql", "dora"):
        write_adapter(models / name, models / "model", use_dora=name == "dora")
    subprocess.run(["chmod", "-R", "a+rX", models], check=True)
    before = pods(demo, "prefill,decode,router").keys()

    change(demo, model={"adapters": [{"name": name, "uri": name} for name in ("sql", "dora")]})
    refused = wait_for_reason(demo, "Progressing", "AdapterRefused")
    assert "adapter 'dora': it sets use_dora" in refused["Degraded"]["message"]
    assert [(each["state"], bool(each["fingerprint"])) for each in refused["adapters"]] == [
        ("Ready", True),
        ("Refused", False),
    ]
    with client_of(demo) as client:
        reply = client.chat.completions.create(model="sql", **CHAT)
        assert reply.model == "sql" and reply.choices[0] != reference(models)[0]
        change(demo, model={"adapters": None})
        assert "adapters" not in settle(demo)
        eventually(lambda: [each.id for each in client.models.list()] == ["model"], "the adapter to go")
    assert pods(demo, "prefill,decode,router").keys() == before


def test_a_change_is_reverted_half_way(demo, traffic):
    first, before, counts = status(demo)["revision"], pods(demo), []

    def ready(role):
        found = [pod for pod in pods(demo, role).values() if is_ready(pod)]
        counts.append(len(found))
        return found

    def serving_revisions():
        return [sorted(map(revision_of, ready(role))) for role in ROLES]

    change(demo, speculative={"blockSize": 4})
    second = status(demo)["revision"]
    eventually(lambda: sum("nodeName" in pod["spec"] for pod in pods(demo).values()) == 6, "a new pair")
    demo.kubectl("cordon", "test-node")  # which holds the rollout at one pair of each revision
    try:
        eventually(lambda: serving_revisions() == [sorted([first, second])] * 2, "the half-way point")
        for decode in ready("decode"):
            eventually(lambda pod=decode: metric(pod, "pdserve_requests_running"), "both revisions to serve")
        change(demo, speculative={"blockSize": 3})
        assert status(demo)["revision"] == first
    finally:
        demo.kubectl("uncordon", "test-node")
    eventually(lambda: serving_revisions() == [[first] * 2] * 2, "the second revision to go")

    settle(demo)
    assert min(counts) == 2
    assert len(before.keys() & pods(demo).keys()) == 2
    assert len(demo.get("deployments")) == 3


def test_scaling_down_waits_for_long_streams(demo, models, traffic):
    """The tiny model is too quick for that, so the worker that is to go runs only for moments."""
    [router], (name, leaving) = pods(demo, "router").values(), pods(demo, "decode").popitem()
    demo.kubectl("annotate", "pod", name, "controller.kubernetes.io/pod-deletion-cost=-1")
    process = demo.process(name)

    def glimpse(sample="pdserve_requests_running"):
        """An answer shows that its event loop has turned, and so has sent its heartbeats."""
        process.resume()
        value = metric(leaving, sample)
        process.suspend()
        return value

    def is_draining():
        glimpse()
        return "draining" in demo.logs(name)

    with client_of(demo) as client, ThreadPoolExecutor(32) as pool:
        streams = []

        def has_a_long_stream():
            if glimpse() + glimpse("pdserve_requests_waiting") > len(SEEDS):  # more than the traffic's
                return True
            streams.append(pool.submit(lambda: "".join(stream_text(client, 0, LONG_STREAM_TOKENS))))
            return False

        try:
            eventually(has_a_long_stream, "a long stream on the worker")
            eventually(lambda: glimpse() > len(SEEDS) or not glimpse("pdserve_requests_waiting"), "its start")
            with ThreadPoolExecutor(1) as scaler:  # which may take longer than the worker may be silent
                scaled = scaler.submit(demo.kubectl, "scale", "pdpool", "--all", "--replicas=1")
                eventually(is_draining, "the drain to begin")
            scaled.result()
            handed_over, deadline = metric(router, HANDED_OVER), time.monotonic() + LONG_DRAIN_SECONDS
            while time.monotonic() < deadline:
                time.sleep(LONG_DRAIN_SECONDS / 4)
                assert glimpse()
        finally:
            process.resume()
        [text] = {stream.result() for stream in streams}

    assert len(text) == LONG_STREAM_TOKENS and text.startswith(reference(models)[1][0])
    eventually(lambda: not demo.get("pods", name), "the worker to exit before its deadline", timeout=60)
    settle(demo)
    assert len(pods(demo)) == 2
    assert metric(router, LOST) == 0 and metric(router, HANDED_OVER) <= handed_over + len(SEEDS)


def test_secrets_rotate_without_a_restart(demo, traffic, secret_values):
    """The next test's new worker then has to link to the old router and prefill, with the new secret."""

    def processes():
        return {name: demo.process(name).pid for name in pods(demo, "prefill,decode,router")}

    def accepts(urls, value):
        headers = {"Authorization": f"Bearer {value}"}
        return {requests.get(url, headers=headers, timeout=60).status_code != 401 for url in urls}

    def store(name, key, *values):
        patch = json.dumps({"stringData": {key: "\n".join(values)}})
        demo.kubectl("patch", "secret", name, "--patch-file=/dev/stdin", stdin=patch)

    before, router = processes(), [f"{demo.url('demo-router')}/v1/models"]
    inner = [f"http://{pod['status']['podIP']}:8000/any" for pod in pods(demo).values()]
    inner += [f"http://{pod['status']['podIP']}:8001/fleet" for pod in pods(demo, "router").values()]
    key, old = secret_values
    second_key, new = secrets.token_hex(), secrets.token_hex()
    secret_values += [second_key, new]
    assert accepts(router, second_key) == accepts(inner, new) == {False}

    store("demo-api-key", "api-key", key, second_key)
    store("demo-internal", "secret", old, new)
    eventually(lambda: accepts(router, second_key) == accepts(inner, new) == {True}, "the added values")
    assert accepts(router, key) == accepts(inner, old) == {True}
    store("demo-api-key", "api-key", key)
    store("demo-internal", "secret", new)
    eventually(lambda: accepts(router, second_key) == accepts(inner, old) == {False}, "their revocation")
    assert processes() == before


def test_the_only_decode_worker_is_deleted_in_mid_stream(demo, traffic):
    [(name, decode)], [router] = pods(demo, "decode").items(), pods(demo, "router").values()
    eventually(lambda: metric(decode, "pdserve_requests_running"), "a request on the worker")
    demo.kubectl("delete", "pod", name, "--wait=false")

    wait_for_reason(demo, "Ready", "NoWorkers")
    wait_for_reason(demo, "Ready", "Serving")
    [replacement] = [pod for other, pod in pods(demo, "decode").items() if other != name]
    eventually(lambda: tokens(replacement), "the replacement to serve")
    assert pods(demo, "router").keys() == {router["metadata"]["name"]}


def test_the_only_decode_worker_is_killed_in_mid_stream(demo, traffic):
    [(name, decode)], [router] = pods(demo, "decode").items(), pods(demo, "router").values()
    process = demo.process(name)
    eventually(lambda: metric(decode, "pdserve_requests_running"), "a request on the worker")
    process.kill()
    eventually(lambda: metric(router, LOST), "requests to fail over")
    assert (
        "exited with code 137" in wait_for_reason(demo, "Degraded", "ContainerFailed")["Degraded"]["message"]
    )
    settle(demo)


def test_rolling_the_routers_restarts_no_worker(demo, traffic):
    workers, [old] = pods(demo), pods(demo, "router")
    change(demo, router={"podTemplate": {"metadata": {"annotations": {"rolled": "once"}}}})
    eventually(lambda: old not in pods(demo, "router"), "the old router to go")
    settle(demo)
    assert re.search(r"draining [1-9] requests", demo.logs(old))
    assert pods(demo).keys() == workers.keys()


def test_no_secret_shows_in_an_object_a_log_or_a_process(demo, secret_values):
    kinds = {"pddeployments", "events", "pods", *CHILD_KINDS} - {"secrets"}
    running = [demo.process(name) for name in pods(demo, "prefill,decode,router")]
    places = {
        "objects": json.dumps([demo.get(kind) for kind in kinds]),
        "logs": demo.logs() + demo.cluster.namespace(SYSTEM_NAMESPACE).logs(),
        "processes": json.dumps([(process.cmdline(), process.environ()) for process in running]),
    }
    assert all("demo" in text for text in places.values())
    assert not [place for place, text in places.items() if any(value in text for value in secret_values)]
