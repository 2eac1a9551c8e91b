"""The plan, against a simulated cluster in which workers load in any order."""

import itertools
import random
from dataclasses import dataclass

import pytest

from pdserve_api.spec import Rollout
from pdserve_operator.rollout import Workload, plan_rollout

ROLES = ("prefill", "decode")


@dataclass
class Worker:
    role: str
    template: str  # its first letter is the revision
    available: bool = False


class Simulation:
    """It starts with template `a` on both roles. Templates that end in `!` never load."""

    def __init__(self, prefill, decode, surge, unavailable, seed=0):
        self.wanted = {"prefill": prefill, "decode": decode}
        self.limits = Rollout(maxSurge=surge, maxUnavailable=unavailable)
        self.workers = [Worker(role, "a", True) for role in ROLES for _ in range(self.wanted[role])]
        self.templates = [(role, "a") for role in ROLES]  # newest first
        self.current = dict.fromkeys(ROLES, "a")
        self.random = random.Random(seed)
        self.history = []  # of what serves

    def edit(self, prefill, decode=None):
        self.current = {"prefill": prefill, "decode": decode or prefill}
        self.templates = [
            each for each in self.current.items() if each not in self.templates
        ] + self.templates

    def of(self, role, template=None):
        return [each for each in self.workers if each.role == role and template in (None, each.template)]

    def serving(self, role):
        partners = {each.template[0] for each in self.workers if each.available and each.role != role}
        return sum(each.available and each.template[0] in partners for each in self.of(role))

    def reconcile(self):
        workloads = []
        for role, template in self.templates:
            members = self.of(role, template)
            available = sum(each.available for each in members)
            workloads.append(
                Workload(template, role, template[0], self.current[role] == template, len(members), available)
            )
        plan = plan_rollout(workloads, self.wanted, self.limits)
        for workload in plan.workloads:
            members = sorted(self.of(workload.role, workload.template), key=lambda each: not each.available)
            surplus = {id(each) for each in members[workload.replicas :]}  # as a ReplicaSet picks them
            self.workers = [each for each in self.workers if id(each) not in surplus]
            self.workers += [
                Worker(workload.role, workload.template) for _ in range(workload.replicas - len(members))
            ]
        self.blocked = plan.blocked
        self.history.append({role: (self.serving(role), len(self.of(role))) for role in ROLES})
        return plan.workloads != workloads

    def run(self, loads=10_000):
        for _ in range(loads):
            while self.reconcile():
                pass
            if not (loading := [w for w in self.workers if not w.available and not w.template.endswith("!")]):
                return
            self.random.choice(loading).available = True

    def is_done(self):
        return all(len(self.of(r)) == len(self.of(r, self.current[r])) == self.wanted[r] for r in ROLES)

    def least_serving(self, role):
        return min(step[role][0] for step in self.history)

    def most_workers(self, role):
        return max(step[role][1] for step in self.history)


SIZES = list(itertools.product((1, 2, 3, 7), repeat=2))
LIMITS = [(1, 0), (0, 1), (1, 1), (3, 0), (0, 2), (9, 9)]


@pytest.mark.parametrize(("surge", "unavailable"), LIMITS)
@pytest.mark.parametrize("edit", [("b", "b"), ("a", "a2"), ("a2", "a"), ("a2", "a2")], ids="-".join)
def test_a_rollout_completes_within_its_limits(surge, unavailable, edit):
    for sizes, seed in itertools.product(SIZES, range(3)):
        cluster = Simulation(*sizes, surge, unavailable, seed)
        cluster.edit(*edit)
        cluster.run()
        assert cluster.is_done() and not cluster.blocked, sizes
        for role, size in cluster.wanted.items():
            assert cluster.most_workers(role) <= size + surge
            if surge or min(sizes) > unavailable:  # or else the limits allow an outage
                assert cluster.least_serving(role) >= size - unavailable, sizes


@pytest.mark.parametrize("edit", [("b!", "b!"), ("b", "b!"), ("b!", "b"), ("a", "a!")], ids="-".join)
def test_workers_that_never_load_leave_the_old_ones_serving(edit):
    for sizes in SIZES:
        cluster = Simulation(*sizes, 1, 0)
        cluster.edit(*edit)
        cluster.run()
        assert [len(cluster.of(role, "a")) for role in ROLES] == list(sizes)


