"""Derives the cost of any step or handoff from a profile's measurements."""

import bisect
import statistics
from collections.abc import Iterable
from typing import NamedTuple

from pdserve_api.spec import Topology
from pdserve_tools.plan.profile import BurstTime, Profile, PromptTime, StepTime


class Curve:
    """Joins points by straight lines. It is flat before the first, and keeps rising after the last."""

    def __init__(self, points: Iterable[tuple[float, float]]) -> None:
        self._xs, self._ys = zip(*points, strict=True)
        # Over the last doubling, since the noise of two close points would decide the slope.
        half = max(0, bisect.bisect_right(self._xs, self._xs[-1] / 2) - 1)
        self._slope = max(0.0, (self._ys[-1] - self._ys[half]) / (self._xs[-1] - self._xs[half] or 1))

    def __call__(self, x: float) -> float:
        xs, ys, index = self._xs, self._ys, bisect.bisect_right(self._xs, x)
        if index == 0:
            return float(ys[0])
        if index == len(xs):
            return float(ys[-1] + self._slope * (x - xs[-1]))
        share = (x - xs[index - 1]) / (xs[index] - xs[index - 1])
        return float(ys[index - 1] + share * (ys[index] - ys[index - 1]))


class Handoff(NamedTuple):
    """The time that one write of KV keeps both workers' links busy."""

    per_write: float
    per_token: float
    contention: float = 0.0  # the share of a write's overlap with a step that both of them lose

    def seconds(self, tokens: float) -> float:
        return self.per_write + self.per_token * tokens

    def stall(self, write: float, step: float) -> float:
        """What a write and a step of so many seconds each take longer, if they begin together."""
        return self.contention * min(write, step)


class PromptCosts:
    """Prices a step of chunks: its rows, and each pair of a row and an earlier key."""

    def __init__(self, rows: Curve, per_pair: float) -> None:
        self.rows = rows
        self.per_pair = per_pair

    def step(self, chunks: Iterable[tuple[int, int]]) -> float:
        """Each chunk is a start and a stop in its prompt."""
        rows = pairs = 0
        for start, stop in chunks:
            rows += stop - start
            pairs += stop * stop - start * start
        return self.rows(rows) + self.per_pair * pairs / 2


class Costs:
    """The seconds that one topology's work takes. `handoff` replaces the one that was measured."""

    def __init__(self, profile: Profile, topology: Topology, handoff: Handoff | None = None) -> None:
        self.round_trip = profile.round_trip
        own, colocated = profile.prompts.get(topology), profile.prompts["colocated"]
        self.handoff = handoff or _fit_handoff(own or colocated)
        self.prompts = local = _prompt_costs(profile, colocated, _per_pair(profile))
        self.fill_delay = 0.0  # of the messages between decode and prefill, which keep neither busy
        if own and topology != "colocated":
            if profile.model.prefill_ranks == profile.model.decode_ranks:  # so the steps are the same
                self.fill_delay = _fill_delay(profile, own, local)
            else:
                self.prompts = _other_ranks_costs(profile, own, local)
            if not handoff and not profile.gpu_bytes:  # writes and steps take turns on the same cores
                self.handoff = self.handoff._replace(contention=1.0)
            elif not handoff and (burst := profile.bursts.get(topology)):
                self.handoff = self.handoff._replace(contention=self._contention(own[-1], burst))
        self._per_key = per_key = _per_key(profile)
        self._streams = Curve(
            (each.streams, max(each.seconds - per_key * each.context, each.seconds / 10))
            for each in profile.decode
        )
        self._receives_on_cores = not profile.gpu_bytes
        self._beside_chunk = Curve(
            (each.streams, _beside_chunk(each, local, per_key)) for each in profile.mixed
        )

    def decode(self, streams: float, context: float) -> float:
        return self._streams(streams) + self._per_key * context

    def receiving(self, tokens: int) -> float:
        """What arriving KV takes from a decode worker's steps. A GPU's go on beside it."""
        return self.handoff.seconds(tokens) if self._receives_on_cores else 0.0

    def mixed(self, streams: float, context: float, chunks: list[tuple[int, int]]) -> float:
        if not chunks:
            return self.decode(streams, context) if streams else 0.0
        alone = self.prompts.step(chunks)
        if not streams:
            return alone
        together = alone + self._beside_chunk(streams) + self._per_key * context
        return max(together, self.decode(streams, context))

    def _contention(self, alone: PromptTime, burst: BurstTime) -> float:
        """Without any, each further prompt would add only the longer of its step and its write."""
        shorter, longer = sorted([self.prompts.step([(0, alone.tokens)]), self.handoff.seconds(alone.tokens)])
        lost = (burst.seconds - alone.seconds) / (burst.prompts - 1) - longer
        return min(1.0, max(0.0, lost / shorter)) if shorter else 0.0


