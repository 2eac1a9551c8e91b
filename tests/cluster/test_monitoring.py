"""A real Prometheus scrapes a deployment that speculates, retracts and fails over, and answers the panels."""

import json
import math
import re
import time
from concurrent.futures import ThreadPoolExecutor
from string import Template
from types import SimpleNamespace

import pytest
import requests

from tests.cluster.harness.cluster import SYSTEM_NAMESPACE, eventually
from tests.cluster.prometheus import run_prometheus
from tests.monitoring.queries import ALERTS, DASHBOARDS, selectors, targets

# Decode's cache holds one whole answer and never two. So of two requests that start together, the
# younger must give way, and cannot return until the older has ended: one retraction for each pair.
CACHE_TOKENS, ANSWER_TOKENS, PAIRS = 512, 480, 3
BLOCK_SIZE = 5


class Demo:
    def __init__(self, namespace, models):
        self.namespace = namespace
        spec = {
            "model": {"uri": "model", "architecture": "llama", "volume": {"hostPath": {"path": str(models)}}},
            "speculative": {
                "method": "dspark",
                "draft": "draft",
                "blockSize": BLOCK_SIZE,
                "verify": "static",
            },
            "kvCache": {"hostMemory": "4Mi"},
            "prefill": {"kvCacheTokens": 2 * CACHE_TOKENS},
            "decode": {"kvCacheTokens": CACHE_TOKENS},
        }
        header = {"apiVersion": "pdserve.dev/v1alpha1", "kind": "PDDeployment", "metadata": {"name": "demo"}}
        namespace.apply(header | {"spec": spec})
        namespace.wait("pdd/demo")
        self._url = namespace.url("demo-router") + "/v1/completions"
        self._headers = {"Authorization": "Bearer " + namespace.secret("demo-api-key", "api-key")}

    def pod(self, role):
        [pod] = self.namespace.get("pods", labels=f"pdserve.dev/role={role}")
        return pod

    def process(self, role):
        return self.namespace.process(self.pod(role)["metadata"]["name"])

    def ask(self, seed):
        """The number of tokens in each chunk of the stream."""
        body = {"prompt": "Once", "max_tokens": ANSWER_TOKENS, "temperature": 0.7, "seed": seed}
        body |= {"stream": True, "ignore_eos": True, "return_token_ids": True}
        response = requests.post(self._url, json=body, headers=self._headers, timeout=300)
        events = re.findall(rb"^data: (\{.*)$", response.content, re.MULTILINE)
        sizes = [len(json.loads(event)["choices"][0]["token_ids"]) for event in events]
        assert sum(sizes) == ANSWER_TOKENS, response.text[-500:]
        return sizes

    def ask_together(self, seeds, meanwhile=lambda: None):
        """Prefill is held until all the requests have their pages on decode."""
        prefill, metrics = (
            self.process("prefill"),
            f"http://{self.pod('decode')['status']['podIP']}:8000/metrics",
        )
        with ThreadPoolExecutor(len(seeds)) as pool:
            prefill.suspend()
            try:
                answers = pool.map(self.ask, seeds)
                waiting = f"pdserve_requests_waiting {len(seeds)}.0"
                eventually(lambda: waiting in requests.get(metrics, timeout=60).text, "the requests to wait")
                meanwhile()
            finally:
                prefill.resume()
            return list(answers)


def next_scrape(prometheus, demo):
    """Waits until every pod has been scraped anew, and returns the time of decode's sample."""
    now, mine = time.time(), f'namespace=~"{demo.namespace.name}|{SYSTEM_NAMESPACE}"'

    def scraped():
        found = prometheus.instant(f"timestamp(up{{{mine}}}) > {now} and up == 1")
        times = {labels.get("component", "operator"): value for labels, value in found}
        return len(times) == 4 and times["decode"]

    return eventually(scraped, "Prometheus to scrape the operator, the router and both workers")


@pytest.fixture(scope="module")
def run(cluster, module_namespace, models, tmp_path_factory):
    with run_prometheus(cluster, tmp_path_factory.mktemp("prometheus")) as prometheus:
        demo = Demo(module_namespace, models)
        start = next_scrape(prometheus, demo) - 0.5
        streams = [demo.ask(seed=0)]
        for pair in range(PAIRS):
            streams += demo.ask_together([2 * pair + 1, 2 * pair + 2])
        before_crash = next_scrape(prometheus, demo)
        demo.ask_together([0], meanwhile=demo.process("decode").kill)
        end = next_scrape(prometheus, demo)
        yield SimpleNamespace(
            prometheus=prometheus, demo=demo, streams=streams, start=start, before_crash=before_crash, end=end
        )


def interpolate(run, dashboard, query, end, **choices):
    """As Grafana would, with "All" revisions and pods, and the time from the run's start to `end`."""
    namespace = run.demo.namespace.name if dashboard == "pdserve" else SYSTEM_NAMESPACE
    values = {"namespace": namespace, "deployment": "demo", "revision": ".*", "pod": ".*"}
    values |= {"__rate_interval": "10s", "__range": f"{round(1000 * (end - run.start))}ms"}
    return Template(query).substitute(values | choices)


