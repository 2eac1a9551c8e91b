"""Draws a day of requests: a daily ramp, bursts, and a shift from long prompts to long answers."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

DAY_SECONDS = 86_400

_PEAK_RATE = (16, 22)  # requests a second; each pair is a range to draw from
_NIGHT_SHARE = (0.15, 0.3)  # of the peak
_BURSTS = 6
_BURST_FACTOR = (1.3, 2.0)
_BURST_SECONDS = (300, 1200)
_BURST_EDGE_SECONDS = 60
_SHIFT_SECONDS = 1800
_LONG_PROMPTS, _LONG_ANSWERS = (6000, 300), (1500, 2000)  # mean tokens of a prompt and of its answer
_SPREAD = 0.6  # of the logarithm of a length
_MAX_TOKENS = 16_384  # a much longer prompt would miss the target on an idle worker


class Day(NamedTuple):
    """Each request's time and lengths, in the order of arrival."""

    seconds: int
    arrivals: list[float]
    prompts: list[int]
    answers: list[int]


def draw_day(seed: int, seconds: int = DAY_SECONDS) -> Day:
    """A shorter day has the same ramp and shift, sooner, and fewer bursts."""
    random, clock = np.random.default_rng(seed), np.arange(seconds)
    night = random.uniform(*_NIGHT_SHARE)
    rate = random.uniform(*_PEAK_RATE) * (night + (1 - night) * np.sin(np.pi * clock / seconds) ** 2)
    bursts = np.ones(seconds)
    for _ in range(max(1, _BURSTS * seconds // DAY_SECONDS)):
        start, length = random.uniform(0, seconds), random.uniform(*_BURST_SECONDS)
        inside = np.minimum(clock - start, start + length - clock) / _BURST_EDGE_SECONDS
        bursts = np.maximum(bursts, 1 + (random.uniform(*_BURST_FACTOR) - 1) * inside.clip(0, 1))
    ticks = np.repeat(clock, random.poisson(rate * bursts))
    arrivals = np.sort(ticks + random.random(len(ticks)))
    has_shifted = random.random(len(ticks)) < (arrivals - random.uniform(0.4, 0.6) * seconds) / _SHIFT_SECONDS

    def lengths(which: int) -> NDArray[np.int64]:
        mean = np.where(has_shifted, _LONG_ANSWERS[which], _LONG_PROMPTS[which])
        return random.lognormal(np.log(mean) - _SPREAD**2 / 2, _SPREAD).clip(2, _MAX_TOKENS).astype(np.int64)

    return Day(seconds, arrivals.tolist(), lengths(0).tolist(), lengths(1).tolist())
