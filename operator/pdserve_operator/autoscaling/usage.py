"""Turns workers' counters into rates, and those into the number of workers that the targets need."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from pdserve_api.spec import Autoscaling
from pdserve_api.worker_load import WorkerLoad

_LATE_SHARE = 0.02  # of prompts, that may wait past the target
_MAX_USAGE = 0.85  # of a decode worker's cache or batch
_MIN_STEP_SHARE = 0.25  # of a step, that is left for its batch if the target is below the model's speed
_BACKLOG_SECONDS = 60  # in which a queue is to be worked off
_MAX_GROWTH = 4.0
_FEW_REQUESTS = 0.2  # a second; so few say nothing about growth


class Usage(NamedTuple):
    """A pool's load, summed over its workers. The counts are per second, up to `usage`."""

    prefill_busy: float = 0  # workers
    prompts: float = 0
    prompt_tokens: float = 0
    decode_busy: float = 0
    decode_steps: float = 0
    stream_steps: float = 0
    decoded_tokens: float = 0
    more_running: float = 0
    more_queued: float = 0
    more_queued_tokens: float = 0
    usage: float = 0
    queued: float = 0
    queued_tokens: float = 0
    base_busy: float = 0  # the part of `decode_busy` that steps of the smallest batch would take too

    def towards(self, other: "Usage", share: float) -> "Usage":
        return Usage._make([own + share * (theirs - own) for own, theirs in zip(self, other, strict=True)])

    @property
    def step_seconds(self) -> float:
        return self.decode_busy / self.decode_steps if self.decode_steps else 0


def total(parts: Iterable[Usage]) -> Usage:
    return Usage(*map(sum, zip(*parts, strict=True)))


def measure(before: Mapping[str, WorkerLoad], after: Mapping[str, WorkerLoad]) -> Usage:
    """Each worker is timed by its own clock, so a late report distorts nothing."""
    base = min(filter(None, (each.base_step_seconds for each in after.values())), default=0)
    parts = []
    for name, new in after.items():
        old = before[name] if name in before and before[name].seconds <= new.seconds else WorkerLoad()
        if seconds := new.seconds - old.seconds:
            parts.append(
                Usage(
                    prefill_busy=(new.prefill_seconds - old.prefill_seconds) / seconds,
                    prompts=(new.prompts - old.prompts) / seconds,
                    prompt_tokens=(new.prompt_tokens - old.prompt_tokens) / seconds,
                    decode_busy=(busy := (new.decode_seconds - old.decode_seconds) / seconds),
                    decode_steps=(steps := (new.decode_steps - old.decode_steps) / seconds),
                    stream_steps=(new.stream_steps - old.stream_steps) / seconds,
                    decoded_tokens=(new.decoded_tokens - old.decoded_tokens) / seconds,
                    more_running=(new.running - old.running) / seconds,
                    more_queued=(new.queued - old.queued) / seconds,
                    more_queued_tokens=(new.queued_tokens - old.queued_tokens) / seconds,
                    usage=new.usage,
                    queued=new.queued,
                    queued_tokens=new.queued_tokens,
                    base_busy=min(busy, steps * base),
                )
            )
    return total(parts)


def workers_needed(own: Usage, fleet: Usage, targets: Autoscaling) -> tuple[float, float]:
    """Returns the workers that a pool needs for prompts, and for decoding. `fleet` is the total of all pools.

    A saturated pool does only what it can, so its work is scaled up to the rate at which requests arrive.
    """
    arriving = fleet.prompts + fleet.more_queued + fleet.queued / _BACKLOG_SECONDS
    tokens = fleet.prompt_tokens + fleet.more_queued_tokens + fleet.queued_tokens / _BACKLOG_SECONDS
    prefill = _growth(arriving, fleet.prompts)
    if fleet.prompt_tokens:  # either alone would mistake one long prompt, or many short ones, for a rush
        prefill = min(prefill, max(1, tokens / fleet.prompt_tokens))
    decode = _growth(arriving, max(0, fleet.prompts - fleet.more_running))
    return _for_prefill(own, prefill, targets.ttft_seconds), decode * _for_decode(own, targets.itl_seconds)


def _growth(arriving: float, served: float) -> float:
    return min(_MAX_GROWTH, max(1, (arriving + _FEW_REQUESTS) / (served + _FEW_REQUESTS)))


def _for_prefill(usage: Usage, growth: float, ttft: float) -> float:
    """With n workers, of which b are busy, a prompt waits over t with chance exp(-(n - b) t / its time)."""
    busy = growth * usage.prefill_busy
    seconds = min(ttft / 2, usage.prefill_busy / usage.prompts) if usage.prompts else ttft / 2
    spare = -math.log(_LATE_SHARE) * seconds / (ttft - seconds)
    return busy + min(spare, 2 * math.sqrt(busy))  # under light load, most prompts find a free worker


def _for_decode(usage: Usage, itl: float) -> float:
    """A step takes a base time, and the rest grows with its batch. Only the rest can be shared out."""
    if not (usage.decode_busy and usage.stream_steps and usage.decoded_tokens):
        return usage.usage / _MAX_USAGE
    work = usage.decode_busy - usage.base_busy
    longest_step = itl * usage.decoded_tokens / usage.stream_steps
    for_speed = work / max(_MIN_STEP_SHARE, 1 - usage.base_busy / usage.decode_steps / longest_step)
    # Slower steps keep each request for longer, so fewer workers would hold more in all.
    for_room = work + usage.usage * usage.base_busy / usage.decode_busy / _MAX_USAGE
    return max(for_speed, for_room)
