"""Paired and colocated deployments: their pods, their scaling, and rollouts between topologies."""

import itertools
import random
from dataclasses import replace

import msgspec
import pytest

from pdserve_api.launch import PairLaunch, WorkerLaunch
from pdserve_api.spec import Autoscaling, pool_roles
from pdserve_api.worker_load import WorkerLoad
from pdserve_operator.autoscaling.decision import Memory, Pool, decide
from pdserve_operator.conversion import converted_counts
from pdserve_operator.render.workloads import current_workload
from pdserve_operator.rollout import Workload, with_partners
from pdserve_operator.traffic import NO_ROUTING
from tests.api.test_rules import COLOCATED, PAIRED
from tests.operator.examples import context
from tests.operator.test_canary import TIGHT, Cluster, outcomes
from tests.operator.test_render import container, decode_pod, variables

TOPOLOGIES = ("colocated", "paired", "split")
CHANGES = list(itertools.product(TOPOLOGIES, repeat=2))[:-1]


def launch_of(pod, kind):
    return msgspec.json.decode(variables(pod)["PDSERVE_LAUNCH"], type=kind)


def test_a_paired_pod_has_one_container_with_what_both_roles_need():
    pod = decode_pod(
        PAIRED,
        "device=cuda",
        "prefill={parallelism: {tp: 2}, resources: {requests: {cpu: 1500m}, limits: {memory: 1Gi}}}",
        "decode={parallelism: {tp: 4}, resources: {requests: {cpu: 2, memory: 1G}, limits: {memory: 3Gi}}}",
    )
    assert len(pod["spec"]["containers"]) == 1
    assert container(pod)["resources"] == {
        "requests": {"cpu": "3500m", "memory": str(2**30 + 10**9), "nvidia.com/gpu": "6"},
        "limits": {"memory": "4096Mi", "nvidia.com/gpu": "6"},
    }
    prefill, decode = (pair := launch_of(pod, PairLaunch)).prefill, pair.decode
    assert [(each.ranks_before, each.machine_ranks, each.device) for each in (prefill, decode)] == [
        (0, 6, "cuda"),
        (2, 6, "cuda"),
    ]
    assert (prefill.partner_port, decode.partner_port) == (decode.listener.port, prefill.listener.port)


def test_a_colocated_pod_has_the_settings_of_decode_and_the_chunks_of_prefill():
    launch = launch_of(
        decode_pod(COLOCATED, "prefill.maxBatchTokens=64", "decode.kvCacheTokens=4096"), WorkerLaunch
    )
    assert (launch.role, launch.max_batch_tokens, launch.kv_cache_tokens) == ("colocated", 64, 4096)


def test_a_topology_is_a_revision_and_prefills_settings_replace_the_pods_that_use_them():
    def name(*overrides):
        return current_workload(context(*overrides), "decode", [])["metadata"]["name"]

    assert len({context(f"topology={each}").revision for each in TOPOLOGIES}) == 3
    assert context("topology=split").revision == context().revision
    for each in TOPOLOGIES:
        is_kept = name(f"topology={each}") == name(f"topology={each}", "prefill.maxBatchTokens=64")
        assert is_kept == (each == "split")


def test_pairs_are_sized_for_the_busier_role_and_colocated_workers_for_both():
    def size(*, is_paired):
        targets, memory = Autoscaling.model_validate({"maxGPUs": 64, "ttftSeconds": 600}), Memory()
        for now in range(5, 900, 5):  # five workers' time goes into prompts, and decode fills four caches
            load = WorkerLoad(seconds=now, prefill_seconds=4.5 * now, prompts=45 * now, usage=3.4)
            pools = {"decode": Pool(1, 1 + is_paired, 1, {"all": load}, is_paired)}
            counts, _, memory = decide(targets, pools, 0, memory, now)
        return counts["decode"]

    assert (size(is_paired=True), size(is_paired=False)) == (5, 9)


