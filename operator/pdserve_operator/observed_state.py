"""Derives a deployment's observed state from its pods and its routers' reports. Nothing here does I/O."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

import msgspec

from pdserve_api.fleet_report import FleetReport, Traffic
from pdserve_api.identity import Compatibility, differences
from pdserve_api.pin import FIRST_RELEASE_WIRE, Pin
from pdserve_api.spec import ROLES
from pdserve_operator.names import (
    REVISION_LABEL,
    ROLE_LABEL,
    TEMPLATE_LABEL,
    WIRE,
    WIRE_LABEL,
    Object,
    Part,
    condition,
    is_terminating,
    label,
    topology_of,
)
from pdserve_operator.problem import Problem

# By then DNS has caught up. A router that the operator cannot ask is taken to know the worker, and a
# router that says otherwise has a problem.
_LINK_SECONDS = 60

_Polled = list[tuple[Object, FleetReport | None]]  # routers' pods, and their answers


@dataclass
class ObservedState:
    """Sorts a deployment's pods by state, and says whether they can serve."""

    pods: list[Object]  # neither terminating nor ended
    draining: list[Object]  # workers' pods
    evicted: list[Object] = field(default_factory=list)  # by their nodes; such pods stay, as records
    available: list[Object] = field(default_factory=list)  # ready workers that routers can use
    problems: list[Problem] = field(default_factory=list)
    awaits_links: bool = False  # no event will announce them, so look again soon
    can_serve: bool = False
    router_wires: set[str] = field(default_factory=set)  # of the routers' pods, those that drain included
    linked_wires: dict[str, str] = field(default_factory=dict)  # by template: of the routers that use it
    has_strays: bool = False  # some ready worker is linked to none of the routers that answered
    mismatches: dict[str, Problem] = field(default_factory=dict)  # by template: no router has its version
    pins: dict[str, Pin] = field(default_factory=dict)  # by revision: what a pair of its workers serves
    reports: list[FleetReport] = field(default_factory=list)  # of the routers that answered
    served_seconds: dict[str, float] = field(default_factory=dict)  # by revision: since it has had each role

    def of(self, part: Part) -> list[Object]:
        return [pod for pod in self.pods if label(pod, ROLE_LABEL) == part]

    def ready(self, part: Part) -> list[Object]:
        return [pod for pod in self.of(part) if is_ready(pod)]


def is_ready(pod: Object) -> bool:
    return condition(pod, "Ready").get("status") == "True"


def pod_ip(pod: Object) -> str:
    return str(pod.get("status", {}).get("podIP", ""))


def routers_to_poll(pods: Sequence[Object]) -> list[Object]:
    """Those that get traffic. If none of a wire version does, its others can tell why."""
    routers = _active_routers(pods)
    serving = {label(pod, WIRE_LABEL) for pod in routers if is_ready(pod)}
    return [pod for pod in routers if is_ready(pod) or label(pod, WIRE_LABEL) not in serving]


def routers_behind(
    pods: Sequence[Object], reports: Mapping[str, FleetReport | None], traffic: Traffic
) -> list[Object]:
    """Those that follow other traffic, and those that were not asked, which may need it to get ready."""
    return [
        pod
        for pod in _active_routers(pods)
        if pod_ip(pod) not in reports
        or ((report := reports[pod_ip(pod)]) and report.traffic not in (None, traffic))
    ]


def _active_routers(pods: Sequence[Object]) -> list[Object]:
    return [pod for pod in pods if label(pod, ROLE_LABEL) == "router" and _is_active(pod) and pod_ip(pod)]


