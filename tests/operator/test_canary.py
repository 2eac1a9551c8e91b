"""Canaries, trials and rejections, against a cluster whose workers load between reconciles."""

import itertools
import random
from dataclasses import replace

import pytest
from msgspec import structs
from scipy.stats import fisher_exact

from pdserve_api.fleet_report import Outcomes, Traffic
from pdserve_api.spec import ROLES
from pdserve_operator.canary import stable_templates
from pdserve_operator.observed_state import ObservedState, observe, routers_behind
from pdserve_operator.rollout import Workload, serving
from pdserve_operator.traffic import NO_ROUTING, next_routing, plan_workers
from pdserve_operator.trial import Score, Trial
from tests.operator.examples import NOW, context, pod, report

TIGHT = "rollout={maxSurge: 0, maxUnavailable: 1}"
SLEEPS = "autoscaling={maxGPUs: 8, minReplicas: 0}"


def outcomes(succeeded, faults=0):
    return Outcomes(succeeded=succeeded, faults=list(map(str, range(faults))), cause="it crashed")


class Cluster:
    """It starts with revision `a` serving. A template's first letter is its revision."""

    def __init__(self, prefill, decode, *overrides):
        self.wanted, self.overrides = {"prefill": prefill, "decode": decode}, overrides
        self.workloads = [Workload(f"a-{role}", role, "a", True, n, n) for role, n in self.wanted.items()]
        self.routing, self.evidence, self.served_seconds, self.history = NO_ROUTING, None, 0, []
        self.edit("a")

    def edit(self, template, percent=None):
        canary = [] if percent is None else [f"rollout.canary.percent={percent}"]
        self.spec, names = (
            context(*self.overrides, *canary).spec,
            {f"{template}-{role}": role for role in ROLES},
        )
        known = {each.template for each in self.workloads}
        new = [Workload(name, role, name[0], True, 0, 0) for name, role in names.items() if name not in known]
        self.workloads = new + [replace(each, current=each.template in names) for each in self.workloads]
        return self.run()

    def run(self):
        for _ in range(200):
            before, routing = self.workloads, self.routing
            self._reconcile()
            self.history.append(self.workloads)
            if self.workloads == before and self.routing == routing:
                if not (loading := [each for each in before if each.available < each.replicas]):
                    return self
                self.workloads = [
                    replace(each, available=each.available + (each is loading[0])) for each in before
                ]
        raise AssertionError("it does not settle")

    def _reconcile(self):
        observed = ObservedState([], [], can_serve=any(serving(self.workloads).values()))
        if self.evidence:
            new, old = self.evidence
            changes = {"traffic": self.routing.traffic, "candidate": new, "others": old, "idle_seconds": 1}
            observed.reports = [structs.replace(report(), **changes)] * 2
            observed.served_seconds = {self.routing.traffic.candidate: self.served_seconds}
        self.routing = next_routing(self.routing, self.spec, self.wanted, self.workloads, observed)
        plan = plan_workers(self.routing, self.spec, self.wanted, self.workloads, observed)
        kept = (
            stable_templates(plan.workloads, self.routing.traffic.stable) if self.routing.keeps_stable else ()
        )
        self.workloads = [
            each for each in plan.workloads if each.current or each.replicas or each.template in kept
        ]
        self.blocked = plan.blocked

    def sizes(self, revision):
        own = [each for each in self.workloads if each.revision == revision]
        return tuple(sum(each.replicas for each in own if each.role == role) for role in ROLES)


def test_a_canary_holds_its_share_of_the_workers_until_it_is_raised_or_removed():
    cluster = Cluster(2, 10).edit("b", 10)
    assert (cluster.sizes("b"), cluster.sizes("a")) == ((1, 1), (2, 9))
    assert cluster.routing.traffic == Traffic(stable="a", candidate="b", percent=10)
    assert (cluster.edit("b", 50).sizes("b"), cluster.sizes("a")) == ((1, 5), (1, 5))
    cluster.wanted = {"prefill": 4, "decode": 20}
    assert (cluster.run().sizes("b"), cluster.sizes("a")) == ((2, 10), (2, 10))
    assert (cluster.edit("b").sizes("b"), cluster.sizes("a")) == ((4, 20), (0, 0))
    assert cluster.routing.traffic == Traffic(stable="b")


def test_a_further_edit_replaces_the_canary_and_a_revert_is_not_held():
    cluster = Cluster(4, 4).edit("b", 25).edit("c", 25)
    assert [cluster.sizes(each) for each in "abc"] == [(3, 3), (0, 0), (1, 1)]
    assert cluster.edit("a", 25).sizes("a") == (4, 4) and cluster.routing.traffic == Traffic(stable="a")


