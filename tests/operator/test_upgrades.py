"""Moving from an earlier wire version: that of release 0.1.0, which has no label, or any later one."""

import json
from dataclasses import replace
from datetime import timedelta

import msgspec
import pytest

from pdserve_api.spec import ROLES
from pdserve_api.spec_to_launch import served_name
from pdserve_operator.names import WIRE, WIRE_LABEL, container, label, pod_template
from pdserve_operator.observed_state import observe
from pdserve_operator.problem import Problem
from pdserve_operator.render.merge import merge
from pdserve_operator.render.workloads import current_workload, held_router_deployment, router_deployment
from pdserve_operator.workers import next_step
from tests.operator.examples import NOW, context, pod, report

TIGHT = "rollout={maxSurge: 0, maxUnavailable: 1}"
NEWER = {"PDSERVE_WORKER_IMAGE": "worker:2", "PDSERVE_ROUTER_IMAGE": "router:2"}


@pytest.fixture(params=["", "2"])
def old(request):
    return request.param


def workloads(given):
    return [merge(current_workload(given, role, []), {"spec": {"replicas": 1}}) for role in ROLES]


def routers_of(wire, *overrides):
    marks = {"metadata": {"labels": {WIRE_LABEL: wire or None}}}
    made = merge(router_deployment(context(*overrides)), marks | {"spec": {"template": marks}})
    for volume in () if wire else pod_template(made)["spec"]["volumes"]:
        volume["secret"].pop("optional", None)  # as release 0.1.0 rendered it
    return made


def pods_of(running, prefix):
    return [
        merge(pod(prefix + role[0], role, wire=""), {"metadata": {"labels": each["metadata"]["labels"]}})
        for role, each in zip(ROLES, running, strict=True)
    ]


@pytest.mark.parametrize(
    ("before", "change", "replicas", "moves"),
    [
        ([], [], 1, True),
        ([TIGHT], [], 2, True),
        ([TIGHT], [], 0, True),
        ([TIGHT], [], 1, False),
        ([TIGHT], ["decode.maxBatchTokens=9"], 1, False),
        ([TIGHT], ["image=worker:2"], 1, True),
        (["image=a"], [], 1, False),
        (["image=a"], [], 0, False),
        (["image=a"], ["kvCache.pageSize=32"], 1, False),
        (["image=a"], ["image=b"], 1, True),
        (["image=a"], ["image=null"], 1, True),
        (["decode.podTemplate.spec.containers=[{name: worker, image: a}]"], [], 1, False),
    ],
)
def test_when_workers_move(old, before, change, replicas, moves):
    running, wanted = workloads(replace(context(*before), wire=old)), dict.fromkeys(ROLES, replicas)
    given = context(*before, *change, **NEWER)
    step = next_step(given, wanted, running, [routers_of(old, *before)], observe([], {}, NOW))
    assert step.context.wire == (WIRE if moves else old)
    assert ("worker:2" in {each.image for each in step.plan.workloads}) == (moves and change != ["image=b"])
    assert (WIRE in step.wires) == moves


@pytest.mark.parametrize("stays", [TIGHT, "image=a"])
@pytest.mark.parametrize("default", ["kvCache.pageSize=16", "prefill.maxBatchTokens=512"])
def test_a_default_of_the_first_release_that_a_spec_spells_out_restarts_nothing(stays, default):
    """That release hashed such a spec as one without the field."""
    running, wanted = workloads(replace(context(stays), wire="")), dict.fromkeys(ROLES, 1)
    step = next_step(
        context(stays, default, **NEWER), wanted, running, [routers_of("")], observe([], {}, NOW)
    )
    assert step.current.keys() == step.live.keys()


@pytest.mark.parametrize("change", ["model.uri=other/model", "model.servedName=other"])
def test_a_pinned_image_that_knows_no_names_is_not_started_under_the_old_one(change):
    """The image refuses a record with that field. Its routers would have served it under their own name."""
    running, wanted = workloads(replace(context("image=a"), wire="")), dict.fromkeys(ROLES, 1)
    step = next_step(context("image=a", change), wanted, running, [routers_of("")], observe([], {}, NOW))
    for workload in step.current.values():
        assert "served_name" in json.loads(container(pod_template(workload), "worker")["env"][0]["value"])
    assert "" in step.wires


