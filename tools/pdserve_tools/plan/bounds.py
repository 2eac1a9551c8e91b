"""Estimates from mean lengths what one worker can take, so that a search starts near its answer."""

import bisect
from typing import NamedTuple

from pdserve_tools.plan.fleet import Setup
from pdserve_tools.plan.traffic import Targets, Traffic


class Estimate(NamedTuple):
    """Requests a second for one worker that never idles, and how long each then takes."""

    prefill_rate: float
    decode_rate: float  # a colocated worker's includes its prompts
    lifetime: float


def estimate(setup: Setup, traffic: Traffic, targets: Targets) -> Estimate:
    costs, size, steps = setup.costs, setup.decode, max(traffic.output.mean - 1, 1)
    is_colocated, prompt = setup.topology == "colocated", round(traffic.prompt.mean)
    cached = size.cached(traffic.shared_prefix)
    chunk = size.mixed_chunk_tokens if is_colocated else setup.prefill.chunk_tokens
    pairs = (prompt**2 - cached**2) / 2
    computing = costs.prompts.rows(chunk) * (prompt - cached) / chunk + costs.prompts.per_pair * pairs
    computing += traffic.images.number * traffic.images.seconds
    sending = 0 if is_colocated else costs.handoff.seconds(prompt - cached)
    context = prompt + steps / 2

    def seconds(streams: int) -> float:
        """That the worker spends on each request, with so many in its batch."""
        return steps * costs.decode(streams, streams * context) / streams + computing * is_colocated

    fitting = max(1, min(size.streams, int((size.pages * size.page_tokens - cached) / (context - cached))))
    within = bisect.bisect(range(1, fitting + 1), targets.itl * steps, key=lambda each: each * seconds(each))
    streams = max(1, within)
    return Estimate(
        1 / (max(computing, sending) + costs.handoff.stall(sending, computing)),
        1 / max(seconds(streams), sending),
        computing + sending + streams * seconds(streams),
    )
