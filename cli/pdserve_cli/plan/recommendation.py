"""Finds each topology's best fleet, and says which one to run."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from pdserve_api.errors import UserError
from pdserve_api.spec import Topology
from pdserve_cli.plan.question import Question
from pdserve_cli.plan.setups import choose_profile, setup_of, traffic_of, with_max_batch_tokens
from pdserve_cli.plan.sizes import Plan
from pdserve_tools.plan.costs import Costs
from pdserve_tools.plan.fleet import Counts, Setup
from pdserve_tools.plan.profile import TOPOLOGIES, Profile
from pdserve_tools.plan.search import MAX_WORKERS, PRECISION, highest_rate, smallest_fleet
from pdserve_tools.plan.trial import ATTAINMENT, Delivery, Quantiles, Trials

_COLUMNS = ("topology", "prefill", "decode", "{unit}s", "requests/s", "per {unit}", "in targets")
_LATENCIES = ("first token", "between tokens", "longest pause")


class Option(NamedTuple):
    """A topology's best fleet."""

    setup: Setup
    delivery: Delivery
    max_batch_tokens: int | None  # if the manifest should set it

    @property
    def gpus(self) -> int:
        return self.setup.gpus(self.delivery.counts)


def recommend(plan: Plan, question: Question, given: Profile | None) -> tuple[str, bool]:
    """Returns the report, and whether any topology meets the targets."""
    profile = choose_profile(plan, given)
    unit = "GPU" if profile.gpu_bytes else "rank"
    results = {topology: best_fleet(plan, profile, topology, question) for topology in TOPOLOGIES}
    options = [each for each in results.values() if isinstance(each, Option)]
    lines = [
        f"fleet, simulated from a profile of {'the ' * bool(profile.gpu_bytes)}{profile.card}",
        *(f"  {line}" for line in _describe(question)),
        *(["", *_table(options, unit)] if options else []),
        "",
        *(f"  {topology}: {why}" for topology, why in results.items() if isinstance(why, str)),
        *(f"  {line}" for line in _remarks(plan, profile, question, options)),
    ]
    verdict = _verdict(options, question, unit) if options else "No topology meets the targets."
    return "\n".join(lines).rstrip() + f"\n\n{verdict}", bool(options)


def best_fleet(plan: Plan, profile: Profile, topology: Topology, question: Question) -> Option | str:
    """Returns the fleet, or why there is none."""
    handoff = question.handoff if topology == "split" else None
    if topology not in profile.prompts and not handoff:
        return "the profile has no measurement of it"
    setup, traffic = setup_of(plan, profile, topology, handoff), traffic_of(plan, profile, question, topology)
    question = question._replace(traffic=traffic)
    longest = traffic.prompt.most + traffic.output.most
    if longest > plan.whole.max_context:
        raise UserError(
            f"a request takes up to {longest:,} tokens, but the context is {plan.whole.max_context:,}"
        )
    if longest > (room := min(size.pages * size.page_tokens for size in (setup.prefill, setup.decode))):
        return f"a request takes up to {longest:,} tokens, but a cache holds {room:,}"
    least = Counts(topology != "colocated", 1)
    if question.gpus and question.gpus < setup.gpus(least):
        return f"it needs at least {setup.gpus(least)} ranks"
    if (idle := Trials(setup, traffic, question.targets).idle()).attainment < ATTAINMENT:
        return (
            f"even alone, only {idle.attainment:.0%} of requests meet the targets; the 95th percentile is "
            f"{_ms(idle.ttft.p95)} ms to the first token and {_ms(idle.itl.p95)} ms between tokens"
        )
    chunks = _smaller_chunks(plan, setup, question) if topology == "colocated" else []
    searches = [(setup, None), *((with_max_batch_tokens(plan, setup, each), each) for each in chunks)]
    options = [Option(each, found, chunk) for each, chunk in searches if (found := _search(each, question))]
    if not options:
        return f"it meets the targets only when nearly idle, or with over {MAX_WORKERS:,} workers"
    return _best(options, question)


def _search(setup: Setup, question: Question) -> Delivery | None:
    trials = Trials(setup, question.traffic, question.targets)
    return (
        highest_rate(trials, question.gpus) if question.gpus else smallest_fleet(trials, question.rate or 0)
    )


