"""Searches for the smallest fleet that serves a rate, or for the most that some GPUs can serve."""

import math
from collections.abc import Callable

from pdserve_tools.plan.fleet import Counts
from pdserve_tools.plan.trial import Delivery, Trials

MAX_WORKERS = 1024  # of a role, as in a manifest
PRECISION = 1.03  # a search ends within this factor of the best

_FIRST_STEP = 1.15  # each later one is the square of the last
_LEAST_LOAD = 1 / 64  # of the estimate. A fleet that misses the targets even then counts as unable.


def smallest_fleet(trials: Trials, rate: float) -> Delivery | None:
    """Grows the estimated fleet until it meets the targets, and then shrinks one role at a time."""
    topology, estimate = trials.setup.topology, trials.estimate
    prefill, decode = rate / estimate.prefill_rate, rate / estimate.decode_rate
    if topology != "split":
        decode = max(prefill, decode) if topology == "paired" else decode
        return _fewest(lambda count: trials.run(Counts(count * (topology == "paired"), count), rate), decode)
    larger = max(prefill, decode)

    def in_proportion(count: int) -> Delivery | None:
        return trials.run(Counts(*(math.ceil(count * (role / larger)) for role in (prefill, decode))), rate)

    if (best := _fewest(in_proportion, larger, smaller=min(prefill, decode), refine=False)) is None:
        return None
    enough = best.counts.prefill
    best = _shrink(lambda count: trials.run(Counts(enough, count), rate), best, best.counts.decode, decode)
    fixed = best.counts.decode
    return _shrink(lambda count: trials.run(Counts(count, fixed), rate), best, enough, prefill)


def highest_rate(trials: Trials, gpus: int) -> Delivery | None:
    """Returns None also if the GPUs are too few for the topology."""
    setup, estimate = trials.setup, trials.estimate

    def guess(counts: Counts) -> float:
        decoding = counts.decode * estimate.decode_rate
        return min(decoding, counts.prefill * estimate.prefill_rate) if counts.prefill else decoding

    if setup.topology != "split":
        is_paired = setup.topology == "paired"
        count = min(MAX_WORKERS, gpus // setup.gpus(Counts(is_paired, 1)))
        counts = Counts(count * is_paired, count)
        return _fastest(trials, counts, guess(counts)) if count else None
    fleets = [
        Counts(prefill, min(MAX_WORKERS, (gpus - prefill * setup.ranks.prefill) // setup.ranks.decode))
        for prefill in range(1, min(MAX_WORKERS, (gpus - setup.ranks.decode) // setup.ranks.prefill) + 1)
    ]
    if not fleets:
        return None
    at = fleets.index(max(fleets, key=guess))
    if (best := _fastest(trials, fleets[at], guess(fleets[at]))) is None:
        return None
    for direction in (1, -1):
        while 0 <= (other := at + direction * max(1, min(at, len(fleets) - at) // 12)) < len(fleets):
            if (better := trials.run(fleets[other], best.rate * PRECISION)) is None:
                break
            at, best = other, _fastest(trials, fleets[other], better.rate, better) or better
    return best


def _fastest(trials: Trials, counts: Counts, guess: float, best: Delivery | None = None) -> Delivery | None:
    """`best` is the result at `guess`, if that is known."""
    step, too_fast = PRECISION if best else _FIRST_STEP, math.inf
    rate = guess * step if best else guess / step
    while best is None or too_fast / best.rate > PRECISION * 1.001:
        if found := trials.run(counts, rate):
            best = found
        else:
            too_fast = rate
        if best is None and rate <= guess * _LEAST_LOAD:
            return None
        if best is None or too_fast == math.inf:
            rate, step = rate * step if best else max(rate / step, guess * _LEAST_LOAD), step**2
        else:
            rate = math.sqrt(best.rate * too_fast)
    return best


def _fewest(
    run: Callable[[int], Delivery | None], guess: float, *, smaller: float = math.inf, refine: bool = True
) -> Delivery | None:
    """`smaller` is the guess for another role that grows in proportion, and must get a chance to."""
    most = min(MAX_WORKERS, math.ceil(max(guess / _LEAST_LOAD, 2 * guess / smaller)))
    count, step, too_few = min(most, math.ceil(guess * _FIRST_STEP)), _FIRST_STEP, 0
    while (best := run(count)) is None:
        if count == most:
            return None
        too_few, count, step = count, min(most, math.ceil(count * step)), step**2
    return _shrink(run, best, count, guess, too_few) if refine else best


def _shrink(
    run: Callable[[int], Delivery | None], best: Delivery, enough: int, guess: float, too_few: int = 0
) -> Delivery:
    """`best` is the result with `enough` workers."""
    while enough - too_few > 1 and enough > too_few * PRECISION:
        below_guess = min(enough - 1, int(min(guess, enough / _FIRST_STEP)))
        count = (enough + too_few) // 2 if too_few else max(1, below_guess)
        if found := run(count):
            best, enough = found, count
        else:
            too_few = count
    return best
