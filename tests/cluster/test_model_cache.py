"""A Job fills `model.cache` while workers wait, and an HPA scales routers."""

import yaml

from tests.cluster.harness.cluster import ROOT, eventually, manifest
from tests.cluster.harness.inputs import HUB_PORT
from tests.cluster.objects import SHORT_DRAIN, unscheduled
from tests.cluster.serving import CHAT, client_of, pods, status, wait_for_reason
from tests.support.hub import serve_hub


def offer_volume(namespace, folder):
    """As a provisioner would: empty, and writable only by root."""
    folder.mkdir(mode=0o755)
    source = {
        "capacity": {"storage": "1Gi"},
        "accessModes": ["ReadWriteMany"],
        "hostPath": {"path": str(folder)},
    }
    header = {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": namespace.name}}
    namespace.apply(header | {"spec": source | {"storageClassName": "shared"}})


def start_router_hpa(namespace):
    """It has no metrics here, but raises the count to its minimum. Its first look comes after 15 s."""
    hpa = yaml.safe_load((ROOT / "examples/autoscaling/routers.yaml").read_text())
    hpa["spec"]["scaleTargetRef"]["name"] = "idle-router"
    namespace.apply(unscheduled("idle"))
    eventually(lambda: namespace.get("deployments", "idle-router"), "the routers")
    namespace.apply(hpa)


def test_a_killed_job_resumes_and_workers_then_start_without_the_hub(cluster, models, tmp_path):
    files = {file.name: file.read_bytes() for file in (models / "model").iterdir()}
    total, volume = sum(map(len, files.values())), tmp_path / "volume"
    cached = "model.cache={size: 1Gi, storageClassName: shared}"
    with cluster.temporary_namespace("cached", level="restricted") as namespace:
        start_router_hpa(namespace)
        offer_volume(namespace, volume)
        with serve_hub(files, HUB_PORT) as hub:
            hub.stalled.add("model.safetensors")
            namespace.apply(manifest("demo", "model.uri=owner/model", cached, *SHORT_DRAIN))
            small = total - len(files["model.safetensors"])
            eventually(lambda: status(namespace).get("cache", {}).get("filledBytes") == small, "progress")
            filling = wait_for_reason(namespace, "Progressing", "FillingCache")["cache"]
            assert (filling["state"], filling["totalBytes"]) == ("Filling", total)
            assert not [name for name in pods(namespace) if name.startswith("demo")]
            assert not list(volume.glob(f"checkpoints/*/{hub.commit}"))

            [job] = pods(namespace, "download")
            namespace.process(job).kill()
            hub.requests.clear()
            hub.stalled.clear()
            eventually(lambda: status(namespace)["cache"]["state"] == "Filled", "the fill")
            fetched = [path for method, path in hub.requests if method == "GET" and "/resolve/" in path]
            assert [path.rpartition("/")[2] for path in fetched] == ["model.safetensors"]

        namespace.wait("pddeployment/demo")
        with client_of(namespace) as client:
            assert client.chat.completions.create(model="owner/model", **CHAT).choices[0].message.content
        eventually(lambda: status(namespace)["weights"]["commit"] == hub.commit, "the pin")
        assert status(namespace)["cache"]["filledBytes"] == total

        eventually(lambda: status(namespace, "idle")["router"]["replicas"] == 2, "the HPA")
        namespace.apply(unscheduled("idle", "router.logLevel=debug"))
        assert status(namespace, "idle")["router"]["replicas"] == 2
        assert namespace.get("deployments", "idle-router")["spec"]["replicas"] == 2