def answer(run, dashboard, target, end, **choices):
    query = interpolate(run, dashboard, target["expr"], end, **choices)
    if target["instant"]:
        return run.prometheus.instant(query, end)
    return run.prometheus.over_time(query, run.start, end)


def panel(run, title, end=None):
    """The panel's first query, by default up to the crash."""
    target = next(target for name, target in targets("pdserve") if name == title)
    return answer(run, "pdserve", target, end or run.before_crash)


def accepted_by_step(streams):
    """A chunk is one step: its accepted tokens and one more. With one token to go, nothing is drafted."""
    return [size - 1 for sizes in streams for size in (sizes[1:-1] if sizes[-1] == 1 else sizes[1:])]


@pytest.mark.parametrize("dashboard", DASHBOARDS)
def test_every_panel_has_data_with_the_labels_of_its_legend(run, dashboard):
    for title, target in targets(dashboard):
        points = [labels for labels, value in answer(run, dashboard, target, run.end) if math.isfinite(value)]
        legend = set(re.findall(r"\{\{(\w+)\}\}", target["legendFormat"]))
        assert points and all(set(labels) == legend for labels in points), title


@pytest.mark.parametrize("dashboard", DASHBOARDS)
def test_every_selector_offers_what_is_running_and_narrows_the_panels(run, dashboard):
    workers = [run.demo.pod(role)["metadata"] for role in ("prefill", "decode")]
    expected = {
        "namespace": run.demo.namespace.name if dashboard == "pdserve" else SYSTEM_NAMESPACE,
        "deployment": "demo",
        "revision": workers[0]["labels"]["pdserve.dev/revision"],
        "pod": workers[1]["name"],
    }
    for variable in DASHBOARDS[dashboard]["templating"]["list"][1:]:
        name = variable["name"]
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        match = {"match[]": interpolate(run, dashboard, selector, run.end)}
        assert expected[name] in run.prometheus.get(f"label/{label}/values", **match)
        for title, target in targets(dashboard):
            if name in ("namespace", "deployment") or "pdserve_router_" not in target["expr"]:
                assert not answer(run, dashboard, target, run.end, **{name: "other"}), (name, title)


def test_the_acceptance_panels_agree_with_the_streams(run):
    accepted = accepted_by_step(run.streams)
    assert sum(accepted) > 100
    [(_, length)] = panel(run, "Acceptance length")
    # `increase` extrapolates a counter back to zero, which adds the router's probe.
    assert length == pytest.approx(1 + sum(accepted) / len(accepted), abs=0.002)
    by_position = {int(labels["position"]): share for labels, share in panel(run, "Acceptance by position")}
    assert by_position == pytest.approx(
        {n: sum(count >= n for count in accepted) / len(accepted) for n in range(1, BLOCK_SIZE + 1)},
        abs=0.002,
    )


def test_the_retraction_panels_agree_with_what_the_cache_forced(run):
    assert panel(run, "Retractions") == [({}, pytest.approx(PAIRS, rel=0.01))]
    [(_, each)] = panel(run, "Retractions per request")
    assert len(run.streams) - 0.01 <= PAIRS / each <= len(run.streams) + 1.01  # with at most the probe
    retracting = {labels["pod"] for labels, rate in panel(run, "Retractions by pod") if rate}
    assert retracting == {run.demo.pod("decode")["metadata"]["name"]}
    assert max(share for _, share in panel(run, "Prefill spent on resumes")) > 0.8  # the probe has 44 tokens


def test_the_failover_panel_shows_the_crash_and_nothing_before_it(run):
    def causes(end):
        return {labels["cause"] for labels, rate in panel(run, "Failovers by cause", end) if rate}

    assert causes(run.before_crash) == set()
    assert "decode_lost" in causes(run.end)


def test_the_alerts_read_series_that_exist_and_notice_the_retractions(run):
    for name, rule in ALERTS.items():
        for selector in selectors(rule["expr"]):
            series = "".join(selector).replace('reason="ScaledToZero"', 'reason="Serving"')  # as this one is
            assert run.prometheus.get("series", **{"match[]": series}), (name, selector)
    pending = f'ALERTS{{alertname="PDServeRetractionsHigh", namespace="{run.demo.namespace.name}"}}'
    eventually(lambda: run.prometheus.instant(pending), "the alert to be pending", 60)


def test_promtool_finds_no_fault_in_any_pods_metrics(run, cluster):
    pods = run.prometheus.instant(f'up{{namespace=~"{run.demo.namespace.name}|{SYSTEM_NAMESPACE}"}}')
    assert len(pods) >= 4
    for labels, _ in pods:
        response = requests.get(f"http://{labels['instance']}/metrics", timeout=60)
        assert "pdserve_" in response.text
        # The inference gateway reads three gauges under vLLM's names, whose colon promtool rejects.
        cluster.run("promtool", "check", "metrics", stdin=response.text.replace("vllm:", "vllm_"))
