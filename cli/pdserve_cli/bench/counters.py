"""Reads counters from a server's Prometheus page."""

from collections import Counter

from prometheus_client.parser import text_string_to_metric_families

from pdserve_cli.bench.workloads import Figures, acceptance
from pdserve_cli.endpoint import Endpoint, RequestError


def read_counters(endpoint: Endpoint) -> Counter[str]:
    """By name without `_total`, summed over labels."""
    totals: Counter[str] = Counter()
    for family in text_string_to_metric_families(endpoint.get("/metrics")):
        if family.type == "counter":
            totals[family.name] += int(sum(sample.value for sample in family.samples))
    return totals


class VllmAcceptance:
    """Measures acceptance from vLLM's counters, which cover all its clients.

    pdserve reports it in `usage`.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._before = self._read()

    def since_start(self) -> Figures:
        if self._before is None or (after := self._read()) is None:
            return {}
        counted = after - self._before
        return acceptance(
            counted["vllm:spec_decode_num_drafts"], counted["vllm:spec_decode_num_accepted_tokens"]
        )

    def _read(self) -> Counter[str] | None:
        try:
            return read_counters(self._endpoint)
        except (RequestError, ValueError, OverflowError):  # many servers have no such page
            return None
