"""promtool evaluates each alert on series that must and must not fire it, and helm renders them."""

import json
import re
import subprocess
from string import Template

import pytest
import yaml

from tests.cluster.harness.cluster import CHART, TOOLS
from tests.monitoring.queries import ALERTS, DASHBOARDS, RULES_FILE, targets

DEMO = {"namespace": "team", "deployment": "demo"}
MINUTES = 60


def series(name, values, **labels):
    """One sample a minute; a number is a steady increase for each minute."""
    values = values if isinstance(values, str) else f"0+{values}x{MINUTES}"
    pairs = ",".join(f'{key}="{value}"' for key, value in (DEMO | labels).items() if value)
    return {"series": f"{name}{{{pairs}}}", "values": values}


def steady(value):
    return f"{value}+0x{MINUTES}"


def step_at(minute):
    return f"0+0x{minute - 1} 1+0x{MINUTES - minute}"


def requests(failing, status="503", route="/v1/chat/completions"):
    name = "pdserve_router_requests_total"
    return [
        series(name, 100, route="/v1/completions", status="200"),
        series(name, failing, route=route, status=status),
    ]


def limited(count):
    return [series("pdserve_router_tenant_limited_total", count, tenant="a")]


def acceptance(steps, accepted, revision="new"):
    return [
        series("pdserve_spec_steps_total", steps, revision=revision),
        series("pdserve_spec_accepted_tokens_total", accepted, revision=revision),
    ]


def retractions(count):
    return [
        series("pdserve_retractions_total", count),
        series("pdserve_time_to_first_token_seconds_count", 100),
    ]


def queue(slow, component):
    counts = {"5": 100 - slow, "10": 100, "+Inf": 100}
    return [
        series("pdserve_queue_time_seconds_bucket", n, le=le, component=component) for le, n in counts.items()
    ]


def transfer_failures(values):
    return [series("pdserve_kv_transfer_failures_total", values, component="decode")]


def handshakes(values, result="refused"):
    return [series("pdserve_handshakes_total", values, component="decode", result=result)]


def failovers(values, cause="decode_lost"):
    return [series("pdserve_router_failovers_total", values, cause=cause)]


def scraped(prefill, decode, ready):
    ups = {"prefill": prefill, "decode": decode, "router": 1}
    return [
        *(series("up", steady(up), job="pdserve", component=component) for component, up in ups.items()),
        series("pdserve_router_ready_workers", steady(ready), component="router", role="decode"),
    ]


def condition(name, values, reason="Any"):
    labels = {"namespace": "system", "deployment_namespace": "team", "condition": name, "reason": reason}
    return [series("pdserve_operator_condition", values, **labels)]


def operator(name, values, **labels):
    return [series(f"pdserve_operator_{name}", values, namespace="system", deployment="", **labels)]


# For each alert: its labels, the inputs that fire it after an hour, and those that never do.
CASES = {
    "PDServeRequestsFailing": (
        DEMO,
        [requests(6), requests(6, "429") + condition("Ready", steady(1)), requests(50, "429") + limited(40)],
        [
            requests(50, "429") + limited(50),
            requests(5),
            requests(50, "400"),
            requests(50, "499"),
            requests(50, route="/health"),
            requests(50) + condition("Ready", steady(0), "ScaledToZero"),
        ],
    ),
    "PDServeAcceptanceLow": (
        DEMO | {"revision": "new"},
        [acceptance(600, 100) + acceptance(6000, 12000, "old")],
        [acceptance(600, 150), acceptance(30, 0), acceptance(0, 0)],
    ),
    "PDServeRetractionsHigh": (DEMO, [retractions(6)], [retractions(4), retractions(step_at(30))]),
    "PDServeQueueSlow": (
        DEMO | {"component": "prefill"},
        [queue(15, "prefill") + queue(0, "decode")],
        [queue(5, "prefill"), queue(8, "prefill") + queue(8, "decode")],
    ),
    "PDServeTransfersFailing": (DEMO, [transfer_failures(1)], [transfer_failures(step_at(30))]),
    "PDServeHandshakesRefused": (DEMO, [handshakes(step_at(58))], [handshakes(0), handshakes(1, "accepted")]),
    "PDServeFailoversRepeating": (
        DEMO | {"cause": "decode_lost"},
        [failovers(1)],
        [failovers(step_at(30)), failovers(1, "draining")],
    ),
    "PDServeWorkersNotScraped": (DEMO, [scraped(0, 0, 1)], [scraped(0, 1, 1), scraped(0, 0, 0)]),
    "PDServeNotReady": (
        DEMO,
        [condition("Ready", steady(0))],
        [
            condition("Ready", step_at(12)),
            condition("Degraded", steady(0)),
            condition("Ready", steady(0), "ScaledToZero"),
        ],
    ),
    "PDServeDegraded": (
        DEMO,
        # The second's reason changes every minute, as that of a failing pull does.
        [
            condition("Degraded", steady(1)),
            condition("Degraded", "1 stale " * 31, "One") + condition("Degraded", "stale 1 " * 31, "Other"),
        ],
        [condition("Degraded", steady(0)), condition("Degraded", step_at(50)), condition("Ready", steady(1))],
    ),
    "PDServeReconcileFailing": (
        {"namespace": "system"},
        [operator("reconciles_total", 1, result="error")],
        [
            operator("reconciles_total", step_at(30), result="error"),
            operator("reconciles_total", 1, result="ok"),
        ],
    ),
    "PDServeOperatorDown": (
        {},
        [operator("leader", steady(0)), operator("leader", "1+0x30")],
        [operator("leader", steady(0), pod="a") + operator("leader", steady(1), pod="b")],
    ),
}


