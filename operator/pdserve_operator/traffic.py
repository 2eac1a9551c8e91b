"""Decides which revision is stable, and what share of the requests its successor gets. It does no I/O."""

from collections.abc import Sequence
from dataclasses import replace

from msgspec import Struct

from pdserve_api.fleet_report import Traffic
from pdserve_api.spec import Spec, pool_roles
from pdserve_operator.canary import plan_canary
from pdserve_operator.conversion import plan_conversion
from pdserve_operator.observed_state import ObservedState
from pdserve_operator.rollout import Counts, Plan, Workload, plan_rollout, serving
from pdserve_operator.trial import Trial

_MAX_CAUSE_CHARACTERS = 500


class Rejection(Struct, frozen=True):
    """Says why a revision lost its traffic. Workers of other templates get a new trial."""

    templates: list[str]
    message: str


class Routing(Struct, frozen=True):
    """What the operator remembers of a deployment's traffic."""

    traffic: Traffic = Traffic()
    rejection: Rejection | None = None

    @property
    def keeps_stable(self) -> bool:
        return self.traffic.rejected or self.traffic.percent is not None


NO_ROUTING = Routing()


def next_routing(
    last: Routing, spec: Spec, wanted: Counts, workloads: Sequence[Workload], observed: ObservedState
) -> Routing:
    """`workloads` are newest first."""
    current = [each for each in workloads if each.current]
    revision, templates = current[0].revision, sorted(each.template for each in current)
    canary = spec.rollout.canary
    percent = canary.percent if canary and canary.percent < 100 else None
    rejection = last.rejection if last.rejection and last.rejection.templates == templates else None
    # Routers of another wire version are another Deployment, and no request can be steered between them.
    reachable = [each for each in workloads if each.wire == current[0].wire]
    stable = _stable(last.traffic.stable, reachable, is_held=bool(rejection) or percent is not None)
    sleeps = spec.autoscaling is not None and not spec.autoscaling.min_replicas
    asleep = sleeps and (not any(wanted.values()) or (last.traffic.asleep and not observed.can_serve))
    if stable in ("", revision):
        return Routing(Traffic(stable=stable, asleep=asleep))
    if rejection is None and (trial := Trial.of(observed.reports, revision)).has_failed:
        new, old = trial.candidate, trial.others
        rejection = Rejection(
            templates,
            f"revision {revision} lost its traffic to {stable}, as {new.faults} of its last {new.requests} "
            f"requests failed, against {old.faults} of {old.requests}; revert the spec, or change its "
            f"workers. The last failure: {new.cause[:_MAX_CAUSE_CHARACTERS]}",
        )
    traffic = Traffic(
        stable=stable, candidate=revision, percent=percent, rejected=bool(rejection), asleep=asleep
    )
    return Routing(traffic, rejection)


def plan_workers(
    routing: Routing, spec: Spec, wanted: Counts, workloads: Sequence[Workload], observed: ObservedState
) -> Plan:
    """A candidate's workers replace no old ones while its trial is open."""
    traffic, trusted = routing.traffic, workloads
    if Trial.of(observed.reports, traffic.candidate).is_open(
        observed.served_seconds.get(traffic.candidate, 0)
    ):
        trusted = [
            replace(each, available=0) if each.revision == traffic.candidate else each for each in workloads
        ]
    stable = traffic.stable if routing.keeps_stable else ""
    percent = None if traffic.rejected else traffic.percent
    trusted = [e for e in trusted if e.topology == spec.topology or e.replicas or e.revision == stable]
    if any(each.topology != spec.topology for each in trusted):
        plan = plan_conversion(trusted, wanted, spec.rollout, stable, percent if stable else 100)
    elif stable:
        plan = plan_canary(trusted, wanted, spec.rollout, stable, percent)
    else:
        plan = plan_rollout(trusted, wanted, spec.rollout)
    counts = {each.template: each.replicas for each in plan.workloads}
    return Plan([each.scaled(counts.get(each.template, 0)) for each in workloads], plan.blocked)


def _stable(recorded: str, workloads: Sequence[Workload], *, is_held: bool) -> str:
    """The recorded revision stays so while it can be gone back to. Then the oldest that serves takes over."""
    own = [each for each in workloads if each.revision == recorded]
    is_whole = own and {each.role for each in own} == set(pool_roles(own[0].topology))
    if is_whole and (is_held or any(each.current or each.replicas for each in own)):
        return recorded
    for revision in dict.fromkeys(each.revision for each in reversed(workloads)):
        if any(serving([each for each in workloads if each.revision == revision]).values()):
            return revision
    return ""
