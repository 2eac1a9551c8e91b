from dataclasses import replace
from datetime import timedelta

import pytest

from pdserve_operator.events import events_of
from pdserve_operator.names import WIRE
from pdserve_operator.observed_state import observe, routers_to_poll
from pdserve_operator.pod_problems import find_problems, pod_problem, problems_of_deleted_pods
from pdserve_operator.problem import Problem
from pdserve_operator.render.merge import merge
from pdserve_operator.render.workloads import router_deployment
from pdserve_operator.rollout import Plan, Workload
from pdserve_operator.status import Progress, next_status
from tests.operator.examples import NOW, context, pod, report

PAIR = [pod("p", "prefill"), pod("d", "decode")]
ROUTER = pod("r", "router")
LINKED = report(p=16, d=16)
UNSCHEDULED = {"conditions": [{"type": "PodScheduled", "reason": "Unschedulable", "message": "no GPU"}]}


def available(observed):
    return {each["metadata"]["name"] for each in observed.available}


def test_a_worker_counts_once_every_router_has_linked_to_it():
    pods = [*PAIR, ROUTER, pod("r2", "router")]
    lagging = observe(pods, {"r": LINKED, "r2": report(p=16)}, NOW)
    assert (available(lagging), lagging.awaits_links, lagging.problems) == ({"p"}, True, [])
    assert available(observe(pods, {"r": LINKED, "r2": LINKED}, NOW)) == {"p", "d"}


def test_a_router_that_cannot_be_asked_is_given_time_instead():
    early, late = (observe([*PAIR, ROUTER], {"r": None}, NOW + timedelta(seconds=s)) for s in (0, 60))
    assert (available(early), available(late)) == (set(), {"p", "d"})
    assert early.can_serve and not late.problems


def test_a_worker_that_a_router_never_links_to_is_a_problem():
    reports = {"r": report(False, {"d": "401"}, p=16)}
    observed = observe([*PAIR, ROUTER], reports, NOW + timedelta(seconds=60))
    assert [(each.reason, each.message) for each in observed.problems] == [
        ("WorkerUnreachable", "a router cannot use d: 401")
    ]


def test_only_partners_of_one_revision_can_refuse_each_other():
    pods = [*PAIR, ROUTER, pod("odd", "decode"), pod("next", "decode", revision="b")]
    observed = observe(pods, {"r": report(p=16, d=16, odd=32, next=64)}, NOW)
    assert available(observed) == {"p", "d", "next"}
    assert [each.message for each in observed.problems] == [
        "p and odd differ: layout.page_size: prefill has 16, decode has 32"
    ]


@pytest.mark.parametrize(
    ("pods", "answer"),
    [
        ([*PAIR, ROUTER], report(False, p=16, d=32)),
        ([*PAIR, pod("r", "router", ready_for=None)], LINKED),
        ([PAIR[0], pod("d", "decode", terminating=True), ROUTER], LINKED),
        ([PAIR[0], pod("d", "decode", phase="Failed"), ROUTER], LINKED),
        ([PAIR[0], pod("d", "decode", revision="b"), ROUTER], None),
    ],
)
def test_when_nothing_can_answer(pods, answer):
    assert not observe(pods, {"r": answer}, NOW).can_serve


def test_routers_that_get_no_traffic_are_asked_only_if_none_does():
    starting, leaving = pod("r2", "router", ready_for=None), pod("r3", "router", terminating=True)
    assert routers_to_poll([*PAIR, ROUTER, starting, leaving]) == [ROUTER]
    assert routers_to_poll([*PAIR, starting, leaving]) == [starting]


def waiting(reason, **last):
    return {"state": {"waiting": {"reason": reason}}, "lastState": {"terminated": last} if last else {}}