def observe(
    pods: Sequence[Object], reports: Mapping[str, FleetReport | None], now: datetime
) -> ObservedState:
    """`reports` has an entry for each of `routers_to_poll`, by IP address: None if it gave no answer."""
    routers = [pod for pod in pods if label(pod, ROLE_LABEL) == "router"]
    observed = ObservedState(
        pods=[pod for pod in pods if _is_active(pod)],
        draining=[pod for pod in pods if is_terminating(pod) and label(pod, ROLE_LABEL) != "router"],
        evicted=[pod for pod in pods if pod.get("status", {}).get("reason") == "Evicted"],
        router_wires={label(pod, WIRE_LABEL) for pod in routers if _may_run(pod, now)},
    )
    workers = [pod for role in ROLES for pod in observed.ready(role)]
    answers = [report for report in reports.values() if report]
    refusals = dict(refusal for report in answers for refusal in _refusals(workers, report))
    observed.problems += [
        Problem("HandshakeRefused", message) for message in dict.fromkeys(refusals.values())
    ] or [problem for report in answers for problem in _mixed_weights(workers, report)][:1]
    observed.pins = dict(served for report in answers for served in _served_pins(workers, report))
    observed.reports, observed.served_seconds = answers, _served_seconds(workers, now)
    unproven = _unproven(observed)
    polled = [(router, reports.get(pod_ip(router))) for router in routers_to_poll(pods)]
    for pod in workers:
        own = _own_routers(observed, pod, polled)
        is_usable = pod_ip(pod) not in refusals and label(pod, REVISION_LABEL) not in unproven
        if _is_linked(observed, pod, own, now) and is_usable:
            observed.available.append(pod)
    observed.can_serve = any(
        _can_serve(reports.get(pod_ip(pod)), workers) for pod in observed.ready("router")
    )
    return observed


def _unproven(observed: ObservedState) -> set[str]:
    """Returns the revisions that have yet to answer some router's probe. `observed` gets the failures."""
    causes = [each for report in observed.reports for each in report.unproven.items()]
    observed.awaits_links |= any(not cause for _, cause in causes)
    observed.problems += [
        Problem("ProbeFailed", f"revision {revision} gets no traffic, as it failed a test request: {cause}")
        for revision, cause in dict(each for each in causes if each[1]).items()
    ]
    return {revision for revision, _ in causes}


def _served_seconds(workers: list[Object], now: datetime) -> dict[str, float]:
    longest: dict[str, dict[str, float]] = {}
    for pod in workers:
        roles, role = longest.setdefault(label(pod, REVISION_LABEL), {}), label(pod, ROLE_LABEL)
        roles[role] = max(roles.get(role, 0), _ready_seconds(pod, now))
    return {revision: min(roles.values()) for revision, roles in longest.items()}


def _own_routers(observed: ObservedState, worker: Object, polled: _Polled) -> _Polled:
    """Picks the routers of a worker's wire version. A link shows that version better than a label does."""
    wire = label(worker, WIRE_LABEL) if label(worker, WIRE_LABEL) in observed.router_wires else WIRE
    if linked := [router for router, report in polled if report and pod_ip(worker) in report.ready]:
        wire = observed.linked_wires[label(worker, TEMPLATE_LABEL)] = label(linked[0], WIRE_LABEL)
    elif any(report for _, report in polled):
        observed.has_strays = True
    return [(router, report) for router, report in polled if label(router, WIRE_LABEL) == wire]


def _is_linked(observed: ObservedState, worker: Object, routers: _Polled, now: datetime) -> bool:
    """Whether all of a worker's routers can use it. If not, `observed` gets the cause."""
    address, is_overdue = pod_ip(worker), _ready_seconds(worker, now) >= _LINK_SECONDS
    answers = [report for _, report in routers if report]
    unlinked = [report for report in answers if address not in report.ready]
    if any(address in report.other_wire for report in unlinked):
        observed.mismatches[label(worker, TEMPLATE_LABEL)] = Problem(
            "WireVersionMismatch",
            f"the image of {_name(worker)} does not speak the routers' wire version; "
            "give the workers an image of the same release as the operator",
        )
    elif unlinked and is_overdue:
        cause = unlinked[0].problems.get(address, "DNS does not list it")
        observed.problems.append(
            Problem("WorkerUnreachable", f"a router cannot use {_name(worker)}: {cause}")
        )
    elif unlinked or not (is_overdue or len(answers) == len(routers)):
        observed.awaits_links = True
    else:
        # Beside routers of another version, it replaces a worker only if one of its own is known to run.
        is_alone = observed.router_wires <= ({label(router, WIRE_LABEL) for router, _ in routers} or {WIRE})
        return is_alone or any(report or is_ready(router) for router, report in routers)
    return False


def _can_serve(report: FleetReport | None, workers: list[Object]) -> bool:
    """A pod's deletion may be known here before the router learns of it."""
    prefill, decode = ({label(pod, REVISION_LABEL) for pod in workers if _does(pod, role)} for role in ROLES)
    return bool(report.can_serve and prefill and decode) if report else bool(prefill & decode)


