"""Finds out why pods are missing or not ready, from their statuses."""

from collections.abc import Iterator, Sequence

from pdserve_api.launch import USER_ERROR_EXIT_CODE
from pdserve_operator.names import TEMPLATE_LABEL, Object, condition, label
from pdserve_operator.observed_state import ObservedState, is_ready
from pdserve_operator.problem import Problem

IMAGE_PULL_FAILED = "ImagePullFailed"

_PULL_REASONS = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_USUAL_WAITS = ("ContainerCreating", "PodInitializing", "CrashLoopBackOff", None)
_MAX_OUTPUT_CHARACTERS = 600


def find_problems(deployments: Sequence[Object], observed: ObservedState) -> list[Problem]:
    problems = [
        Problem("PodsRefused", f"{each['metadata']['name']}: {failure.get('message')}")
        for each in deployments
        if (failure := condition(each, "ReplicaFailure")).get("status") == "True"
    ]
    for pod in observed.pods:
        problem = pod_problem(pod)
        # A draining worker is about to free its GPUs.
        if problem and not (problem.reason == "Unschedulable" and observed.draining):
            problems.append(problem)
    return problems + observed.problems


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
