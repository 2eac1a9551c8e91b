"""The router's Prometheus metrics. No label takes its value from a client."""

import itertools
from bisect import bisect_left
from collections.abc import Iterator
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from pdserve_api.wire import ReturnCause

DECODE_LOST = "decode_lost"

_PREFIX = "pdserve_router_"
_COMPLETION_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
_WATCHED_STATUSES = (200, 429, 500, 503)
_TOKEN_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5, 10)
_REQUEST_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


class TokenMetrics(Collector):
    """Holds the two metrics that every token changes, as plain numbers: the client's take a lock."""

    def __init__(self) -> None:
        self.count = 0
        self.waits = [0] * (len(_TOKEN_BUCKETS) + 1)
        self.waited = 0.0

    def collect(self) -> Iterator[Metric]:
        yield CounterMetricFamily(_PREFIX + "completion_tokens", "Tokens given to clients.", self.count)
        bounds = [*map(floatToGoString, _TOKEN_BUCKETS), "+Inf"]
        yield HistogramMetricFamily(
            _PREFIX + "inter_token_latency_seconds",
            "Time between a choice's tokens, shared among those that came together.",
            list(zip(bounds, itertools.accumulate(self.waits), strict=True)),
            self.waited,
        )


class Metrics:
    """Holds the router's counters, gauges and histograms."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.requests = self._counter("requests_total", "Finished HTTP requests.", "route", "status")
        self.prompt_tokens = self._counter("prompt_tokens_total", "Prompt tokens of answered requests.")
        self.tokens = TokenMetrics()
        self.registry.register(self.tokens)
        self.failovers = self._counter(
            "failovers_total", "Times that a choice had to resume because a worker failed or left.", "cause"
        )
        self.tenant_requests = self._counter(
            "tenant_requests_total", "Finished POST requests, by their key's name.", "tenant", "status"
        )
        self.tenant_limited = self._counter(
            "tenant_limited_total", "Requests that got 429 for a limit of their own tenant.", "tenant"
        )
        self.tenant_tokens = self._counter(
            "tenant_tokens_total",
            "Tokens of finished requests: `prompt`, the `cached` among those, and `completion`.",
            "tenant",
            "kind",
        )
        self.prefix_misses = self._counter(
            "prefix_misses_total", "Requests whose prompt was not wholly cached, by the cause.", "reason"
        )
        self.revision_attempts = self._counter(
            "revision_attempts_total",
            "Choices that a revision finished (ok), or refused or lost (failed). Only on a cluster.",
            "revision",
            "result",
        )
        self.time_to_first_token = self._histogram(
            "time_to_first_token_seconds",
            "From a request's arrival to each choice's first token.",
            _REQUEST_BUCKETS,
        )
        self.request_duration = self._histogram(
            "request_duration_seconds",
            "From a request's arrival to each choice's last token.",
            _REQUEST_BUCKETS,
        )
        self.open_requests = self._gauge(
            "open_requests", "Requests to generate or tokenise whose reply is not yet fully sent."
        )
        self.open_connections = self._gauge("open_connections", "Clients' connections, idle ones included.")
        self.memory_usage = self._gauge(
            "memory_usage_ratio", "Share of the budget for requests that is in use."
        )
        self.ready_workers = self._gauge("ready_workers", "Linked workers that take new requests.", "role")
        # Under the names that the Gateway API inference extension reads by default.
        self.waiting = self._vllm_gauge("num_requests_waiting", "Choices that wait for their first token.")
        self.running = self._vllm_gauge("num_requests_running", "Choices that workers are decoding.")
        self.kv_usage = self._vllm_gauge("kv_cache_usage_perc", "Share of the decode caches in use, 0 to 1.")
        for cause in {DECODE_LOST, *get_args(ReturnCause)} - {"invalid"}:
            self.failovers.labels(cause)  # so that `rate` sees the first one
        for route, status in itertools.product(_COMPLETION_ROUTES, _WATCHED_STATUSES):
            self.requests.labels(route, status)

    def count_attempt(self, revision: str, result: str) -> None:
        self.revision_attempts.labels(revision, "failed")  # so that `rate` sees the first one
        self.revision_attempts.labels(revision, result).inc()

    def _counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(_PREFIX + name, description, labels, registry=self.registry)

    def _gauge(self, name: str, description: str, *labels: str) -> Gauge:
        return Gauge(_PREFIX + name, description, labels, registry=self.registry)

    def _vllm_gauge(self, name: str, description: str) -> Gauge:
        return Gauge(f"vllm:{name}", description, registry=self.registry)

    def _histogram(self, name: str, description: str, buckets: tuple[float, ...]) -> Histogram:
        return Histogram(_PREFIX + name, description, buckets=buckets, registry=self.registry)


class RequestMeter:
    """Records one choice's tokens and latencies."""

    __slots__ = ("_arrived", "_metrics", "_previous", "_prompt_tokens", "_tokens")

    def __init__(self, metrics: Metrics, arrived: float, prompt_tokens: int) -> None:
        self._metrics = metrics
        self._tokens = metrics.tokens
        self._arrived = arrived
        self._prompt_tokens = prompt_tokens
        self._previous: float | None = None

    def record(self, now: float, tokens: int, finished: bool) -> None:
        totals = self._tokens
        if self._previous is None:
            self._metrics.time_to_first_token.observe(now - self._arrived)
            self._metrics.prompt_tokens.inc(self._prompt_tokens)
        elif tokens:  # those that came together share the wait
            wait = now - self._previous
            totals.waits[bisect_left(_TOKEN_BUCKETS, wait / tokens)] += tokens
            totals.waited += wait
        self._previous = now
        totals.count += tokens
        if finished:
            self._metrics.request_duration.observe(now - self._arrived)
