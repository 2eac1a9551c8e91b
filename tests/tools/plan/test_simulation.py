"""The simulation, against formulas and queueing theory. The profile is imagined, so its times are exact."""

import itertools
import random
import statistics

import pytest
from msgspec import structs

from pdserve_router.fleet.fleet import _REQUEST_COST
from pdserve_tools.plan import fleet as fleet_module
from pdserve_tools.plan import fleet_slice
from pdserve_tools.plan.costs import Costs
from pdserve_tools.plan.fleet import Counts, Fleet, Setup
from pdserve_tools.plan.profile import BurstTime, PromptTime
from pdserve_tools.plan.schedulers import WorkerSize
from pdserve_tools.plan.search import highest_rate, smallest_fleet
from pdserve_tools.plan.traffic import Images, Job, Lengths, Targets, Traffic, draw_jobs
from pdserve_tools.plan.trial import Trials
from tests.support.profiles import LLAMA_8B, ROUND_TRIP, decode_seconds, imagined_profile, prompt_seconds

SEND = 4e-6
CHAT = Traffic(Lengths(1000, 3000), Lengths(20, 100))


def setup_for(topology, send=SEND, **changes):
    size = WorkerSize(12_000, 64, 1024, 8192, 1024, True, 1)._replace(**changes)
    costs = Costs(imagined_profile(split=send, paired=send), topology)
    return Setup(topology, costs, size, size, Counts(1, 1))


def served(setup, jobs, traffic=CHAT, counts=None):
    fleet = Fleet(setup, counts or Counts(setup.topology != "colocated", 1), traffic)
    fleet.serve(jobs)
    return fleet


def drawn(traffic, rate, count):
    return list(itertools.islice(draw_jobs(traffic, rate), count))


def test_costs_recover_the_formula_between_and_beyond_the_measurements():
    costs = setup_for("split").costs
    for streams, context in [(3, 90_000), (300, 600_000), (2000, 10**6)]:
        assert costs.decode(streams, context) == pytest.approx(decode_seconds(streams, context))
    assert costs.prompts.step([(50_000, 53_000)]) == pytest.approx(prompt_seconds(53_000, 50_000))
    both = decode_seconds(100, 10**5) + prompt_seconds(700) + prompt_seconds(900, 800)
    assert costs.mixed(100, 10**5, [(0, 700), (800, 900)]) == pytest.approx(both)
    assert costs.handoff.seconds(5000) == pytest.approx(5000 * SEND)


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize(("topology", "last_chunk_sent"), [("colocated", 0), ("split", 1024)])
def test_a_lone_request_takes_the_sum_of_its_steps(topology, last_chunk_sent, depth):
    prompt = 2 * 8192 + 1024  # the earlier chunks travel while later ones are computed
    served(setup_for(topology, 1e-6, steps_in_flight=depth), [job := Job(5.0, prompt, 200)])
    assert job.ttft == pytest.approx(ROUND_TRIP + prompt_seconds(prompt) + last_chunk_sent * 1e-6)
    assert job.itl == pytest.approx(decode_seconds(1, prompt + 100), rel=1e-4)


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("send", [SEND, 20 * SEND])
@pytest.mark.parametrize("contention", [0, 0.4, 1])
def test_writes_and_steps_slow_each_other_as_much_as_in_the_profiles_burst(contention, send, depth):
    def burst_seconds(prompts):
        shorter, longer = sorted([prompt_seconds(8192), 8192 * send])
        return ROUND_TRIP + shorter + longer + (prompts - 1) * (longer + contention * shorter)

    profile = structs.replace(imagined_profile(split=send), bursts={"split": BurstTime(6, burst_seconds(6))})
    setup = setup_for("split", steps_in_flight=depth)._replace(costs=Costs(profile, "split"))
    for count in (1, 20):
        served(setup, jobs := [Job(0.0, 8192, 1) for _ in range(count)])
        assert max(job.ttft for job in jobs) == pytest.approx(burst_seconds(count))


def test_a_cpus_writes_and_steps_take_turns():
    costs = Costs(structs.replace(imagined_profile(split=SEND), gpu_bytes=0), "split")
    served(setup_for("split")._replace(costs=costs), jobs := [Job(0.0, 8192, 1) for _ in range(5)])
    assert jobs[-1].ttft == pytest.approx(ROUND_TRIP + 5 * (prompt_seconds(8192) + 8192 * SEND))


