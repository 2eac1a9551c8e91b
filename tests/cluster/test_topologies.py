"""One deployment's life under load: it is split, then paired, then colocated."""

import json

import pytest
import requests

from tests.cluster.harness.cluster import eventually
from tests.cluster.prometheus import run_prometheus
from tests.cluster.serving import Traffic, change, metric, pods, reference, served, settle


@pytest.fixture(scope="module")
def demo(module_namespace, models):
    module_namespace.apply(served(models))
    module_namespace.wait("pdd/demo")
    with Traffic(module_namespace, reference(models)[1]):
        yield module_namespace


def roles(demo):
    headers = {"Authorization": f"Bearer {demo.secret('demo-api-key', 'api-key')}"}
    workers = requests.get(f"{demo.url('demo-router')}/workers", headers=headers, timeout=60).json()
    return sorted(each["role"] for each in workers if each["state"] == "ready")


def test_a_split_deployment_becomes_one_paired_pod(demo, cluster, tmp_path):
    change(demo, topology="paired")
    found = settle(demo)
    [pod] = pods(demo).values()
    assert "prefill" not in found and found["decode"]["readyReplicas"] == 1
    assert roles(demo) == ["decode", "prefill"] and metric(pod, "pdserve_kv_transfer_bytes_total")
    eventually(
        lambda: [each["metadata"]["name"] for each in demo.get("pdpools")] == ["demo-decode"], "one pool"
    )
    with run_prometheus(cluster, tmp_path) as prometheus:
        query = (
            f'pdserve_kv_transfer_bytes_total{{namespace="{demo.name}", pod="{pod["metadata"]["name"]}"}} > 0'
        )
        eventually(
            lambda: {labels["component"] for labels, _ in prometheus.instant(query)} == {"prefill", "decode"},
            "Prometheus to scrape both workers",
        )


def test_a_pair_restarts_together(demo):
    [name] = pods(demo)
    [prefill] = [
        each
        for each in demo.process(name).children(recursive=True)
        if json.loads(each.environ()["PDSERVE_LAUNCH"]).get("role") == "prefill"
        and each.cmdline()[-1] == "pdserve_worker"
    ]
    prefill.kill()
    eventually(lambda: pods(demo)[name]["status"]["containerStatuses"][0]["restartCount"], "a restart")
    assert "prefill was ended by signal 9" in demo.logs(name)
    eventually(lambda: roles(demo) == ["decode", "prefill"], "both workers to be back")


def test_the_pair_becomes_two_colocated_workers_which_scale_as_one_pool(demo):
    change(demo, topology="colocated")
    settle(demo)
    assert roles(demo) == ["colocated"] * 2
    demo.kubectl("scale", "pdpool", "demo-decode", "--replicas=1")
    eventually(lambda: len(pods(demo)) == 1, "a worker to go")
    assert settle(demo)["Ready"]["status"] == "True"