def tower_seconds(profile: Profile, screenshot: PromptTime) -> float:
    """What a prompt with an image takes beyond as many tokens of text."""
    text, tokens, size = Costs(profile, "colocated").prompts, screenshot.tokens, profile.chunk_tokens
    steps = sum(text.step([(start, min(start + size, tokens))]) for start in range(0, tokens, size))
    return max(_computing(profile, screenshot) - steps, screenshot.seconds / 100)


def _computing(profile: Profile, prompt: PromptTime) -> float:
    return max(prompt.seconds - prompt.transfer_seconds - profile.round_trip, prompt.seconds / 100)


def _per_pair(profile: Profile) -> float:
    """Attention is what makes a token of the longest prompt cost more than one of the next longest."""
    shorter, longer = profile.prompts["colocated"][-2:]
    rise = _computing(profile, longer) / longer.tokens - _computing(profile, shorter) / shorter.tokens
    return max(0.0, 2 * rise / (longer.tokens - shorter.tokens))


def _prompt_costs(profile: Profile, prompts: list[PromptTime], per_pair: float) -> PromptCosts:
    single = [each for each in prompts if each.tokens <= profile.chunk_tokens] or prompts[:1]
    whole = [(each.tokens, _computing(profile, each)) for each in single]
    rows = Curve((tokens, max(time - per_pair * tokens**2 / 2, time / 10)) for tokens, time in whole)
    return PromptCosts(rows, per_pair)


def _fill_delay(profile: Profile, own: list[PromptTime], local: PromptCosts) -> float:
    """It is taken from the shorter prompts, whose steps vary the least."""
    extra = (_computing(profile, each) - local.step([(0, each.tokens)]) for each in own[: len(own) // 2])
    return max(0.0, statistics.median(extra))


def _other_ranks_costs(profile: Profile, own: list[PromptTime], local: PromptCosts) -> PromptCosts:
    """Only prompts of one chunk were timed apart from their transfers. Longer ones follow `local`'s curve."""
    scale = _computing(profile, own[-1]) / local.step([(0, own[-1].tokens)])
    longer = [
        PromptTime(each.tokens, profile.round_trip + scale * _computing(profile, each))
        for each in profile.prompts["colocated"]
        if each.tokens > own[-1].tokens
    ]
    return _prompt_costs(profile, own + longer, local.per_pair * scale)


def _per_key(profile: Profile) -> float:
    long = profile.long_decode
    seconds = Curve((each.streams, each.seconds) for each in profile.decode)(long.streams)
    context = Curve((each.streams, each.context) for each in profile.decode)(long.streams)
    return max(0.0, (long.seconds - seconds) / max(1.0, long.context - context))


def _beside_chunk(step: StepTime, local: PromptCosts, per_key: float) -> float:
    """What streams add to a chunk. It is a difference of noisy times, but never less than their rows take."""
    measured = step.seconds - per_key * step.context - local.step([(0, step.chunk)])
    return max(measured, local.rows(step.chunk + step.streams) - local.rows(step.chunk))


def _fit_handoff(prompts: list[PromptTime]) -> Handoff:
    """The rate is the median of the longer prompts', and the shortest prompt gives the fixed part."""
    first, longer = prompts[0], prompts[max(1, len(prompts) - 3) :]
    rates = sorted(
        (each.transfer_seconds - first.transfer_seconds) / (each.tokens - first.tokens) for each in longer
    )
    per_token = max(0.0, rates[len(rates) // 2])
    return Handoff(max(0.0, first.transfer_seconds - per_token * first.tokens), per_token)