@pytest.mark.parametrize(("ranks", "scale", "delay"), [({}, 1, 0.002), ({"tp": 2}, 0.5, 0)])
def test_prefill_has_the_colocated_steps_unless_its_ranks_differ(ranks, scale, delay):
    profile = imagined_profile(structs.replace(LLAMA_8B, prefill_ranks=ranks))
    own = [PromptTime(n, ROUND_TRIP + delay + scale * prompt_seconds(n)) for n in (64, 512, 1024, 2048)]
    own[2] = structs.replace(own[2], seconds=own[2].seconds * 1.1)  # noise, which must not be extrapolated
    costs = Costs(structs.replace(profile, prompts=profile.prompts | {"split": own}), "split")
    served(setup_for("split")._replace(costs=costs), jobs := [Job(0.0, 8192, 1), Job(0.0, 8192, 1)])
    assert jobs[1].ttft == pytest.approx(ROUND_TRIP + delay + 2 * scale * prompt_seconds(8192))


def test_a_shared_prefix_is_attended_to_but_neither_computed_nor_sent():
    traffic = Traffic(Lengths(7424, 7424), Lengths(9, 9), shared_prefix=6400)
    served(setup_for("split"), [job := Job(0.0, 7424, 9)], traffic)
    assert job.ttft == pytest.approx(ROUND_TRIP + prompt_seconds(7424, 6400) + 1024 * SEND)
    assert job.itl == pytest.approx(decode_seconds(1, 7429), rel=1e-4)
    served(setup_for("split", prefix_cache=False), [job := Job(0.0, 7424, 9)], traffic)
    assert job.ttft == pytest.approx(ROUND_TRIP + prompt_seconds(7424) + 7424 * SEND)


@pytest.mark.parametrize("topology", ["colocated", "split"])
def test_images_add_the_towers_time_in_pieces_that_keep_to_a_steps_budget(topology):
    images = Images(2, tokens=512, cost=20 * 1024, seconds=0.4)
    traffic, setup = CHAT._replace(images=images), setup_for(topology, 0, chunk_tokens=1024)
    first, second = jobs = [Job(0.0, 2048, 1000), Job(2.0, 2048, 1)]
    served(setup, jobs, traffic)
    assert first.ttft == pytest.approx(ROUND_TRIP + 2 * 0.4 + prompt_seconds(2048), rel=1e-2)
    assert first.last_token > second.first_token
    if topology == "colocated":
        assert 0.4 / 20 < first.pause < 1.1 * (decode_seconds(1, 3000) + prompt_seconds(2048, 1024))
    else:
        assert first.pause < decode_seconds(1, 3100)


def test_a_stream_waits_less_for_a_chunk_of_an_image_than_for_one_of_text():
    def pause(images):
        stream, _ = jobs = [Job(0.0, 2048, 200), Job(0.2, 2048, 1)]
        served(setup_for("colocated"), jobs, CHAT._replace(images=images))
        return stream.pause

    assert pause(Images(1, tokens=2040, cost=1, seconds=1e-6)) < 0.9 * pause(Images())


@pytest.mark.parametrize("depth", [1, 2])
def test_a_prompt_waits_for_the_steps_in_flight_and_stalls_only_a_colocated_stream(depth):
    step, mixed = decode_seconds(1, 200), decode_seconds(1, 200) + prompt_seconds(1024)
    arrival = prompt_seconds(128) + 4.5 * step
    stream, prompt = jobs = [Job(0.0, 128, 100), Job(arrival, 3072, 1)]
    served(setup_for("colocated", steps_in_flight=depth), jobs)
    waited = (depth - 0.5) * step
    assert prompt.ttft == pytest.approx(ROUND_TRIP + waited + 3 * step + prompt_seconds(3072), rel=1e-3)
    assert mixed < stream.pause < 1.1 * mixed
    stream, _ = jobs = [Job(0.0, 128, 100), Job(arrival, 3072, 1)]
    served(setup_for("split", steps_in_flight=depth), jobs)
    assert stream.pause == pytest.approx(step, rel=1e-2)


@pytest.mark.parametrize("on_gpu", [False, True])
def test_arriving_kv_delays_only_a_cpus_streams(on_gpu):
    profile = imagined_profile(split=SEND)
    profile = profile if on_gpu else structs.replace(profile, gpu_bytes=0)
    stream, _ = jobs = [Job(0.0, 128, 100), Job(0.1, 3072, 1)]
    served(setup_for("split")._replace(costs=Costs(profile, "split")), jobs)
    assert stream.pause == pytest.approx(decode_seconds(1, 200) + 3072 * SEND * (not on_gpu), rel=1e-2)