@pytest.mark.parametrize(
    ("container", "expected"),
    [
        (waiting("ContainerCreating"), None),
        ({"state": {"running": {}}}, None),
        ({"state": {"terminated": {"exitCode": 0}}}, None),
        (waiting("ImagePullBackOff"), ("ImagePullFailed", "d: ImagePullBackOff")),
        (waiting("CreateContainerConfigError"), ("ContainerFailed", "d: CreateContainerConfigError")),
        (
            waiting("CrashLoopBackOff", exitCode=2, message="no such folder\n"),
            ("StartFailed", "d: no such folder"),
        ),
        (
            {"state": {"running": {}}, "lastState": {"terminated": {"exitCode": 137, "reason": "OOMKilled"}}},
            ("ContainerFailed", "d: container c exited with code 137 (OOMKilled)"),
        ),
    ],
)
@pytest.mark.parametrize("field", ["containerStatuses", "initContainerStatuses"])
def test_a_containers_problem(container, expected, field):
    statuses = {field: [container | {"name": "c"}]}
    problem = pod_problem(pod("d", "decode", ready_for=None, **statuses))
    assert (problem and (problem.reason, problem.message)) == expected
    assert pod_problem(pod("d", "decode", **statuses)) is None


def test_a_pod_that_waits_for_a_draining_workers_gpu_is_no_problem():
    pending, draining = pod("new", "decode", **UNSCHEDULED), pod("old", "decode", terminating=True)
    assert not find_problems([], observe([pending, draining], {}, NOW), NOW)
    assert [each.message for each in find_problems([], observe([pending], {}, NOW), NOW)] == ["new: no GPU"]


def reasons(pods, seconds=0, **reports):
    now = NOW + timedelta(seconds=seconds)
    return [each.reason for each in find_problems([], observe(pods, reports, now), now)]


def test_a_pod_whose_volume_never_mounts_is_a_problem():
    def pending(**containers):
        return [pod("d", "decode", ready_for=None, phase="Pending", startTime=NOW.isoformat(), **containers)]

    stuck = pending(containerStatuses=[waiting("ContainerCreating")])
    assert (reasons(stuck, 599), reasons(stuck, 600)) == ([], ["PodNotStarting"])
    assert not reasons(pending(initContainerStatuses=[{"state": {"running": {}}}]), 600)


def test_an_eviction_is_a_problem_until_the_replacement_is_ready():
    def evicted(seconds_ago):
        at = (NOW - timedelta(seconds=seconds_ago)).isoformat()
        conditions = [{"type": "DisruptionTarget", "lastTransitionTime": at}]
        return pod("gone", "decode", phase="Failed", reason="Evicted", message="disk", conditions=conditions)

    loading = pod("d", "decode", ready_for=None)
    assert reasons([evicted(10), loading]) == ["PodEvicted"]
    assert reasons([evicted(10), pod("d", "decode")]) == reasons([evicted(86400), loading]) == []


def test_two_sets_of_weights_in_one_revision_are_a_problem():
    answer = report(p=16, d=16, p2=32, d2=32)
    answer.compatibilities[1]["model"]["weights"] = "moved"
    for revision, expected in (("a", ["WeightsDiffer"]), ("b", [])):
        others = [pod("p2", "prefill", revision=revision), pod("d2", "decode", revision=revision)]
        assert reasons([*PAIR, *others, ROUTER], r=answer) == expected


def test_a_start_up_error_outlives_the_pods_of_its_group():
    refusal = [waiting("CrashLoopBackOff", exitCode=2, message="no such folder")]
    dying = pod("d", "follower", ready_for=None, terminating=True, containerStatuses=refusal)
    last = {"type": "Degraded", "reason": "StartFailed", "message": "as before", "observedGeneration": 1}

    def messages(pods, generation, unfinished):
        resource = {"metadata": {"generation": generation}, "status": {"conditions": [last]}}
        return [
            each.message for each in problems_of_deleted_pods(resource, unfinished, observe(pods, {}, NOW))
        ]

    assert messages([dying], 2, {"follower-a"}) == ["d: no such folder"]
    assert messages([], 1, {"follower-a"}) == ["as before"]
    assert messages([], 2, {"follower-a"}) == messages([dying], 1, set()) == []


