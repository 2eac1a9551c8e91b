"""Runs a deployment's download Job and its cache's claim, and keeps new workers back until the Job ends."""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import aiohttp
import msgspec

from pdserve_api.adapter_source import AdapterSource
from pdserve_api.launch import http_url
from pdserve_api.locations import FOLDER_STARTS
from pdserve_api.quantities import parse_quantity
from pdserve_operator.download_job import PROGRESS_PATH, Filled
from pdserve_operator.kube.cache import Cache
from pdserve_operator.kube.children import Children
from pdserve_operator.kube.client import Client
from pdserve_operator.names import HTTP_PORT, Object, condition, is_terminating, label, pod_template
from pdserve_operator.observed_state import is_ready, pod_ip
from pdserve_operator.problem import Problem
from pdserve_operator.render import checkpoints, jobs
from pdserve_operator.render.context import Context
from pdserve_operator.workers import Step

_CLAIM = "PersistentVolumeClaim"
_JOB_UID_LABEL = "batch.kubernetes.io/controller-uid"
_POLL_SECONDS = 4
_POLL_TIMEOUT = aiohttp.ClientTimeout(total=1)
_MAX_REPORT_BYTES = 256


@dataclass(frozen=True)
class Download:
    """Describes a deployment's download, for its status."""

    waiting: tuple[str, str] | None = None  # the reason and message of `Progressing`, while workers wait
    cache: Object | None = None  # `status.cache`
    problems: tuple[Problem, ...] = ()
    is_fetching_adapters: bool = False  # no worker waits for that


def held_back(step: Step) -> Step:
    """Returns the step without its new workers, and with the old ones that they would have replaced."""
    workloads = []
    for each in step.plan.workloads:
        if live := step.live.get(each.template):
            choose = min if each.current else max
            workloads.append(replace(each, replicas=choose(each.replicas, live["spec"]["replicas"])))
    wires = step.wires | {each.wire for each in workloads if each.replicas}
    return replace(step, plan=replace(step.plan, workloads=workloads), wires=wires)


