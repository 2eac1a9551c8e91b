"""A real Prometheus for the test cluster, configured from the chart's PodMonitors."""

import contextlib
import copy
import json
import re
import socket
import subprocess

import requests
import yaml

from tests.cluster.harness.cluster import CHART, SYSTEM_NAMESPACE, TOOLS, eventually
from tests.monitoring.queries import RULES_FILE

_TARGET_LABELS = {"namespace": "namespace", "container": "pod_container_name", "pod": "pod_name"}


class Prometheus:
    def __init__(self, url):
        self._url = url

    def get(self, path, **parameters):
        answer = requests.get(f"{self._url}/api/v1/{path}", params=parameters, timeout=60).json()
        assert answer["status"] == "success", (parameters, answer)
        return answer["data"]

    def instant(self, query, time=None):
        """Each series' labels and value."""
        result = self.get("query", query=query, time=time)["result"]
        return [(series["metric"], float(series["value"][1])) for series in result]

    def over_time(self, query, start, end):
        """The same, with an entry for each second."""
        result = self.get("query_range", query=query, start=start, end=end, step=1)["result"]
        return [(series["metric"], float(value)) for series in result for _, value in series["values"]]

    def is_ready(self):
        with contextlib.suppress(requests.ConnectionError):
            return requests.get(f"{self._url}/-/ready", timeout=60).ok


@contextlib.contextmanager
def run_prometheus(cluster, folder, *chart_options):
    chart = cluster.helm(
        *("template", "pdserve", CHART, f"--namespace={SYSTEM_NAMESPACE}", *chart_options),
        "--set=monitoring.podMonitor.enabled=true,monitoring.podMonitor.interval=1s",
        "--show-only=templates/monitoring/pod-monitors.yaml",
    )
    jobs = [
        _job(copy.deepcopy(monitor), endpoint, cluster.environment["KUBECONFIG"])
        for monitor in yaml.safe_load_all(chart.stdout)
        for endpoint in monitor["spec"].pop("podMetricsEndpoints")
    ]
    config = {
        "global": {"evaluation_interval": "2s"},
        "rule_files": [str(RULES_FILE)],
        "scrape_configs": jobs,
    }
    (folder / "config.json").write_text(json.dumps(config))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [TOOLS / "prometheus", "--config.file=config.json", f"--web.listen-address={address}"]
    with subprocess.Popen([*command, "--log.level=warn"], cwd=folder, env=cluster.environment) as process:
        try:
            prometheus = Prometheus(f"http://{address}")
            eventually(prometheus.is_ready, "Prometheus")
            yield prometheus
        finally:
            process.kill()


def _job(monitor, endpoint, kubeconfig):
    """What the Prometheus operator makes of a PodMonitor. A field that is not translated here fails."""
    spec, name = monitor["spec"], f"{monitor['metadata']['name']}/{endpoint['port']}"
    namespaces = spec.pop("namespaceSelector", {"matchNames": [monitor["metadata"]["namespace"]]})
    wanted = {"container_port_name": endpoint.pop("port")}
    wanted |= {"label_" + re.sub(r"\W", "_", k): v for k, v in spec.pop("selector")["matchLabels"].items()}
    relabelings = [
        *(
            {"action": "keep", "sourceLabels": [f"__meta_kubernetes_pod_{k}"], "regex": v}
            for k, v in wanted.items()
        ),
        *({"targetLabel": k, "sourceLabels": [f"__meta_kubernetes_{v}"]} for k, v in _TARGET_LABELS.items()),
        *endpoint.pop("relabelings"),
    ]
    discovery = {"role": "pod", "kubeconfig_file": kubeconfig}
    if not namespaces.get("any"):
        discovery["namespaces"] = {"names": namespaces["matchNames"]}
    job = {
        "job_name": f"podMonitor/{name}",
        "scrape_interval": endpoint.pop("interval"),
        "kubernetes_sd_configs": [discovery],
        "relabel_configs": [
            {k.replace("Label", "_label"): v for k, v in step.items()} for step in relabelings
        ],
    }
    assert not spec and not endpoint
    return job
