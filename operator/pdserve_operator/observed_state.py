"""Derives a deployment's observed state from its pods and its routers' reports. Nothing here does I/O."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

import msgspec

from pdserve_api.fleet_report import FleetReport
from pdserve_api.identity import Compatibility, differences
from pdserve_api.spec import ROLES
from pdserve_operator.names import (
    REVISION_LABEL,
    ROLE_LABEL,
    Object,
    Part,
    condition,
    is_terminating,
    label,
)
from pdserve_operator.problem import Problem

# By then DNS has caught up. A router that the operator cannot ask is taken to know the worker, and a
# router that says otherwise has a problem.
_LINK_SECONDS = 60


@dataclass
class ObservedState:
    """Sorts a deployment's pods by state, and says whether they can serve."""

    pods: list[Object]  # neither terminating nor ended
    draining: list[Object]  # workers' pods
    available: list[Object] = field(default_factory=list)  # ready workers that routers can use
    problems: list[Problem] = field(default_factory=list)
    awaits_links: bool = False  # no event will announce them, so look again soon
    can_serve: bool = False

    def of(self, part: Part) -> list[Object]:
        return [pod for pod in self.pods if label(pod, ROLE_LABEL) == part]

    def ready(self, part: Part) -> list[Object]:
        return [pod for pod in self.of(part) if is_ready(pod)]


def is_ready(pod: Object) -> bool:
    return condition(pod, "Ready").get("status") == "True"


def pod_ip(pod: Object) -> str:
    return str(pod.get("status", {}).get("podIP", ""))


def routers_to_poll(pods: Sequence[Object]) -> list[Object]:
    """Those that get traffic. If none does, the others can tell why."""
    routers = [pod for pod in pods if label(pod, ROLE_LABEL) == "router" and _is_active(pod) and pod_ip(pod)]
    return [pod for pod in routers if is_ready(pod)] or routers


def observe(
    pods: Sequence[Object], reports: Mapping[str, FleetReport | None], now: datetime
) -> ObservedState:
    """`reports` has an entry for each of `routers_to_poll`, by IP address: None if it gave no answer."""
    observed = ObservedState(
        pods=[pod for pod in pods if _is_active(pod)],
        draining=[pod for pod in pods if is_terminating(pod) and label(pod, ROLE_LABEL) != "router"],
    )
    workers = [pod for role in ROLES for pod in observed.ready(role)]
    answers = [report for report in reports.values() if report]
    refusals = dict(refusal for report in answers for refusal in _refusals(workers, report))
    observed.problems += [
        Problem("HandshakeRefused", message) for message in dict.fromkeys(refusals.values())
    ]
    for pod in workers:
        is_overdue = _ready_seconds(pod, now) >= _LINK_SECONDS
        unlinked = [report for report in answers if pod_ip(pod) not in report.ready]
        if not unlinked and (is_overdue or len(answers) == len(reports)):
            if pod_ip(pod) not in refusals:
                observed.available.append(pod)
        elif is_overdue:
            cause = unlinked[0].problems.get(pod_ip(pod), "DNS does not list it")
            observed.problems.append(
                Problem("WorkerUnreachable", f"a router cannot use {_name(pod)}: {cause}")
            )
        else:
            observed.awaits_links = True
    observed.can_serve = any(
        _can_serve(reports.get(pod_ip(pod)), workers) for pod in observed.ready("router")
    )
    return observed


def _can_serve(report: FleetReport | None, workers: list[Object]) -> bool:
    """A pod's deletion may be known here before the router learns of it."""
    prefill, decode = (
        {label(pod, REVISION_LABEL) for pod in workers if label(pod, ROLE_LABEL) == role} for role in ROLES
    )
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


def _differences(prefill: object, decode: object) -> list[str]:
    try:
        return differences(msgspec.convert(prefill, Compatibility), msgspec.convert(decode, Compatibility))
    except msgspec.ValidationError:  # from a router of another wire version
        return ["the routers' log says how"]


def _is_active(pod: Object) -> bool:
    return not is_terminating(pod) and pod.get("status", {}).get("phase") not in ("Failed", "Succeeded")


def _ready_seconds(pod: Object, now: datetime) -> float:
    since = condition(pod, "Ready").get("lastTransitionTime") or pod["metadata"]["creationTimestamp"]
    return (now - datetime.fromisoformat(since)).total_seconds()


def _name(pod: Object) -> str:
    return str(pod["metadata"]["name"])
