"""Describes traffic and its latency targets, and draws requests from that description."""

import math
import random
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Lengths(NamedTuple):
    """Token counts that are spread evenly from `least` to `most`."""

    least: int
    most: int

    @property
    def mean(self) -> float:
        return (self.least + self.most) / 2

    def __str__(self) -> str:
        return f"{self.least:,}" if self.least == self.most else f"{self.least:,} to {self.most:,}"


class Images(NamedTuple):
    """The images in each prompt. They are all of one size, and none has been seen before."""

    number: int = 0
    tokens: int = 0  # of each, and a part of the prompt's length
    cost: int = 0  # that the scheduler charges for the tower's work on one, in prompt tokens
    seconds: float = 0.0  # of that work
    is_whole: bool = False  # no chunk may end inside one


class Traffic(NamedTuple):
    prompt: Lengths
    output: Lengths
    shared_prefix: int = 0  # leading tokens that all prompts have in common
    images: Images = Images()


@dataclass(slots=True, eq=False)
class Job:
    """One request, and the times that a simulated or a real deployment gave it."""

    arrival: float
    prompt: int
    output: int
    first_token: float = math.inf
    last_token: float = math.inf
    pause: float = 0.0  # the longest between two tokens

    @property
    def ttft(self) -> float:
        return self.first_token - self.arrival

    @property
    def itl(self) -> float:
        """The mean time between two of its tokens."""
        return (self.last_token - self.first_token) / max(1, self.output - 1)


class Targets(NamedTuple):
    """The most seconds that a request may see."""

    ttft: float
    itl: float
    pause: float = math.inf

    def are_met(self, job: Job) -> bool:
        return job.ttft <= self.ttft and job.itl <= self.itl and job.pause <= self.pause


class Summary(NamedTuple):
    """What a finished run delivered. Latencies are medians."""

    tokens_per_second: float  # of prompts and replies
    ttft: float
    itl: float


def summarise(jobs: Sequence[Job]) -> Summary:
    seconds = max(job.last_token for job in jobs) - min(job.arrival for job in jobs)
    return Summary(
        sum(job.prompt + job.output for job in jobs) / seconds,
        statistics.median(job.ttft for job in jobs),
        statistics.median(job.itl for job in jobs),
    )


def draw_jobs(traffic: Traffic, rate: float, share: float = 1.0) -> Iterator[Job]:
    """Yields requests that arrive at random. A router gives `share` of them to these workers, in turn.

    The draws are seeded, and equal at every rate, so that two fleets are compared on the same requests.
    """
    gaps, lengths, now = random.Random(0), random.Random(1), 0.0
    while True:
        now += gaps.gammavariate(1 / share, 1 / rate)
        yield Job(now, lengths.randint(*traffic.prompt), lengths.randint(*traffic.output))
