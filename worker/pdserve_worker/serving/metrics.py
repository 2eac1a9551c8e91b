"""A worker's Prometheus metrics."""

import bisect
from collections.abc import Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.015, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180)


class Seconds(Histogram):
    """A histogram that can take the same time for a whole batch at once."""

    def observe_each(self, counts: Mapping[float, int]) -> None:
        for seconds, count in counts.items():
            self._sum.inc(seconds * count)
            self._buckets[bisect.bisect_left(_SECONDS, seconds)].inc(count)


class Metrics:
    """Holds a worker's counters, gauges and histograms."""

    def __init__(self, block_size: int) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(f"pdserve_{name}", meaning, registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"pdserve_{name}_total", meaning, labels, registry=registry)

        def seconds(name: str, meaning: str) -> Seconds:
            return Seconds(f"pdserve_{name}_seconds", meaning, buckets=_SECONDS, registry=registry)

        self.running = gauge("requests_running", "Requests being computed.")
        self.waiting = gauge("requests_waiting", "Requests waiting for pages, or for prefill to fill them.")
        self.kv_usage = gauge("kv_usage_ratio", "Share of the cache's pages that requests hold.")
        self.prefix_tokens = gauge("prefix_cache_tokens", "Tokens in the prefix cache, in use or not.")
        self.prefix_queried = counter(
            "prefix_cache_queried_tokens", "Context tokens looked up in the prefix cache, resumes included."
        )
        self.prefix_hit = counter(
            "prefix_cache_hit_tokens", "Context tokens found in the prefix cache, and so not computed."
        )
        self.host_tokens = gauge("host_cache_tokens", "Tokens in the host tier.")
        self.host_capacity = gauge("host_cache_capacity_tokens", "Tokens that the host tier can hold.")
        self.host_moved = {
            "store": counter("host_cache_stored_tokens", "Tokens copied to the host tier."),
            "load": counter(
                "host_cache_loaded_tokens", "Tokens loaded from the host tier, as part of a hit."
            ),
        }
        self.prompt_tokens = counter("prefilled_tokens", "Context tokens computed here, resumes included.")
        self.recomputed_tokens = counter("recomputed_tokens", "Context tokens computed here for resumes.")
        self.images = counter(
            "images",
            "Images that prompts needed here: encoded by the tower, or reused from its cache.",
            "result",
        )
        self.generated_tokens = counter("generated_tokens", "Tokens generated and sent to routers.")
        self.transfer_bytes = counter(
            "kv_transfer_bytes", "Bytes of KV cache that prefill sent, or that decode received."
        )
        self.transfer_failures = counter(
            "kv_transfer_failures",
            "KV transfers that were cut off because the other worker was lost or a write failed.",
        )
        self.handshakes = counter(
            "handshakes", "Compatibility checks between a prefill and a decode worker.", "result"
        )
        self.retractions = counter(
            "retractions", "Requests paused because pages ran out, or to give another its share of the batch."
        )
        self.spec_steps = counter("spec_steps", "Verify steps, one for each request with a proposal.")
        self.spec_proposed = counter("spec_proposed_tokens", "Drafted tokens that were verified.")
        self.spec_accepted = counter("spec_accepted_tokens", "Drafted tokens that were kept.")
        by_position = counter(
            "spec_accepted_by_position", "Drafted tokens kept, by place in the block.", "position"
        )
        self._accepted_at = [by_position.labels(position) for position in range(1, block_size + 1)]
        self.time_to_first_token = seconds("time_to_first_token", "From arrival here to the first token.")
        self.inter_token_latency = seconds(
            "inter_token_latency", "Time between two steps that gave one request tokens."
        )
        self.queue_time = seconds(
            "queue_time", "Time that a new or retracted request waited for cache pages."
        )
        self.transfer_time = seconds(
            "kv_transfer_time", "Time that prefill spent writing one request's KV cache to decode."
        )
        for result in ("accepted", "refused"):
            self.handshakes.labels(result)
        for result in ("encoded", "reused"):
            self.images.labels(result)

    def count_verifications(self, proposed: int, accepted: list[int]) -> None:
        """Counts a step's: all the tokens that were proposed, and how many each sequence kept."""
        self.spec_steps.inc(len(accepted))
        self.spec_proposed.inc(proposed)
        self.spec_accepted.inc(sum(accepted))
        accepted = sorted(accepted)
        for before, position in enumerate(self._accepted_at[: accepted[-1]]):
            position.inc(len(accepted) - bisect.bisect_right(accepted, before))

    def count_prefill(self, tokens: int, *, resumed: bool) -> None:
        self.prompt_tokens.inc(tokens)
        if resumed:
            self.recomputed_tokens.inc(tokens)