@pytest.mark.parametrize("change", ["model.uri=other/model", "model.servedName=other"])
def test_no_router_gets_a_new_name_while_those_of_an_earlier_release_serve(old, change):
    running, wanted = workloads(replace(context(), wire=old)), dict.fromkeys(ROLES, 1)
    pods, routers = [*pods_of(running, ""), pod("old", "router", wire=old)], [routers_of(old)]
    serving, broken = (observe(pods, {"old": each}, NOW) for each in (report(p=16, d=16), report(False)))
    with pytest.raises(Problem, match="servedName to"):
        next_step(context(change, **NEWER), wanted, running, routers, serving)
    kept = context(change, f"model.servedName={served_name(context().spec)}", **NEWER)
    assert next_step(kept, wanted, running, routers, serving).wires == {old, WIRE}
    assert WIRE in next_step(context(change, **NEWER), wanted, running, routers, broken).wires


def test_routers_leave_before_their_last_workers(old):
    earlier, later = workloads(replace(context(), wire=old)), workloads(context(**NEWER))
    workers = pods_of(earlier, "o") + pods_of(later, "n")
    reports = {"old": report(op=16, od=16), "new": report(np=16, nd=16)}
    deadline = {"metadata": {"deletionTimestamp": (NOW + timedelta(seconds=9)).isoformat()}}
    old_router, new_router = pod("old", "router", wire=old), pod("new", "router")

    def outcome(*routers, seconds=0):
        polled = {each["metadata"]["name"] for each in routers if "deletionTimestamp" not in each["metadata"]}
        now = NOW + timedelta(seconds=seconds)
        observed = observe([*workers, *routers], {name: reports[name] for name in polled & {*reports}}, now)
        deployments = [routers_of(label(each, WIRE_LABEL)) for each in routers]
        step = next_step(context(**NEWER), dict.fromkeys(ROLES, 1), later + earlier, deployments, observed)
        return step.wires, sum(each.replicas for each in step.plan.workloads if not each.current)

    unscheduled = pod("pending", "router", ready_for=None, podIP="")
    assert outcome(old_router, unscheduled, seconds=600) == ({old, WIRE}, 2)
    assert outcome(old_router, pod("new", "router", ready_for=None)) == ({old, WIRE}, 2)
    assert outcome(old_router, new_router) == ({WIRE}, 2)
    assert outcome(merge(old_router, deadline), new_router) == ({WIRE}, 2)
    assert outcome(merge(old_router, deadline), new_router, seconds=10) == ({WIRE}, 0)  # its node is lost
    tainted = {"type": "DisruptionTarget", "status": "True", "reason": "DeletionByTaintManager"}
    lost = merge(old_router, deadline) | {"status": {"conditions": [tainted]}}
    assert outcome(lost, new_router) == ({WIRE}, 0)
    assert outcome(new_router) == ({WIRE}, 0)


def test_an_image_that_was_pinned_ahead_of_the_operator_gets_routers(old):
    running, wanted = workloads(replace(context("image=new"), wire=old)), dict.fromkeys(ROLES, 1)
    pods, reports = [*pods_of(running, ""), pod("old", "router", wire=old)], {"old": report(False)}

    def wires():
        return next_step(
            context("image=new"), wanted, running, [routers_of(old)], observe(pods, reports, NOW)
        ).wires

    assert wires() == {old, WIRE}
    pods.append(pod("new", "router"))
    reports["new"] = report(p=16, d=16)
    assert wires() == {WIRE}


def test_a_worker_that_no_router_understands_is_named():
    answer = msgspec.structs.replace(report(False), other_wire=["d"])
    observed = observe([pod("d", "decode"), pod("r", "router")], {"r": answer}, NOW)
    assert (observed.mismatches["decode-a"].reason, observed.available) == ("WireVersionMismatch", [])


def test_held_routers_follow_only_the_count_and_the_api_keys(old):
    live, given = routers_of(old), context("router={replicas: 3, logLevel: debug}", **NEWER)
    assert pod_template(held_router_deployment(given, live)) == pod_template(live)
    rekeyed = replace(given, credentials=replace(given.credentials, api_key={"name": "mine", "key": "k"}))
    held = held_router_deployment(rekeyed, live)
    secrets = {each["secret"]["secretName"] for each in pod_template(held)["spec"]["volumes"]}
    assert (secrets, held["spec"]["replicas"]) == ({"demo-internal", "mine"}, 3)
    assert held["metadata"]["labels"] == live["metadata"]["labels"]