@pytest.mark.parametrize(
    ("counts", "old", "new", "expected"),
    [
        ({"prefill": 1, "decode": 4}, "split", "paired", {"decode": 3}),
        ({"prefill": 1, "decode": 4}, "split", "colocated", {"decode": 5}),
        ({"prefill": 1, "decode": 5}, "colocated", "split", {"prefill": 1, "decode": 4}),  # a revert
        ({"decode": 3}, "paired", "split", {"prefill": 3, "decode": 3}),
        ({"decode": 1}, "colocated", "split", {"prefill": 1, "decode": 1}),
        ({"decode": 0}, "paired", "split", {"prefill": 0, "decode": 0}),
    ],
)
def test_a_change_of_topology_keeps_the_number_of_workers(counts, old, new, expected):
    assert converted_counts(counts, old, new) == expected


class Converting(Cluster):
    """It starts with revision `a` serving, on so many workers."""

    def __init__(self, topology, workers, *overrides):
        self.workers, self.limits = workers, overrides
        self.routing, self.evidence, self.served_seconds, self.workloads = NO_ROUTING, None, 0, []
        self.history = []
        self.convert("a", topology)
        self.history = []

    def convert(self, revision, topology, percent=None):
        canary = [] if percent is None else [f"rollout.canary.percent={percent}"]
        self.spec = context(*self.limits, *canary, f"topology={topology}").spec
        self.wanted = dict.fromkeys(pool_roles(topology), self.workers // (1 + (topology != "colocated")))
        new = [
            Workload(f"{revision}-{role}", role, revision, True, 0, 0, topology=topology)
            for role in self.wanted
        ]
        known = [replace(each, current=each.revision == revision) for each in self.workloads]
        self.workloads = [
            each for each in new if each.template not in {old.template for old in known}
        ] + known
        return self.run()

    def of(self, revision):
        return count(each for each in self.workloads if each.revision == revision)

    @property
    def least_serving(self):
        steps = (with_partners(step, lambda each: each.available) for step in self.history)
        return min(count(step, "available") for step in steps)


def count(workloads, field="replicas"):
    return sum(getattr(each, field) * (1 + (each.topology == "paired")) for each in workloads)


@pytest.mark.parametrize(("old", "new"), CHANGES)
@pytest.mark.parametrize(("surge", "unavailable"), [(1, 0), (0, 1), (2, 1)])
def test_a_rollout_completes_within_its_limits(old, new, surge, unavailable):
    for workers in (2, 4, 6, 14):
        limits = f"rollout={{maxSurge: {surge}, maxUnavailable: {unavailable}}}"
        cluster = Converting(old, workers, limits).convert("b", new)
        would_stop = (workers, surge, new) == (2, 0, "colocated") and old != new
        expected = (workers, 0, True) if would_stop else (0, workers, False)
        assert (cluster.of("a"), cluster.of("b"), cluster.blocked) == expected, workers
        assert max(map(count, cluster.history)) <= workers + 2 * surge
        assert cluster.least_serving >= workers - 2 * unavailable


@pytest.mark.parametrize(("old", "new"), CHANGES)
@pytest.mark.parametrize("limits", [(), (TIGHT,)])
def test_a_canary_holds_its_share_and_a_rejected_one_gives_it_back(old, new, limits):
    cluster = Converting(old, 16, *limits).convert("b", new, 25)
    assert (cluster.of("a"), cluster.of("b"), cluster.blocked) == (12, 4, False)
    cluster.evidence = outcomes(0, 20), outcomes(50)
    assert (cluster.run().of("a"), cluster.of("b"), cluster.routing.traffic.rejected) == (16, 0, True)
    cluster.evidence = None
    assert (cluster.convert("c", new).of("a"), cluster.of("c")) == (0, 16)


def test_any_series_of_conversions_and_canaries_keeps_serving():
    for seed in range(60):
        chance = random.Random(seed)
        topologies = {revision: chance.choice(TOPOLOGIES) for revision in "abcd"}
        cluster = Converting(topologies["a"], workers := chance.choice((2, 4, 10)))
        for revision in chance.choices("abcd", k=4):
            cluster.convert(revision, topologies[revision], chance.choice((None, 0, 10, 50, 90)))
        cluster.convert(revision, topologies[revision])
        assert count(cluster.workloads) == cluster.of(revision) == workers, seed
        assert cluster.least_serving >= workers, seed
