"""Lists the Prometheus metrics of the router, the workers and the operator, from their registries."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry

from pdserve_operator.metrics import Metrics as OperatorMetrics
from pdserve_router.metrics import Metrics as RouterMetrics
from pdserve_worker.serving.metrics import Metrics as WorkerMetrics
from scripts.reference.markdown import document, table

_INTRODUCTION = """
# Metrics

Routers, workers and the operator serve these Prometheus metrics at `/metrics`, beside the standard `process_`
ones. [Monitoring](../guides/monitoring.md) describes the dashboards and alerts that use them.
"""
_ROUTER = """
## Router

The three `vllm:` gauges have the names that the Gateway API inference extension reads.
"""
_WORKERS = """
## Workers

A worker's address is the `url` that the router's `/workers` lists. A colocated worker reports for both
roles. Where both roles count the same requests or bytes, do not add them.
"""
_ACCEPTANCE = """
The acceptance length of speculative decoding is:

```promql
1 + sum(rate(pdserve_spec_accepted_tokens_total[5m])) / sum(rate(pdserve_spec_steps_total[5m]))
```
"""
_OPERATOR = """
## Operator

Each operator pod serves these on port 8080.
"""

_BY_ROLE = {
    "both": "requests_running requests_waiting kv_usage_ratio prefix_cache_tokens queue_time_seconds "
    "kv_transfer_bytes_total kv_transfer_failures_total handshakes_total",
    "prefill": "images_total kv_transfer_time_seconds prefilled_tokens_total recomputed_tokens_total "
    "prefix_cache_queried_tokens_total prefix_cache_hit_tokens_total host_cache_tokens "
    "host_cache_capacity_tokens host_cache_stored_tokens_total host_cache_loaded_tokens_total",
    "decode": "generated_tokens_total time_to_first_token_seconds inter_token_latency_seconds "
    "retractions_total spec_steps_total spec_proposed_tokens_total spec_accepted_tokens_total "
    "spec_accepted_by_position_total",
}
# The role that reports each of a worker's metrics. A new metric needs an entry.
WORKER_ROLES = {f"pdserve_{name}": role for role, names in _BY_ROLE.items() for name in names.split()}

# What the page adds to a metric's own help.
NOTES = {
    "pdserve_router_requests_total": "An unknown route counts as `other`. A client that left has the status "
    "`499`, and a stream that failed has the status of its error.",
    "pdserve_router_prompt_tokens_total": "They are counted as in `usage`.",
    "pdserve_router_completion_tokens_total": "They are counted as in `usage`.",
    "pdserve_router_failovers_total": "The cause is `decode_lost` (also for a colocated worker), "
    "`prefill_lost`, `prefill_unavailable`, `draining` or `adapter_missing`.",
    "pdserve_router_time_to_first_token_seconds": "Each choice is one sample.",
    "pdserve_router_request_duration_seconds": "Each choice is one sample.",
    "pdserve_router_open_requests": "Probes and listings do not count.",
    "vllm:num_requests_waiting": "Each router counts its own.",
    "vllm:num_requests_running": "Each router counts its own.",
    "vllm:kv_cache_usage_perc": "It is the mean over the decode workers.",
    "pdserve_kv_usage_ratio": "Pages that are only cached count as free, so it is 0 when idle.",
    "pdserve_handshakes_total": "The result is `accepted` or `refused`.",
    "pdserve_spec_accepted_by_position_total": "Positions start at 1.",
    "pdserve_inter_token_latency_seconds": "With speculation, one emission may hold several tokens.",
    "pdserve_kv_transfer_time_seconds": "Most of it overlaps with computing.",
}


def page() -> str:
    headings = ("name and labels", "type", "meaning")
    workers = ([*row, WORKER_ROLES[name]] for name, row in _rows(WorkerMetrics(1).registry))
    # The gauge of conditions has labels only while there is a deployment.
    condition = {"type": "Ready", "reason": "Serving", "status": "True"}
    deployment = {"metadata": {"namespace": "any", "name": "any"}, "status": {"conditions": [condition]}}
    return document(
        _INTRODUCTION,
        _ROUTER,
        table(headings, (row for _, row in _rows(RouterMetrics().registry))),
        _WORKERS,
        table((*headings, "role"), workers),
        _ACCEPTANCE,
        _OPERATOR,
        table(headings, (row for _, row in _rows(OperatorMetrics(lambda: [deployment]).registry))),
    )


def _rows(registry: CollectorRegistry) -> Iterator[tuple[str, list[str]]]:
    for family in registry.collect():
        if family.name.startswith("process_"):
            continue
        name = family.name + "_total" * (family.type == "counter")
        if family.samples:
            labels = [label for label in family.samples[0].labels if label != "le"]
        else:  # the client has no public way to ask an unused metric for its labels
            labels = vars(registry._names_to_collectors[name])["_labelnames"]
        selector = f"{name}{{{','.join(labels)}}}" if labels else name
        yield name, [f"`{selector}`", family.type, f"{family.documentation} {NOTES.get(name, '')}".strip()]