@pytest.mark.parametrize("bottleneck", ["prefill", "handoff"])
def test_waits_follow_the_pollaczek_khinchine_formula(bottleneck):
    """Equal prompts of one chunk each, arriving at random, make an M/D/1 queue."""
    traffic, send = Traffic(Lengths(128, 128), Lengths(1, 1)), 1e-3 * (bottleneck == "handoff")
    service, load = max(prompt_seconds(128), 128 * send), 0.6
    jobs = drawn(traffic, load / service, 4000)
    served(setup_for("split", send, chunk_tokens=128, pages=256), jobs, traffic)
    wait = statistics.mean(job.ttft for job in jobs) - ROUND_TRIP - prompt_seconds(128) - 128 * send
    assert wait == pytest.approx(load * service / (2 * (1 - load)), rel=0.1)


@pytest.mark.parametrize("topology", ["colocated", "split"])
def test_taking_steps_together_changes_nothing(topology, monkeypatch):
    together, singly = drawn(CHAT, 12, 100), drawn(CHAT, 12, 100)
    served(setup_for(topology, steps_in_flight=2), together)
    monkeypatch.setattr(fleet_module, "_LEAST_STRIDE", 1)
    monkeypatch.setattr(fleet_module, "_STRIDES_IN_A_CONTEXT", 10**9)
    served(setup_for(topology, steps_in_flight=2), singly)
    for figure in ("ttft", "itl", "pause"):
        ours, theirs = (statistics.mean(getattr(job, figure) for job in run) for run in (together, singly))
        assert ours == pytest.approx(theirs, rel=0.01)


@pytest.mark.parametrize("topology", ["colocated", "paired", "split"])
def test_every_request_finishes_in_a_cache_that_forces_retractions(topology):
    retractions = 0
    for seed in range(12):
        draw = random.Random(seed)
        size = {"pages": draw.randint(44, 150), "page_tokens": 16, "streams": draw.choice([2, 64])}
        size |= {"chunk_tokens": 128, "mixed_chunk_tokens": 32, "steps_in_flight": draw.choice([1, 2])}
        traffic = Traffic(Lengths(1, 300), Lengths(1, 400))
        if seed % 3 == 0:
            traffic = traffic._replace(prompt=Lengths(81, 300), images=Images(2, 40, 90, 0.01, seed % 2 == 0))
        jobs, workers = drawn(traffic, draw.choice([2, 50]), 40), draw.choice([1, 2])
        counts = Counts(workers * (topology != "colocated"), workers)
        fleet = served(setup_for(topology, draw.choice([0, 1e-3]), **size), jobs, traffic, counts)
        assert fleet.open_requests == 0
        assert all(job.output == 1 or job.pause * 1.001 >= job.itl >= decode_seconds(1, 0) for job in jobs)
        assert not any(worker._context for worker in fleet.decode)
        retractions += sum(worker.retractions for worker in fleet.decode)
    assert retractions > 50


def test_the_simulated_router_weighs_requests_as_the_real_one_does():
    assert fleet_module.REQUEST_COST == _REQUEST_COST


def attainment(setup, counts, rate, targets):
    """Of the whole fleet, over more requests than a trial has."""
    served(setup, jobs := drawn(CHAT, rate, 1500), counts=counts)
    return statistics.mean(map(targets.are_met, jobs[200:-50]))


@pytest.mark.parametrize(("topology", "gpus"), [("colocated", 10), ("split", 5)])
def test_the_highest_rate_holds_on_the_whole_fleet_and_a_higher_one_does_not(topology, gpus):
    setup, targets = setup_for(topology), Targets(0.2, 0.01)
    best = highest_rate(Trials(setup, CHAT, targets), gpus)
    assert setup.gpus(best.counts) == gpus
    assert attainment(setup, best.counts, best.rate * 0.95, targets) >= 0.95
    assert attainment(setup, best.counts, best.rate * 1.15, targets) < 0.95


def test_no_smaller_split_fleet_meets_the_targets():
    trials = Trials(setup_for("split"), CHAT, Targets(0.2, 0.0065))
    prefill, decode = smallest_fleet(trials, 40).counts
    assert min(prefill, decode) > 1
    total = prefill + decode - 1
    assert not any(trials.run(Counts(count, total - count), 40) for count in range(1, total))


def test_a_slice_keeps_the_waits_of_prompts_that_it_no_longer_sends(monkeypatch):
    traffic, counts = Traffic(Lengths(100, 300), Lengths(5, 15)), Counts(1, 24)
    trials = Trials(setup_for("split", 0), traffic, Targets(0.2, 1))
    always = trials.run(counts, 160).ttft
    monkeypatch.setattr(fleet_slice, "_MOST_OTHER_PROMPTS", 600)
    assert trials.run(counts, 160).ttft == pytest.approx(always, rel=0.3)
    assert always.median > 2 * trials.idle().ttft.median