def _refusals(workers: list[Object], report: FleetReport) -> Iterator[tuple[str, str]]:
    """The address of each worker that matches none of the partners in its revision, and why."""
    linked = [pod for pod in workers if pod_ip(pod) in report.ready]
    partners: dict[tuple[str, str], dict[int, Object]] = {}  # one pod for each compatibility
    for pod in linked:
        kinds = partners.setdefault((label(pod, REVISION_LABEL), label(pod, ROLE_LABEL)), {})
        kinds.setdefault(report.ready[pod_ip(pod)], pod)
    for pod in linked:
        is_prefill = label(pod, ROLE_LABEL) == "prefill"
        kinds = partners.get((label(pod, REVISION_LABEL), "decode" if is_prefill else "prefill"), {})
        if kinds and report.ready[pod_ip(pod)] not in kinds:
            partner = next(iter(kinds.values()))
            pair = (pod, partner) if is_prefill else (partner, pod)
            lines = _differences(*(report.compatibilities[report.ready[pod_ip(each)]] for each in pair))
            yield pod_ip(pod), f"{_name(pair[0])} and {_name(pair[1])} differ: {'; '.join(lines)}"


def _served_pins(workers: list[Object], report: FleetReport) -> Iterator[tuple[str, Pin]]:
    """Yields the revision and pin of each decode worker that has a partner in its own revision."""

    def kind(pod: Object) -> tuple[str, int | None]:
        return label(pod, REVISION_LABEL), report.ready.get(pod_ip(pod))

    partners = {kind(pod) for pod in workers if _does(pod, "prefill")}
    for pod in workers:
        if kind(pod) in partners and (pin := report.pins.get(pod_ip(pod)) or _first_release_pin(pod, report)):
            yield label(pod, REVISION_LABEL), pin


def _first_release_pin(worker: Object, report: FleetReport) -> Pin | None:
    """Routers of release 0.1.0 report no pins and no commits, but they do report the fingerprints."""
    if (place := report.ready.get(pod_ip(worker))) is None:
        return None
    found = report.compatibilities[place]
    if found.get("wire_version") != FIRST_RELEASE_WIRE:
        return None
    weights, draft_weights = found["model"]["weights"], found.get("draft_weights")
    return Pin(wire=FIRST_RELEASE_WIRE, weights=weights, tokenizer="", draft_weights=draft_weights)


def _mixed_weights(workers: list[Object], report: FleetReport) -> Iterator[Problem]:
    """Finds workers that loaded other files than the rest of their revision, and yet found a partner."""
    first: dict[str, tuple[Object, object]] = {}
    for pod in (each for each in workers if pod_ip(each) in report.ready):
        model = report.compatibilities[report.ready[pod_ip(pod)]]["model"]
        other, expected = first.setdefault(label(pod, REVISION_LABEL), (pod, model))
        if model != expected:
            yield Problem(
                "WeightsDiffer",
                f"{_name(other)} and {_name(pod)} loaded different files for one revision; "
                "delete both pods, and their replacements will be held to the files in status.weights",
            )


def _differences(prefill: object, decode: object) -> list[str]:
    try:
        return differences(msgspec.convert(prefill, Compatibility), msgspec.convert(decode, Compatibility))
    except msgspec.ValidationError:  # from a router of another wire version
        return ["the routers' log says how"]


def _does(worker: Object, role: str) -> bool:
    return label(worker, ROLE_LABEL) == role or topology_of(worker) != "split"


def _is_active(pod: Object) -> bool:
    return not is_terminating(pod) and pod.get("status", {}).get("phase") not in ("Failed", "Succeeded")


def _may_run(pod: Object, now: datetime) -> bool:
    """A pod on a lost node stays terminating for good, and its grace period is long."""
    if condition(pod, "DisruptionTarget").get("reason") == "DeletionByTaintManager" and is_terminating(pod):
        return is_ready(pod)
    deadline = pod["metadata"].get("deletionTimestamp")
    return now < datetime.fromisoformat(deadline) if deadline else _is_active(pod)


def _ready_seconds(pod: Object, now: datetime) -> float:
    since = condition(pod, "Ready").get("lastTransitionTime") or pod["metadata"]["creationTimestamp"]
    return (now - datetime.fromisoformat(since)).total_seconds()


def _name(pod: Object) -> str:
    return str(pod["metadata"]["name"])