class Downloads:
    """Keeps one deployment's Job and claim in line with its spec."""

    def __init__(self, children: Children, client: Client, cache: Cache) -> None:
        self._children, self._client, self._cache = children, client, cache
        self._polled: tuple[str, float, Filled | None] = ("", 0.0, None)  # a Job's uid, when, and its answer

    def with_size(self, context: Context) -> Context:
        """Adds what a Job has measured, if it has."""
        name = jobs.job_name(context, None)
        job = next((each for each in self._children.owned("Job") if each["metadata"]["name"] == name), None)
        result = self._result(context, job) if job else None
        return replace(context, download_bytes=result.total) if result else context

    async def converge(self, step: Step) -> Download:
        """The revision's pin must have been recorded, since the Job reads it."""
        context = step.context
        job: Object | None
        adapter_job = None
        if context.spec.model.cache:
            claim, problems = await self._claim(context)
            if is_terminating(claim):  # the Job's pod would keep it
                await self._delete_unused(step)
                message = f"the claim {claim['metadata']['name']} will go once no pod mounts it"
                return Download(("CacheDeleted", message), problems=(Problem("CacheDeleted", message),))
            job = await self._job(context, jobs.job_name(context, claim["metadata"]["uid"]))
            download = replace(await self._fill_state(context, claim, job), problems=problems)
            if adapter_job := await self._fetch_adapters(step, claim):
                download = replace(download, is_fetching_adapters=not _has(adapter_job, "Complete"))
        else:
            job, download = await self._measure(step)
        await self._delete_unused(step, job, adapter_job)
        return download

    async def _fetch_adapters(self, step: Step, claim: Object) -> Object | None:
        listed = step.routing.traffic.adapters.get(step.context.revision, [])
        if not (remote := [each for each in listed if not each.uri.startswith(FOLDER_STARTS)]):
            return None
        name = jobs.adapter_job_name(step.context, claim["metadata"]["uid"], remote)
        return await self._job(step.context, name, remote)

    async def _measure(self, step: Step) -> tuple[Object | None, Download]:
        """Only a new workload needs the size. A running one has it in its record."""
        context = step.context
        is_new = step.current.keys() - step.live.keys()
        if not any(checkpoints.needs_disk(context.spec, role) for role in context.spec.pools):
            return None, Download()
        name = jobs.job_name(context, None)
        if context.download_bytes is not None:
            return await self._children.find("Job", name), Download()
        if not is_new:
            return None, Download()  # so a Job that failed is deleted, and the next change tries again
        job = await self._job(context, name)
        has_lost_result = _has(job, "Complete") and not self._pods(context, job)
        if _has(job, "Failed") or has_lost_result:
            return job, Download()
        return job, Download(("MeasuringModel", f"Job {name} finds out how much disk each pod needs"))

    async def _claim(self, context: Context) -> tuple[Object, tuple[Problem, ...]]:
        """A refused change of size stops nothing else."""
        cache, name = context.spec.model.cache, checkpoints.claim_name(context)
        assert cache and name
        if cache.claim_name:
            if (claim := await self._client.get(_CLAIM, context.owner.namespace, name)) is None:
                raise Problem("CacheMissing", f"model.cache names the claim {name}, which does not exist")
            return claim, ()
        live = await self._children.find(_CLAIM, name)
        if live and (parse_quantity(cache.size) or 0) <= _requested(live):
            return live, ()  # a claim cannot shrink
        try:
            return await self._children.apply(checkpoints.cache_claim(context)), ()
        except Problem as problem:
            if live is None:
                raise
            return live, (Problem("CacheNotResized", problem.message),)

    async def _job(self, context: Context, name: str, adapters: Sequence[AdapterSource] = ()) -> Object:
        """A Job's pod cannot change, so an unfinished one is replaced. What it has verified stays."""
        desired, live = jobs.download_job(context, name, adapters), await self._children.find("Job", name)
        if live:
            wanted = desired["metadata"]["annotations"][jobs.POD_ANNOTATION]
            is_same = live["metadata"].get("annotations", {}).get(jobs.POD_ANNOTATION) == wanted
            has_given_up = _has(live, "Failed") and context.spec.model.cache
            if _has(live, "Complete") or (is_same and not has_given_up):
                return live
            await self._children.delete(live)
        return await self._children.apply(desired)

    async def _fill_state(self, context: Context, claim: Object, job: Object) -> Download:
        names = {"claimName": claim["metadata"]["name"], "job": job["metadata"]["name"]}
        is_complete = _has(job, "Complete")
        filled = self._result(context, job) if is_complete else await self._progress(context, job)
        counts = {"filledBytes": filled.done if filled else 0, "totalBytes": filled.total if filled else 0}
        if is_complete:
            return Download(cache=names | counts | {"state": "Filled"})
        if filled is None:
            message = f"waiting for Job {names['job']} to start filling the claim {names['claimName']}"
        else:
            message = f"Job {names['job']} has {filled.done / 1e9:,.1f} of {filled.total / 1e9:,.1f} GB"
        return Download(("FillingCache", message), names | counts | {"state": "Filling"})

    async def _progress(self, context: Context, job: Object) -> Filled | None:
        uid, asked, filled = self._polled
        if uid != job["metadata"]["uid"]:
            asked, filled = 0.0, None
        ready = [pod for pod in self._pods(context, job) if is_ready(pod) and not is_terminating(pod)]
        if ready and time.monotonic() - asked >= _POLL_SECONDS:
            filled = await _ask(pod_ip(ready[0])) or filled
            self._polled = job["metadata"]["uid"], time.monotonic(), filled
        return filled

    def _result(self, context: Context, job: Object) -> Filled | None:
        for pod in self._pods(context, job):
            for container in pod.get("status", {}).get("containerStatuses", []):
                if (ended := container.get("state", {}).get("terminated", {})).get("exitCode") == 0:
                    with contextlib.suppress(msgspec.DecodeError):
                        return msgspec.json.decode(ended.get("message", ""), type=Filled)
        return None

    def _pods(self, context: Context, job: Object) -> list[Object]:
        pods = self._cache.children((context.owner.namespace, context.owner.name), "Pod")
        return [pod for pod in pods if label(pod, _JOB_UID_LABEL) == job["metadata"]["uid"]]

    async def _delete_unused(self, step: Step, *kept: Object | None) -> None:
        for each in self._children.owned("Job"):
            if each["metadata"]["name"] not in [job["metadata"]["name"] for job in kept if job]:
                await self._children.delete(each)
        volumes = (
            each for live in step.live.values() for each in pod_template(live)["spec"].get("volumes", [])
        )
        in_use = {each.get("persistentVolumeClaim", {}).get("claimName") for each in volumes}
        for claim in self._children.owned(_CLAIM):
            is_used = claim["metadata"]["name"] in {*in_use, checkpoints.claim_name(step.context)}
            if not (is_used or is_terminating(claim)):
                await self._children.delete(claim)


async def _ask(address: str) -> Filled | None:
    with contextlib.suppress(aiohttp.ClientError, OSError, msgspec.DecodeError):
        url = http_url(address, HTTP_PORT) + PROGRESS_PATH
        async with aiohttp.request("GET", url, timeout=_POLL_TIMEOUT, allow_redirects=False) as response:
            return msgspec.json.decode(await response.content.read(_MAX_REPORT_BYTES), type=Filled)
    return None


def _has(job: Object, kind: str) -> bool:
    return condition(job, kind).get("status") == "True"


def _requested(claim: Object) -> int:
    return int(parse_quantity(claim["spec"]["resources"]["requests"]["storage"]) or 0)
