"""Decides which LoRA adapters each revision serves, and sums up how far the workers are. It does no I/O."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pdserve_api.adapter_source import AdapterSource, with_pins
from pdserve_api.fleet_report import FleetReport
from pdserve_api.spec import Spec
from pdserve_api.spec_to_launch import adapter_sources
from pdserve_operator.names import Object
from pdserve_operator.problem import Problem

_MOST_REVISIONS = 4  # so that the lists fit a variable of a router's environment


@dataclass(frozen=True)
class AdapterStatus:
    """Describes the adapters that the spec asks for."""

    entries: list[Object] = field(default_factory=list)  # `status.adapters`
    problems: list[Problem] = field(default_factory=list)

    def named(self, state: str) -> list[str]:
        return [each["name"] for each in self.entries if each["state"] == state]


def next_lists(
    recorded: Mapping[str, list[AdapterSource]],
    spec: Spec,
    revisions: Sequence[str],
    reports: Sequence[FleetReport],
) -> dict[str, list[AdapterSource]]:
    """`revisions` are those that may have workers, starting with the spec's.

    The others may have another base model, so they keep their own versions of the names that remain.
    """
    current, *others = list(dict.fromkeys(revisions))[:_MOST_REVISIONS]
    names = {each.name for each in spec.model.adapters}
    lists = {
        revision: [each for each in recorded.get(revision, []) if each.name in names] for revision in others
    }
    lists[current] = adapter_sources(spec)
    known = [each for listed in recorded.values() for each in listed]
    reported = [each.source for report in reports for listed in report.adapters.values() for each in listed]
    known += [each for each in reported if each.unpinned in known]  # a router may lag behind the record
    return {revision: with_pins(listed, known) for revision, listed in sorted(lists.items()) if listed}


def adapter_status(
    sources: Sequence[AdapterSource], revision: str, reports: Sequence[FleetReport], *, is_fetching: bool
) -> AdapterStatus:
    """While a Job is fetching, workers refuse what the cache still lacks."""
    status = AdapterStatus()
    by_router = [{each.source: each for each in report.adapters.get(revision, [])} for report in reports]
    for source in sources:
        found = [each.get(source) for each in by_router]
        problem = "" if is_fetching else next((each.problem for each in found if each and each.problem), "")
        state = "Ready" if found and all(each and each.is_loaded for each in found) else "Loading"
        if problem or not found:
            state = "Refused" if problem else "Unknown"
        pin = {"fingerprint": source.fingerprint, "commit": source.commit or ""}
        status.entries.append({"name": source.name, "state": state} | pin)
        if problem:
            status.problems.append(Problem("AdapterRefused", f"adapter {source.name!r}: {problem}"))
    return status