def progress(*, old=0, old_routers=0, old_pods=0):
    workloads = [
        Workload(f"{role}-a", role, "a", True, 1, 1, wire=WIRE, image="worker:1")
        for role in ("prefill", "decode")
    ]
    counts = {"observedGeneration": 1, "replicas": 1 + old_routers, "updatedReplicas": 1, "readyReplicas": 1}
    router = merge(router_deployment(context()), {"metadata": {"generation": 1}, "status": counts})
    plan = Plan([*workloads, Workload("old", "decode", "z", False, old, old)], blocked=False)
    return Progress(
        context(),
        {"prefill": 1, "decode": 1},
        plan,
        [router],
        PAIR + [pod("o", "decode", revision="z")] * old_pods,
    )


def advance(status, generation, made, *problems, seconds=0):
    resource = {"metadata": {"generation": generation}, "status": status}
    observed = observe([*PAIR, ROUTER], {"r": LINKED}, NOW)
    return next_status(resource, observed, made, problems, NOW + timedelta(seconds=seconds))


def summary(status):
    return [(each["status"], each["reason"], each["observedGeneration"]) for each in status["conditions"]]


@pytest.mark.parametrize("leftover", ["old", "old_routers", "old_pods"])
def test_ready_speaks_of_the_last_generation_that_rolled_out(leftover):
    first = advance({}, 1, progress())
    assert advance(first, 1, progress(), seconds=9) == first
    rolling = advance(first, 2, progress(**{leftover: 1}), seconds=9)
    assert summary(rolling) == [
        ("True", "ServingDuringRollout", 1),
        ("True", "RollingOut", 2),
        ("False", "AsExpected", 2),
    ]
    assert rolling["conditions"][0]["lastTransitionTime"] == first["conditions"][0]["lastTransitionTime"]
    assert summary(advance(rolling, 2, progress()))[:2] == [("True", "Serving", 2), ("False", "Complete", 2)]


def test_a_stopped_reconcile_keeps_what_it_knew_and_bounds_its_message():
    first = advance({}, 1, progress())
    stopped = advance(first, 2, None, *[Problem("InvalidSpec", "x" * 2000)] * 9)
    assert summary(stopped)[1:] == [("False", "InvalidSpec", 2), ("True", "InvalidSpec", 2)]
    assert len(stopped["conditions"][2]["message"]) == 4096
    assert all(stopped[field] == first[field] for field in ("endpoint", "revision", "decode"))


def test_events_say_what_happened():
    def events(before, pods, made, *problems):
        resource = {"metadata": {"generation": 1}, "status": before}
        after = next_status(resource, observe(pods, {"r": LINKED}, NOW), made, problems, NOW)
        return list(events_of(resource, after))

    serving, loading = advance({}, 1, progress()), replace(progress(), workers=[])
    [(_, reason, message)] = events({}, [], loading)
    assert (reason, message.partition(";")[0]) == ("Starting", "starting the first pods")
    assert events(serving, [PAIR[0], ROUTER], loading)[0] == (
        ("Warning", "NoWorkers", "stopped serving: no decode worker is ready")
    )
    assert events(serving, [*PAIR, ROUTER], None, Problem("InvalidSpec", "why")) == [
        ("Warning", "InvalidSpec", "why")
    ]
    at_zero = replace(loading, wanted={"prefill": 0, "decode": 0})
    assert events(serving, [ROUTER], at_zero)[0][:2] == ("Normal", "ScaledToZero")


def test_a_deployment_at_zero_stays_so_while_its_reconcile_is_stopped():
    resource = {"metadata": {"generation": 1}, "status": {"decode": {"replicas": 0}}}
    status = next_status(resource, observe([], {}, NOW), None, [Problem("SecretUnusable", "")], NOW)
    assert status["conditions"][0]["reason"] == "ScaledToZero"