@pytest.mark.parametrize("overrides", [(), (TIGHT,), ("rollout.maxSurge=3",)])
def test_any_series_of_shares_keeps_to_the_limits(overrides):
    for seed, sizes in enumerate(itertools.product((2, 3, 7), repeat=2)):
        cluster, chance = Cluster(*sizes, *overrides), random.Random(seed)
        for percent in chance.choices([0, 1, 10, 50, 90, 99], k=4):
            cluster.edit("b", percent)
            assert all(cluster.sizes("a") + cluster.sizes("b")) and not cluster.blocked
        assert cluster.edit("b", 100).sizes("b") == sizes
        limits = cluster.spec.rollout
        for workloads, (role, count) in itertools.product(cluster.history, cluster.wanted.items()):
            assert sum(each.replicas for each in workloads if each.role == role) <= count + limits.max_surge
            assert serving(workloads)[role] >= count - limits.max_unavailable, (sizes, workloads)


def test_a_canary_that_has_no_room_says_so_and_changes_nothing():
    cluster = Cluster(1, 4, TIGHT).edit("b", 10)
    assert (cluster.blocked, cluster.sizes("a"), cluster.sizes("b")) == (True, (1, 4), (0, 0))


def test_a_canary_outlasts_sleep():
    cluster = Cluster(1, 1, SLEEPS).edit("b", 10)
    cluster.wanted = dict.fromkeys(ROLES, 0)
    assert cluster.run().routing.traffic.asleep and cluster.sizes("a") == (0, 0)
    cluster.wanted = dict.fromkeys(ROLES, 1)
    assert cluster.run().routing.traffic == Traffic(stable="a", candidate="b", percent=10)
    assert cluster.sizes("a") == cluster.sizes("b") == (1, 1)


@pytest.mark.parametrize("end", ["requests", "time"])
def test_the_old_revision_stays_until_the_new_one_has_answered_some_clients(end):
    cluster = Cluster(1, 1)
    cluster.evidence = outcomes(1), outcomes(50)
    assert cluster.edit("b").sizes("a") == cluster.sizes("b") == (1, 1)
    if end == "time":
        cluster.served_seconds = 61
    else:
        cluster.evidence = outcomes(5), outcomes(50)  # at each of two routers
    assert cluster.run().sizes("a") == (0, 0)


@pytest.mark.parametrize("overrides", [(), (TIGHT,)])
def test_a_failing_revision_gives_its_workers_back_until_they_are_changed(overrides):
    cluster = Cluster(4, 4, *overrides).edit("b", 50)
    cluster.evidence = outcomes(0, 3), outcomes(50)
    assert (cluster.run().sizes("a"), cluster.sizes("b")) == ((4, 4), (0, 0))
    assert "3 of its last 3 requests failed, against 0 of 100" in cluster.routing.rejection.message
    cluster.evidence = None
    assert cluster.edit("b").routing.traffic.rejected and cluster.sizes("a") == (4, 4)
    assert cluster.edit("b2").sizes("b") == (4, 4) and cluster.routing.rejection is None


@pytest.mark.parametrize(
    ("new", "old", "fails"),
    [
        ((3, 3), (100, 0), True),
        ((100, 30), (100, 5), True),
        ((2, 2), (1000, 0), False),  # as one lost node could cause
        ((100, 5), (1000, 0), False),
        ((50, 50), (0, 0), False),
        ((50, 50), (50, 48), False),
    ],
)
def test_a_revision_fails_only_while_the_old_one_succeeds(new, old, fails):
    assert Trial(Score(*new, ""), Score(*old, ""), True).has_failed == fails


def test_the_verdict_agrees_with_scipy():
    for faults, old_faults in itertools.product(range(4, 41, 3), range(0, 30, 4)):
        chance = fisher_exact([[faults, 40 - faults], [old_faults, 100 - old_faults]], "greater").pvalue
        assert Trial(Score(40, faults, ""), Score(100, old_faults, ""), True).has_failed == (chance < 1e-4)


def test_workers_replace_none_until_their_revision_has_answered_a_probe():
    pods = [pod("p", "prefill"), pod("d", "decode"), pod("r", "router")]
    pending, failed = (
        observe(pods, {"r": structs.replace(report(p=16, d=16), unproven={"a": cause})}, NOW)
        for cause in ("", "no answer")
    )
    assert (pending.available, pending.awaits_links, pending.problems) == ([], True, [])
    assert (failed.available, [each.reason for each in failed.problems]) == ([], ["ProbeFailed"])


def test_traffic_goes_to_routers_that_differ_or_were_not_asked():
    wanted, pods = Traffic(stable="a"), [pod(name, "router") for name in ("same", "other", "old", "new")]
    follows = {"same": wanted, "other": Traffic(), "old": None}
    reports = {name: structs.replace(report(), traffic=traffic) for name, traffic in follows.items()}
    assert routers_behind(pods, reports, wanted) == [pods[1], pods[3]]
