"""The decision, on loads that are made up and on a simulated fleet."""

import math

import pytest

from benchmarks.autoscaling.days import draw_day
from benchmarks.autoscaling.fleet import Fleet
from benchmarks.autoscaling.policies import Fixed, Operator
from pdserve_api.spec import Autoscaling
from pdserve_api.worker_load import WorkerLoad
from pdserve_operator.autoscaling.decision import Memory, Pool, decide


class Deployment:
    """Its workers share the load equally. A decode step takes 10 ms, and 0.1 ms more for each stream."""

    def __init__(self, prefill=1, decode=1, gpus=1, start_seconds=60, **targets):
        self.targets = Autoscaling.model_validate(
            {"maxGPUs": 64, "ttftSeconds": 1, "itlSeconds": 0.02} | targets
        )
        self.replicas, self.gpus, self.start_seconds = (
            {"prefill": prefill, "decode": decode},
            gpus,
            start_seconds,
        )
        self.memory, self.now, self.changes, self.totals = Memory(), 0, [], {}

    def run(self, seconds, prompts=0, tokens=0, usage=0, idle_seconds=0):
        """The rates are per second, and a prompt takes 0.1 s."""
        for _ in range(seconds // 5):
            self.now += 5
            count = self.replicas["decode"] or 1
            step = 0.01 / max(0.05, 1 - 1e-4 * tokens / count)
            rates = {
                "prefill": {
                    "prefill_seconds": prompts / 10,
                    "prompts": prompts,
                    "prompt_tokens": 100 * prompts,
                },
                "decode": {"stream_steps": tokens, "decoded_tokens": tokens}
                | {"decode_seconds": count * bool(tokens), "decode_steps": count / step * bool(tokens)},
            }
            pools = {}
            for role, own in rates.items():
                totals = self.totals[role] = {
                    k: self.totals.get(role, {}).get(k, 0) + 5 * v for k, v in own.items()
                }
                gauges = {"base_step_seconds": 0.01, "usage": usage * step / 0.01} if role == "decode" else {}
                loads = (
                    {"all": WorkerLoad(seconds=self.now, **totals, **gauges)} if self.replicas[role] else {}
                )
                pools[role] = Pool(
                    self.replicas[role], self.gpus if role == "decode" else 1, self.start_seconds, loads
                )
            self.replicas, changes, self.memory = decide(
                self.targets, pools, idle_seconds, self.memory, self.now
            )
            self.changes += changes
        return tuple(self.replicas.values())

    @property
    def reasons(self):
        return [each.reason for each in self.changes]


@pytest.mark.parametrize("first", [1, 30])
def test_each_role_settles_near_what_its_own_target_needs(first):
    """A step of 20 ms holds 100 streams, so 22,000 tokens a second need 4.4 workers."""
    deployment = Deployment(first, first)
    prefill, decode = deployment.run(3600, prompts=25, tokens=22_000)
    assert 3 <= prefill <= 4 and 5 <= decode <= 6
    assert Deployment(itlSeconds=0.04).run(3600, prompts=25, tokens=22_000)[1] == 4
    assert Deployment(ttftSeconds=0.2).run(3600, prompts=25, tokens=22_000)[0] > prefill


def test_a_full_cache_adds_workers_though_steps_are_quick():
    assert Deployment().run(3600, prompts=1, tokens=1000, usage=3)[1] in (4, 5)


def test_a_target_below_the_models_speed_does_not_take_every_gpu():
    assert Deployment(itlSeconds=0.001).run(3600, prompts=1, tokens=1000) == (1, 1)


def test_a_load_that_wavers_changes_nothing():
    deployment = Deployment()
    for _ in range(2):
        deployment.changes = []
        for _ in range(20):
            deployment.run(60, prompts=35)
            deployment.run(120, prompts=15)
    assert deployment.changes == []


@pytest.mark.parametrize(("start_seconds", "delay"), [(60, 300), (900, 1800)])
def test_workers_stay_after_a_restart_of_the_operator_and_longer_if_they_start_slowly(start_seconds, delay):
    deployment = Deployment(4, 4, start_seconds=start_seconds)
    assert (deployment.run(delay - 10), deployment.run(20)) == ((4, 4), (1, 1))
    assert deployment.changes[0].message.startswith("scaled prefill from 4 to 1: the targets have lately")


def test_slow_starts_look_further_along_a_ramp():
    def at_the_end(start_seconds):
        deployment = Deployment(start_seconds=start_seconds)
        return [deployment.run(30, prompts=rate) for rate in range(100)][-1][0]

    assert at_the_end(900) >= at_the_end(10) + 2


def test_the_gpus_go_to_the_role_that_needs_them_and_never_exceed_the_limit():
    deployment = Deployment(20, 20, gpus=2, maxGPUs=9)
    assert sum(deployment.run(5)) + deployment.replicas["decode"] <= 9
    assert deployment.run(1800, prompts=90, tokens=2000) == (7, 1)
    assert deployment.run(1800, prompts=2, tokens=30_000) == (1, 4)
    deployment.changes = []
    deployment.run(1800, prompts=2, tokens=30_000)
    assert deployment.changes == []


def test_the_limit_is_announced_once():
    deployment = Deployment(maxGPUs=2)
    deployment.run(600, prompts=90)
    assert deployment.reasons == ["AtGPULimit"]


def test_it_sleeps_only_with_no_minimum_and_wakes_for_a_request():
    assert Deployment(0, 0, minReplicas=2).run(3600, idle_seconds=math.inf) == (2, 2)
    deployment = Deployment(minReplicas=0)
    assert deployment.run(890, idle_seconds=math.inf) == (1, 1)
    assert deployment.run(600, idle_seconds=math.inf) == (0, 0)
    assert deployment.run(5, idle_seconds=1) == (1, 1)
    assert deployment.reasons == ["Sleeping", "Waking"]


def test_a_long_stream_keeps_it_awake():
    targets, memory = Autoscaling.model_validate({"maxGPUs": 2, "minReplicas": 0}), Memory()
    for now in range(0, 3600, 60):
        pools = {"colocated": Pool(1, 1, 60, {"w": WorkerLoad(seconds=now, running=1)})}
        replicas, _, memory = decide(targets, pools, math.inf, memory, now)
        assert replicas == {"colocated": 1}


def test_a_worker_that_restarts_is_not_taken_for_less_load():
    deployment = Deployment()
    before = deployment.run(1800, prompts=25)
    pools = {
        role: Pool(count, 1, 60, {"all": WorkerLoad(seconds=1)})
        for role, count in deployment.replicas.items()
    }
    decision = decide(deployment.targets, pools, 0, deployment.memory, deployment.now + 5)
    assert tuple(decision.replicas.values()) == before
    assert min(decision.memory.tracks["prefill"].usage) >= 0


def test_a_short_simulated_day_meets_the_targets_where_a_fixed_fleet_of_its_cost_does_not():
    day = draw_day(7, seconds=4 * 3600)
    result = Fleet(day, 120).run(Operator(), {"prefill": 2, "decode": 2})
    assert result.met >= 0.95
    gpus = math.ceil(result.gpu_hours / 4)
    for prefill in range(1, gpus):
        assert Fleet(day, 120).run(Fixed(), {"prefill": prefill, "decode": gpus - prefill}, 0.95) is None
