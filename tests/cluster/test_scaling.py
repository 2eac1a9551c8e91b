"""One autoscaled deployment's life, in order: it grows, shrinks, tries a bad canary, sleeps and wakes."""

import itertools

import pytest
import requests

from tests.cluster.harness.cluster import eventually, manifest
from tests.cluster.serving import (
    Traffic,
    change,
    client_of,
    is_ready,
    metric,
    pods,
    status,
    stream_text,
    wait_for_reason,
)

# Only the batch of two can be too small, however slow the machine is.
AUTOSCALING = (
    "autoscaling={maxGPUs: 3, minReplicas: 0, ttftSeconds: 600, itlSeconds: 60, scaleDownSeconds: 2}"
)


@pytest.fixture(scope="module")
def demo(module_namespace, models):
    volume = f"model.volume.hostPath.path={models}"
    module_namespace.apply(manifest("demo", volume, AUTOSCALING, "decode.maxBatchTokens=2"))
    module_namespace.wait("pdd/demo")
    return module_namespace


def event(demo, reason):
    def messages():
        return [each["message"] for each in demo.get("events") if each["reason"] == reason]

    return eventually(messages, f"the Event {reason}")[0]


def test_it_grows_under_load_and_shrinks_while_a_client_streams(demo):
    [first], [router] = pods(demo, "decode"), pods(demo, "router").values()
    with client_of(demo) as client:
        expected = "".join(stream_text(client, 0))
        with Traffic(demo):
            assert "scaled decode from 1 to 2" in event(demo, "ScaledUp")

            def added():
                return [pod for name, pod in pods(demo, "decode").items() if name != first and is_ready(pod)]

            [second] = eventually(added, "a second decode worker")
            eventually(lambda: metric(second, "pdserve_generated_tokens_total"), "it to get work")

        def has_shrunk():
            assert "".join(stream_text(client, 0)) == expected
            return len(pods(demo, "decode")) == 1

        eventually(has_shrunk, "a decode worker to go")
    assert "scaled decode from 2 to 1" in event(demo, "ScaledDown")
    assert metric(router, 'pdserve_router_failovers_total{cause="decode_lost"}') == 0


def test_a_canary_whose_requests_fail_loses_its_traffic(demo):
    """It has room for the probe and for short replies only."""
    stable, old, numbers = status(demo)["revision"], pods(demo), itertools.count()
    url, key = f"{demo.url('demo-router')}/v1/completions", demo.secret("demo-api-key", "api-key")

    def ask(tokens):
        body = {"model": "model", "prompt": str(next(numbers)), "max_tokens": tokens, "ignore_eos": True}
        response = requests.post(url, json=body, headers={"Authorization": f"Bearer {key}"}, timeout=60)
        return response.headers.get("Pdserve-Revision") if response.ok else response.status_code

    change(demo, kvCache={"pageSize": 8}, model={"maxContext": 24}, rollout={"canary": {"percent": 50}})
    candidate = wait_for_reason(demo, "Progressing", "CanaryHeld")["revision"]
    assert {ask(2) for _ in range(20)} == {stable, candidate}

    def is_rejected():
        assert {ask(30) for _ in range(4)} <= {stable, 400}
        return status(demo)["Degraded"]["reason"] == "RevisionFailing"

    eventually(is_rejected, "the canary to be rejected")
    assert f"revision {candidate} lost its traffic to {stable}" in event(demo, "RevisionFailing")
    eventually(lambda: pods(demo).keys() == old.keys(), "its workers to go")
    assert {ask(30) for _ in range(10)} == {stable}


def test_it_sleeps_and_a_request_wakes_the_stable_revision(demo):
    [router] = pods(demo, "router")
    with client_of(demo) as client:
        expected = "".join(stream_text(client, 1))
        change(demo, autoscaling={"idleSeconds": 2})
        wait_for_reason(demo, "Ready", "ScaledToZero")
        eventually(lambda: not pods(demo), "the workers to exit")
        assert "".join(stream_text(client, 1)) == expected
    assert event(demo, "Sleeping") and event(demo, "Waking")
    assert list(pods(demo, "router")) == [router]
    assert status(demo)["Degraded"]["reason"] == "RevisionFailing"
