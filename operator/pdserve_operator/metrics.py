"""The operator's Prometheus metrics."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from pdserve_operator.names import Object

_PREFIX = "pdserve_operator_"


class Metrics:
    """Holds the operator's metrics and their registry."""

    def __init__(self, resources: Callable[[], list[Object]]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_Conditions(resources))
        self.reconciles = self._results(
            "reconciles_total", "Finished reconciles. The result is ok or error.", "ok", "error"
        )
        self.admissions = self._results(
            "admissions_total",
            "Specs that the webhook checked. The result is allowed or refused.",
            "allowed",
            "refused",
        )
        self.reconcile_seconds = Histogram(
            f"{_PREFIX}reconcile_seconds", "Time for one reconcile of one deployment.", registry=registry
        )
        self.leader = Gauge(
            f"{_PREFIX}leader", "1 on the replica that reconciles, else 0.", registry=registry
        )

    def _results(self, name: str, description: str, *results: str) -> Counter:
        counter = Counter(_PREFIX + name, description, ["result"], registry=self.registry)
        for result in results:
            counter.labels(result)  # so that `rate` sees the first one
        return counter


class _Conditions(Collector):
    """Reports each deployment's conditions at every scrape."""

    def __init__(self, resources: Callable[[], list[Object]]) -> None:
        self._resources = resources

    def collect(self) -> Iterator[GaugeMetricFamily]:
        labels = ["deployment_namespace", "deployment", "condition", "reason"]
        family = GaugeMetricFamily(
            f"{_PREFIX}condition", "1 if a PDDeployment's condition is true, else 0.", labels=labels
        )
        for resource in self._resources():
            metadata = resource["metadata"]
            for each in resource.get("status", {}).get("conditions", []):
                values = [metadata["namespace"], metadata["name"], each["type"], each["reason"]]
                family.add_metric(values, each["status"] == "True")
        yield family