def helm_template(*settings):
    options = [f"--set=monitoring.{setting}" for setting in settings]
    command = [TOOLS / "helm", "template", "pdserve", CHART, "--namespace=system", *options]
    return subprocess.run(command, capture_output=True, text=True)


def rendered(kind, *settings):
    result = helm_template(*settings)
    assert result.returncode == 0, result.stderr
    return [item for item in yaml.safe_load_all(result.stdout) if item and item["kind"] == kind]


def promtool(*arguments):
    result = subprocess.run([TOOLS / "promtool", *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("name", ALERTS)
def test_an_alert_fires_when_it_should_and_only_then(name, tmp_path):
    labels, firing, quiet = CASES[name]
    annotations = {
        key: re.sub(r"\{\{ \$labels\.(\w+) \}\}", lambda match: labels[match[1]], text)
        for key, text in ALERTS[name]["annotations"].items()
    }
    alert = {"exp_labels": labels | ALERTS[name]["labels"], "exp_annotations": annotations}
    fires = [{"eval_time": f"{MINUTES}m", "alertname": name, "exp_alerts": [alert]}]
    never = [{"eval_time": f"{minute}m", "alertname": name} for minute in range(MINUTES + 1)]
    tests = [
        {"name": f"{kind} {index}", "interval": "1m", "input_series": inputs, "alert_rule_test": expected}
        for kind, cases, expected in (("firing", firing, fires), ("quiet", quiet, never))
        for index, inputs in enumerate(cases)
    ]
    (tmp_path / "test.json").write_text(json.dumps({"rule_files": [str(RULES_FILE)], "tests": tests}))
    promtool("test", "rules", tmp_path / "test.json")


def test_the_chart_renders_the_rules_and_dashboards_unchanged():
    promtool("check", "rules", "--lint-fatal", RULES_FILE)
    [rules] = rendered("PrometheusRule", "alerts.enabled=true", "alerts.labels.release=stack")
    assert rules["spec"] == yaml.safe_load(RULES_FILE.read_text())
    assert rules["metadata"]["labels"]["release"] == "stack"
    [dashboards] = rendered("ConfigMap", "dashboards.namespace=grafana")
    assert {
        name.removesuffix(".json"): json.loads(text) for name, text in dashboards["data"].items()
    } == DASHBOARDS
    assert dashboards["metadata"]["namespace"] == "grafana"
    assert dashboards["metadata"]["labels"]["grafana_dashboard"] == "1"


def test_an_alert_can_be_left_out_by_its_exact_name():
    [rules] = rendered("PrometheusRule", "alerts.enabled=true", "alerts.disabled={PDServeQueueSlow}")
    kept = {rule["alert"] for group in rules["spec"]["groups"] for rule in group["rules"]}
    assert set(ALERTS) - kept == {"PDServeQueueSlow"}
    assert "there is no alert Slow" in helm_template("alerts.enabled=true", "alerts.disabled={Slow}").stderr


def test_by_default_the_chart_needs_none_of_the_prometheus_operators_crds():
    result = helm_template()
    assert result.returncode == 0
    assert "monitoring.coreos.com" not in result.stdout


def test_the_tenants_panels_add_up_over_routers_and_leave_out_other_deployments(tmp_path):
    def router(name, each_minute, **labels):
        return [
            series(f"pdserve_router_{name}_total", each_minute, component="router", pod=pod, **labels | more)
            for pod, more in [("one", {}), ("two", {}), ("three", {"deployment": "other"})]
        ]

    inputs = [
        *router("tenant_tokens", 90, tenant="a", kind="completion"),
        *router("tenant_tokens", 30, tenant="b", kind="completion"),
        *router("tenant_tokens", 600, tenant="b", kind="prompt"),
        *router("tenant_requests", 45, tenant="a", status="200"),
        *router("tenant_requests", 15, tenant="a", status="429"),
        *router("requests", 30, route="/v1/messages", status="200"),
        *router("requests", 30, route="/v1/responses", status="429"),
        *router("tenant_limited", 15, tenant="a"),
        *router("prefix_misses", 30, reason="evicted"),
    ]
    expected = {
        "Tokens by tenant": {
            'tenant="a",kind="completion"': 1800,
            'tenant="b",kind="completion"': 600,
            'tenant="b",kind="prompt"': 12000,
        },
        "Shares of generated tokens": {'tenant="a"': 0.75, 'tenant="b"': 0.25},
        "Requests by tenant": {'tenant="a"': 2},
        "Refused for a tenant's limit": {'tenant="a"': 0.5},
        "Refused for overload": {"": 0.25},
        "Why prefixes missed": {'reason="evicted"': 1},
    }
    queries = {title: target["expr"] for title, target in targets("pdserve")}
    variables = DEMO | {"__rate_interval": "5m", "__range": "10m"}
    checks = [
        {
            "expr": f"round({Template(queries[title]).substitute(variables)}, 0.25)",
            "eval_time": "30m",
            "exp_samples": [{"labels": f"{{{labels}}}", "value": value} for labels, value in samples.items()],
        }
        for title, samples in expected.items()
    ]
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": checks}
    (path := tmp_path / "test.yaml").write_text(json.dumps({"tests": [test]}))
    promtool("test", "rules", path)
