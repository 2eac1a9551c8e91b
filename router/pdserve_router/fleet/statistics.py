"""Sums what one request cost over all of its attempts."""

from dataclasses import dataclass, field

from pdserve_api.wire import Output


@dataclass(slots=True)
class Statistics:
    """One choice's times and counts, for its usage and its log line."""

    cached_tokens: int = 0  # of the prompt, when the request started
    queue_seconds: float = 0.0
    prefill_seconds: float = 0.0
    transfer_seconds: float = 0.0
    decode_seconds: float = 0.0
    spec_steps: int = 0
    spec_accepted: int = 0
    retractions: int = 0
    failovers: int = 0
    workers: dict[str, str] = field(default_factory=dict)  # names by URL, in the order of their first use

    def count(self, output: Output, *, first: bool) -> None:
        self.decode_seconds += output.seconds
        if output.proposed:
            self.spec_steps += 1
            self.spec_accepted += len(output.tokens) - 1
        if (fill := output.fill) is not None:
            self.cached_tokens = fill.cached_tokens if first else self.cached_tokens
            self.queue_seconds += fill.queue_seconds
            self.prefill_seconds += fill.prefill_seconds
            self.transfer_seconds += fill.transfer_seconds
            self.retractions += fill.retractions
