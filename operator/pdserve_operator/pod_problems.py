"""Why pods are missing or not ready, in the words of whatever refused them."""

from collections.abc import Iterator, Sequence

from pdserve_api.launch import USER_ERROR_EXIT_CODE
from pdserve_operator.names import TEMPLATE_LABEL, Object, condition, label
from pdserve_operator.observed_state import Survey, is_ready
from pdserve_operator.problem import Fault

IMAGE_PULL_FAILED = "ImagePullFailed"

_PULL_REASONS = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_USUAL_WAITS = ("ContainerCreating", "PodInitializing", "CrashLoopBackOff", None)
_MOST_OUTPUT_CHARACTERS = 600


def diagnose(deployments: Sequence[Object], survey: Survey) -> list[Fault]:
    faults = [
        Fault("PodsRefused", f"{each['metadata']['name']}: {failure.get('message')}")
        for each in deployments
        if (failure := condition(each, "ReplicaFailure")).get("status") == "True"
    ]
    for pod in survey.pods:
        fault = pod_fault(pod)
        # A draining worker is about to free its GPUs.
        if fault and not (fault.reason == "Unschedulable" and survey.draining):
            faults.append(fault)
    return faults + survey.faults


def lost_with_their_group(resource: Object, unfinished: set[str], survey: Survey) -> list[Fault]:
    """A LeaderWorkerSet deletes pods as soon as one restarts, and their last words go with them.

    So a fault stands until the templates in `unfinished` have loaded, or the spec changes.
    """
    if not unfinished:
        return []
    dying = (pod_fault(pod) for pod in survey.draining if label(pod, TEMPLATE_LABEL) in unfinished)
    if refusals := [fault for fault in dying if fault and fault.reason == "StartFailed"]:
        return refusals
    last = condition(resource, "Degraded")
    is_recent = last.get("observedGeneration") == resource["metadata"]["generation"]
    if is_recent and last["reason"] in ("StartFailed", "ContainerFailed"):
        return [Fault(last["reason"], last["message"])]
    return []


def pod_fault(pod: Object) -> Fault | None:
    for reason, message in () if is_ready(pod) else _causes(pod):
        return Fault(reason, f"{pod['metadata']['name']}: {message}")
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
        # The last exit stands until the container is ready, so that a crash loop reads as one fault.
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
                    f"{summary}: {output[-_MOST_OUTPUT_CHARACTERS:]}" if output else summary,
                )
