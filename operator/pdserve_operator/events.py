"""Turns the changes in a deployment's conditions into Events."""

from collections.abc import Iterator
from typing import NamedTuple

from pdserve_operator.names import Object, condition


class Event(NamedTuple):
    kind: str  # Normal or Warning
    reason: str
    message: str


def events_of(resource: Object, status: Object) -> Iterator[Event]:
    """Yields one for each condition whose reason in `status` differs from that in `resource`."""
    for new in status["conditions"]:
        old, reason = condition(resource, new["type"]), new["reason"]
        if reason == old.get("reason") or not (old or new["status"] == "True"):
            continue
        if new["type"] == "Degraded" and new["status"] == "True":
            yield Event("Warning", reason, new["message"])
        elif new["type"] == "Degraded":
            yield Event("Normal", "Recovered", f"the problem {old['reason']} is no longer seen")
        elif new["type"] == "Ready" and (old.get("status"), new["status"]) == ("True", "False"):
            kind = "Normal" if reason == "ScaledToZero" else "Warning"
            yield Event(kind, reason, f"stopped serving: {new['message']}")
        elif reason in ("NoWorkers", "NoRouter"):
            continue  # the stages of any start
        elif reason != condition({"status": status}, "Degraded")["reason"]:  # whose own Event says more
            yield Event("Normal", reason, new["message"])
