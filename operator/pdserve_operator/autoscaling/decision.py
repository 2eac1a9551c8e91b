"""Decides how many workers each pool should have. Nothing here does I/O or reads a clock."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from pdserve_api.spec import Autoscaling
from pdserve_api.worker_load import WorkerLoad
from pdserve_operator.autoscaling.usage import Usage, measure, total, workers_needed
from pdserve_operator.names import MAX_REPLICAS

Name = TypeVar("Name", bound=str)

_SAMPLE_SECONDS = 5.0
_MIN_SAMPLE_SECONDS = 1.5  # above the time between two heartbeats
_SMOOTH_SECONDS = 20.0
_TREND_SECONDS = 240.0
_SCALE_DOWN_SECONDS = 300.0
_HEADROOM_PER_SECOND = 1 / 3600  # of a start: the longer it takes, the more can come unforeseen
_MAX_HEADROOM = 0.25
_SCALE_DOWN_MARGIN = 1.15  # so that a need near a whole number does not cross it back and forth
_MOVE_MARGIN = 1.25  # the same, for GPUs that pools compete for


class Pool(NamedTuple):
    """What is known of one pool now."""

    replicas: int  # asked for, so with those that are starting
    gpus: int  # of each replica
    start_seconds: float  # that a worker takes to start
    loads: Mapping[str, WorkerLoad]  # by worker
    is_paired: bool = False  # each replica has a worker for prompts, and another for decoding


class _Track(NamedTuple):
    """What is remembered of one pool."""

    loads: Mapping[str, WorkerLoad]
    peaks: tuple[tuple[float, float], ...]  # times and needs: each the highest since then
    usage: Usage = Usage()  # smoothed
    trend: tuple[float, float] | None = None  # the need smoothed once and twice; their gap gives its slope
    need: float = 0.0  # in workers, by the time that one more could have started


@dataclass(frozen=True)
class Memory(Generic[Name]):
    """What a decision leaves for the next. Without it, nothing shrinks until it has been built up again."""

    sampled_at: float = -math.inf
    active_at: float = -math.inf
    tracks: Mapping[Name, _Track] = field(default_factory=dict)
    is_short: bool = False  # of GPUs


class Change(NamedTuple):
    """The reason and the message of an Event."""

    reason: str
    message: str


class Decision(NamedTuple, Generic[Name]):
    """The number of workers for each pool, and why any of them changed."""

    replicas: dict[Name, int]
    changes: list[Change]
    memory: Memory[Name]


def sample_seconds(targets: Autoscaling) -> float:
    """How often `decide` has use for new loads."""
    return max(_MIN_SAMPLE_SECONDS, min(_SAMPLE_SECONDS, (targets.scale_down_seconds or math.inf) / 4))


def decide(
    targets: Autoscaling, pools: Mapping[Name, Pool], idle_seconds: float, memory: Memory[Name], now: float
) -> Decision[Name]:
    """`idle_seconds` have passed since a request last arrived or waited at a router."""
    is_asleep = not any(pool.replicas for pool in pools.values())
    is_busy = any(each.running or each.queued for pool in pools.values() for each in pool.loads.values())
    is_new = not (is_asleep or memory.tracks)
    active_at = now if is_busy or is_new else max(memory.active_at, now - idle_seconds)
    if not targets.min_replicas and now - active_at >= targets.idle_seconds:
        changes = [Change("Sleeping", f"scaled to zero after {targets.idle_seconds} s without a request")]
        return Decision(dict.fromkeys(pools, 0), [] if is_asleep else changes, Memory())

    tracks, sampled_at = memory.tracks, memory.sampled_at
    if tracks.keys() != pools.keys():
        tracks, sampled_at = {name: _first_track(pool, now) for name, pool in pools.items()}, now
    elif now - sampled_at >= 0.9 * sample_seconds(targets) and any(pool.loads for pool in pools.values()):
        tracks, sampled_at = _sampled(targets, pools, tracks, now - sampled_at, now), now
    wanted = {name: _wanted(targets, pool, tracks[name]) for name, pool in pools.items()}
    replicas = _within_limit(targets, pools, tracks, wanted)
    if is_asleep and not targets.min_replicas:
        changes = [Change("Waking", "a request has arrived, and waits for one worker of each role")]
    else:
        changed = [name for name, pool in pools.items() if replicas[name] != pool.replicas]
        changes = [_change(name, pools[name], tracks[name], wanted[name], replicas[name]) for name in changed]
    # It stays set while a pool is at the limit, so that a need that wavers there makes one Event.
    is_short = replicas != wanted or (memory.is_short and not changes)
    if is_short and not memory.is_short:
        asked = " and ".join(f"{count} {name}" for name, count in wanted.items())
        changes.append(Change("AtGPULimit", f"{asked} workers would take more than maxGPUs"))
    return Decision(replicas, changes, Memory(sampled_at, active_at, tracks, is_short))


def _first_track(pool: Pool, now: float) -> _Track:
    return _Track(pool.loads, peaks=((now, pool.replicas),))


def _sampled(
    targets: Autoscaling,
    pools: Mapping[Name, Pool],
    tracks: Mapping[Name, _Track],
    seconds: float,
    now: float,
) -> dict[Name, _Track]:
    pace = min(1, (targets.scale_down_seconds or math.inf) / (4 * _SMOOTH_SECONDS))
    usages = {}
    for name, track in tracks.items():
        share = _share(seconds, pace * _SMOOTH_SECONDS) if track.trend else 1
        usages[name] = track.usage.towards(measure(track.loads, pools[name].loads), share)
    fleet, updated = total(usages.values()), {}
    for name, pool in pools.items():
        needs = workers_needed(usages[name], fleet, targets)
        need, span = (
            max(needs) if pool.is_paired else sum(needs),
            pace * max(_TREND_SECONDS, pool.start_seconds),
        )
        once, twice = tracks[name].trend or (need, need)
        once += _share(seconds, span) * (need - once)
        twice += _share(seconds, span) * (once - twice)
        need += min(need, max(0, once - twice) / span * pool.start_seconds)
        need *= 1 + min(_MAX_HEADROOM, _HEADROOM_PER_SECOND * pool.start_seconds)
        delay = targets.scale_down_seconds or max(_SCALE_DOWN_SECONDS, 2 * pool.start_seconds)
        peak = (now, _SCALE_DOWN_MARGIN * need)
        peaks = [each for each in tracks[name].peaks if each[1] > peak[1] and now - each[0] < delay]
        updated[name] = _Track(pool.loads, (*peaks, peak), usages[name], (once, twice), need)
    return updated


def _share(seconds: float, span: float) -> float:
    return -math.expm1(-seconds / span)


def _wanted(targets: Autoscaling, pool: Pool, track: _Track) -> int:
    """A pool grows at once, and shrinks only to its highest recent need."""
    kept = min(pool.replicas, math.ceil(track.peaks[0][1]))
    return min(MAX_REPLICAS, max(1, targets.min_replicas, kept, math.ceil(track.need)))


def _within_limit(
    targets: Autoscaling, pools: Mapping[Name, Pool], tracks: Mapping[Name, _Track], wanted: dict[Name, int]
) -> dict[Name, int]:
    """Takes workers from the pool that misses them least, and rather one that has yet to be started."""
    counts, least = dict(wanted), max(1, targets.min_replicas)

    def loss(name: Name) -> float:
        exists = counts[name] <= pools[name].replicas
        return tracks[name].peaks[0][1] / (counts[name] - 1) * (_MOVE_MARGIN if exists else 1)

    def spare() -> int:
        return targets.max_gpus - sum(count * pools[name].gpus for name, count in counts.items())

    while spare() < 0:
        counts[min((name for name in counts if counts[name] > least), key=loss)] -= 1
    for name, pool in pools.items():  # a large worker that did not fit may have left room for small ones
        counts[name] = min(wanted[name], counts[name] + spare() // pool.gpus)
    return counts


def _change(name: str, pool: Pool, track: _Track, wanted: int, replicas: int) -> Change:
    usage, facts = track.usage, []
    if usage.prefill_busy:
        facts.append(f"prompts keep {usage.prefill_busy:.1f} busy")
    if usage.decode_busy:
        facts.append(f"steps take {1000 * usage.step_seconds:.1f} ms, and requests fill {usage.usage:.1f}")
    if round(usage.queued_tokens):
        facts.append(f"{usage.queued_tokens:,.0f} tokens are queued")
    if replicas < wanted:
        why = f"it wants {wanted}, but maxGPUs allows no more"
    elif replicas > max(pool.replicas, math.ceil(track.need)):
        why = "that is its minimum"
    elif replicas > pool.replicas:
        why = f"the targets need {track.need:.1f} workers, allowing {pool.start_seconds:.0f} s to start one"
    else:
        why = f"the targets have lately needed at most {track.peaks[0][1]:.1f} workers"
    message = f"scaled {name} from {pool.replicas} to {replicas}: {'; '.join([why, *facts])}"
    return Change("ScaledUp" if replicas > pool.replicas else "ScaledDown", message)