def _smaller_chunks(plan: Plan, setup: Setup, question: Question) -> list[int]:
    """Smaller chunks may meet a colocated worker's target for pauses. Returns the two likeliest sizes."""
    prompt, pause, default = (
        question.traffic.prompt.most,
        question.targets.pause,
        setup.decode.mixed_chunk_tokens,
    )

    def seconds(chunk: int) -> float:
        return setup.costs.mixed(1, prompt, [(max(0, prompt - chunk), prompt)])

    if plan.spec.prefill.max_batch_tokens or 2 * seconds(default) <= pause:
        return []
    return [chunk for shift in range(1, 5) if seconds(chunk := default >> shift) <= pause][:2]


def _best(options: list[Option], question: Question) -> Option:
    """Among equals, the first wins."""
    if question.gpus:
        highest = max(each.delivery.rate for each in options)
        return next(each for each in options if each.delivery.rate * PRECISION >= highest)
    return min(options, key=lambda each: each.gpus)


def _describe(question: Question) -> Iterator[str]:
    (prompt, output, shared, _), (ttft, itl, pause) = question.traffic, question.targets
    images = " and {} of {} x {}".format(_count(question.images, "image"), *question.image_size)
    yield (
        f"traffic  prompts of {prompt} tokens{f' ({shared:,} shared)' * bool(shared)}"
        f"{images * bool(question.images)}, "
        f"replies of {output}, arriving at random"
    )
    yield (
        f"targets  for {ATTAINMENT:.0%} of requests: {_ms(ttft)} ms to the first token, {_ms(itl)} ms "
        f"between tokens{f', no pause over {_ms(pause)} ms' if math.isfinite(pause) else ''}"
    )


def _table(options: list[Option], unit: str) -> Iterator[str]:
    rows = [[name.format(unit=unit) for name in (*_COLUMNS, *_LATENCIES)]]
    for option in options:
        counts, rate, attainment, *latencies = option.delivery
        workers = [f"{counts.prefill or '-'}", f"{counts.decode}", f"{option.gpus}"]
        served = [_number(rate), _number(rate / option.gpus), f"{attainment:.1%}"]
        rows.append([option.setup.topology, *workers, *served, *map(_quantiles, latencies)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *cells in rows:
        yield "  ".join(["", name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])


def _remarks(plan: Plan, profile: Profile, question: Question, options: list[Option]) -> Iterator[str]:
    if options:
        yield "Latencies are in ms, as the median / the 95th percentile."
    for option in options:
        if option.max_batch_tokens:
            yield f"The colocated fleet needs prefill.maxBatchTokens: {option.max_batch_tokens}."
    if question.handoff:
        yield f"The split fleet's handoff is assumed to move {question.handoff:g} GB/s for each rank."
    elif "split" in profile.prompts and (per_token := Costs(profile, "split").handoff.per_token):
        layout = plan.roles["decode"].rank.layout
        rate = layout.page_bytes / layout.page_tokens / per_token / 1e9
        yield f"The measured handoff is {rate:.2g} GB/s for each rank; --handoff assumes another rate."
    if plan.spec.speculation("decode").method:
        yield "The times are without the manifest's speculation."
    if not profile.gpu_bytes:
        yield "Each rank needs as many cores of its own as the profile's had."


def _verdict(options: list[Option], question: Question, unit: str) -> str:
    best = _best(options, question)
    (prefill, decode), rate = best.delivery.counts, best.delivery.rate
    fleet = {
        "colocated": f"Do not disaggregate: run {_count(decode, 'colocated worker')}",
        "paired": f"Disaggregate within each pod: run {_count(decode, 'paired pod')}",
        "split": f"Disaggregate: run {prefill:,} prefill and {_count(decode, 'decode worker')}",
    }[best.setup.topology]
    return (
        f"{fleet} on {_count(best.gpus, unit)}, for {_number(rate)} requests and "
        f"{_number(rate * question.traffic.output.mean)} output tokens a second."
    )


def _count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _quantiles(seconds: Quantiles) -> str:
    return f"{_ms(seconds.median)} / {_ms(seconds.p95)}"


def _ms(seconds: float) -> str:
    return _number(seconds * 1000)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