@pytest.mark.parametrize("edit", [("b!", "b!"), ("b!", "b"), ("a", "a!")], ids="-".join)
@pytest.mark.parametrize("restarting", [["prefill"], ["decode"], ROLES], ids="-".join)
def test_old_workers_that_restart_meanwhile_are_kept(edit, restarting):
    cluster = Simulation(1, 2, 1, 0)
    cluster.edit(*edit)
    cluster.run()
    for role in restarting:
        for worker in cluster.of(role, "a"):
            worker.available = False
    cluster.run()
    assert [cluster.serving(role) for role in ROLES] == [1, 2]


@pytest.mark.parametrize(("surge", "unavailable"), LIMITS)
def test_any_series_of_edits_and_reverts_keeps_serving(surge, unavailable):
    for seed in range(150):
        chance = random.Random(seed)
        cluster = Simulation(*(sizes := chance.choice(SIZES)), surge, unavailable, seed)
        for template in chance.choices(["a", "b", "c", "d", "e!"], k=4):
            cluster.edit(template)
            cluster.run(loads=chance.randrange(1, 8))
        cluster.edit(chance.choice("abf"))
        cluster.run()
        assert cluster.is_done() != cluster.blocked, seed
        assert not (surge and cluster.blocked), seed
        if min(sizes) > unavailable:
            assert all(cluster.least_serving(r) >= cluster.wanted[r] - unavailable for r in ROLES), seed


def test_without_surge_the_only_prefill_worker_stays_until_a_new_decode_worker_has_loaded():
    cluster = Simulation(1, 4, 0, 1)
    cluster.edit("b!")
    cluster.run()
    assert (cluster.least_serving("prefill"), cluster.least_serving("decode")) == (1, 3)


def test_a_role_that_loads_faster_does_not_run_ahead():
    cluster = Simulation(6, 6, 1, 0)
    cluster.edit("b")
    cluster.run(loads=1)
    for worker in cluster.of("decode", "b"):
        worker.available = True
    for _ in range(6):
        for worker in cluster.of("prefill", "b"):
            worker.available = True
        cluster.reconcile()
    assert (len(cluster.of("prefill", "a")), len(cluster.of("decode", "a"))) == (4, 5)


def test_two_old_revisions_without_surge_block_and_change_nothing():
    workloads = [
        Workload(role, role, "c", True, int(role == "decode"), int(role == "decode")) for role in ROLES
    ] + [
        Workload(name, role, name, False, count, count)
        for name, role, count in [
            ("b", "prefill", 1),
            ("b", "decode", 3),
            ("a", "prefill", 1),
            ("a", "decode", 2),
        ]
    ]
    plan = plan_rollout(workloads, {"prefill": 2, "decode": 6}, Rollout(maxSurge=0, maxUnavailable=1))
    assert (plan.blocked, plan.workloads) == (True, workloads)


@pytest.mark.parametrize(("ordinals", "left"), [(None, 2), ((0, 1), 2), ((0, 2), 3)])
def test_a_leader_worker_set_would_drop_its_last_worker_and_not_its_unready_one(ordinals, left):
    workloads = [
        Workload("p", "prefill", "a", True, 1, 1),
        Workload("new", "decode", "a", True, 1, 1),
        Workload("old", "decode", "a", False, 3, 2, ordinals),
    ]
    plan = plan_rollout(workloads, {"prefill": 1, "decode": 3}, Rollout())
    assert plan.workloads[2].replicas == left


@pytest.mark.parametrize("wanted", [(0, 0), (0, 3), (1, 1), (5, 2)])
@pytest.mark.parametrize("template", ["a", "b"])
def test_scaling_in_mid_rollout(wanted, template):
    cluster = Simulation(3, 3, 1, 0)
    cluster.edit(template)
    cluster.run(loads=3)
    cluster.wanted = dict(zip(ROLES, wanted, strict=True))
    cluster.run()
    assert cluster.is_done()
