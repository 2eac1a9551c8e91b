"""Finds out why pods are missing or not ready, from their statuses."""

from collections.abc import Iterator, Sequence
from datetime import datetime

from pdserve_api.launch import USER_ERROR_EXIT_CODE
from pdserve_operator.names import ROLE_LABEL, TEMPLATE_LABEL, Object, condition, label
from pdserve_operator.observed_state import ObservedState, is_ready
from pdserve_operator.problem import Problem

IMAGE_PULL_FAILED = "ImagePullFailed"

_PULL_REASONS = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_USUAL_WAITS = ("ContainerCreating", "PodInitializing", "CrashLoopBackOff", None)
_MAX_CREATING_SECONDS = 600
_REPLACEMENT_SECONDS = 300  # a pod that is made this soon after an eviction is taken to replace it
_MAX_OUTPUT_CHARACTERS = 600


def find_problems(deployments: Sequence[Object], observed: ObservedState, now: datetime) -> list[Problem]:
    problems = [
        Problem("PodsRefused", f"{each['metadata']['name']}: {failure.get('message')}")
        for each in deployments
        if (failure := condition(each, "ReplicaFailure")).get("status") == "True"
    ]
    for pod in observed.pods:
        problem = pod_problem(pod) or _stuck(pod, now)
        # A draining worker is about to free its GPUs.
        if problem and not (problem.reason == "Unschedulable" and observed.draining):
            problems.append(problem)
    return problems + list(_evictions(observed)) + observed.problems


def problems_of_deleted_pods(
    resource: Object, unfinished: set[str], observed: ObservedState
) -> list[Problem]:
    """Keeps the problems of pods that a LeaderWorkerSet has deleted, as it does when one restarts.

    Such a problem stands until the templates in `unfinished` are available, or the spec changes.
    """
    if not unfinished:
        return []
    dying = (pod_problem(pod) for pod in observed.draining if label(pod, TEMPLATE_LABEL) in unfinished)
    if refusals := [problem for problem in dying if problem and problem.reason == "StartFailed"]:
        return refusals
    last = condition(resource, "Degraded")
    is_recent = last.get("observedGeneration") == resource["metadata"]["generation"]
    if is_recent and last["reason"] in ("StartFailed", "ContainerFailed"):
        return [Problem(last["reason"], last["message"])]
    return []


def pod_problem(pod: Object) -> Problem | None:
    for reason, message in () if is_ready(pod) else _causes(pod):
        return Problem(reason, f"{pod['metadata']['name']}: {message}")
    return None


def _stuck(pod: Object, now: datetime) -> Problem | None:
    """A volume that cannot be mounted leaves no trace in a pod's status, but for the wait."""
    status = pod.get("status", {})
    containers = status.get("initContainerStatuses", []) + status.get("containerStatuses", [])
    if status.get("phase") != "Pending" or not all("waiting" in each.get("state", {}) for each in containers):
        return None
    if (
        "startTime" not in status
        or _seconds_between(status["startTime"], now.isoformat()) < _MAX_CREATING_SECONDS
    ):
        return None
    name = pod["metadata"]["name"]
    return Problem(
        "PodNotStarting",
        f"{name}: no container has started in {_MAX_CREATING_SECONDS // 60} minutes; "
        f"`kubectl describe pod {name}` shows whether it waits for a volume or an image",
    )


def _evictions(observed: ObservedState) -> Iterator[Problem]:
    """An eviction is a problem until the pod that replaced it is ready, so a loop of them reads as one."""

    def kind(pod: Object) -> tuple[str, str]:
        return label(pod, ROLE_LABEL), label(pod, TEMPLATE_LABEL)

    unready = [pod for pod in observed.pods if not is_ready(pod)]
    for pod in observed.evicted:
        evicted_at = condition(pod, "DisruptionTarget").get("lastTransitionTime")
        if evicted_at and any(
            kind(each) == kind(pod)
            and abs(_seconds_between(evicted_at, each["metadata"]["creationTimestamp"]))
            < _REPLACEMENT_SECONDS
            for each in unready
        ):
            yield Problem("PodEvicted", f"{pod['metadata']['name']}: {pod['status'].get('message')}")


def _seconds_between(start: str, end: str) -> float:
    return (datetime.fromisoformat(end) - datetime.fromisoformat(start)).total_seconds()


def _causes(pod: Object) -> Iterator[tuple[str, str]]:
    if (scheduled := condition(pod, "PodScheduled")).get("reason") == "Unschedulable":
        yield "Unschedulable", scheduled.get("message", "no node fits")
    status = pod.get("status", {})
    for container in status.get("initContainerStatuses", []) + status.get("containerStatuses", []):
        if container.get("ready"):
            continue
        state = container.get("state", {})
        if (reason := (waiting := state.get("waiting", {})).get("reason")) not in _USUAL_WAITS:
            kind = IMAGE_PULL_FAILED if reason in _PULL_REASONS else "ContainerFailed"
            yield kind, waiting.get("message") or reason
        # The last exit stands until the container is ready, so that a crash loop reads as one problem.
        elif (ended := state.get("terminated") or container.get("lastState", {}).get("terminated")) and (
            code := ended.get("exitCode")
        ):
            output = ended.get("message", "").strip()
            if code == USER_ERROR_EXIT_CODE and output:
                yield "StartFailed", output
            else:
                summary = (
                    f"container {container['name']} exited with code {code} ({ended.get('reason', 'Error')})"
                )
                yield (
                    "ContainerFailed",
                    f"{summary}: {output[-_MAX_OUTPUT_CHARACTERS:]}" if output else summary,
                )
