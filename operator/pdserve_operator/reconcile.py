"""Brings one deployment's children and status in line with its spec."""

import contextlib
import logging
from collections.abc import Mapping
from datetime import UTC, datetime

from pdserve_api.fleet_report import FleetReport, Traffic
from pdserve_api.keys import MAX_SECRETS, authorization
from pdserve_api.manifest import ManifestError
from pdserve_api.spec import API_VERSION, KIND, ROLES, RoleName
from pdserve_operator.adapters import adapter_status
from pdserve_operator.admission import admit_resource
from pdserve_operator.autoscaling.autoscaler import Autoscaler
from pdserve_operator.autoscaling.decision import sample_seconds
from pdserve_operator.conversion import converted_counts
from pdserve_operator.credentials import internal_secrets, read_credentials, without_secrets
from pdserve_operator.downloads import Downloads, held_back
from pdserve_operator.events import events_of
from pdserve_operator.kube.cache import Cache
from pdserve_operator.kube.children import Children
from pdserve_operator.kube.client import ApiError, Client
from pdserve_operator.labels import inherited_labels
from pdserve_operator.names import MANAGER, ROLE_LABEL, Object, Owner, label, topology_of
from pdserve_operator.observed_state import ObservedState, observe
from pdserve_operator.pins import record_pins
from pdserve_operator.pod_problems import find_problems, problems_of_deleted_pods
from pdserve_operator.problem import Problem
from pdserve_operator.render import workloads
from pdserve_operator.render.context import Context
from pdserve_operator.render.supporting import supporting_objects
from pdserve_operator.rollout import Counts
from pdserve_operator.routers import roll_routers, running_routers
from pdserve_operator.settings import Settings
from pdserve_operator.status import Progress, next_status, timestamp
from pdserve_operator.traffic_record import TrafficRecord
from pdserve_operator.workers import WorkerRollout, next_step

# Until the next look, if no event comes first. Secrets and routers' links are not watched.
_LINK_WAIT_SECONDS = 0.5
_WATCH_WAIT_SECONDS = 2  # for a request that wakes the deployment, or a new revision's failures
_PROBLEM_WAIT_SECONDS = 5
_STEADY_WAIT_SECONDS = 30

_MAX_SECRETS = 1024

_BLOCKED = (
    "no old worker can go within the limits, as each revision needs a worker of each role; "
    "raise rollout.maxSurge or rollout.maxUnavailable, or revert the last change"
)

logger = logging.getLogger(__name__)


class Reconciler:
    """Reconciles one deployment."""

    def __init__(self, owner: Owner, settings: Settings, client: Client, cache: Cache) -> None:
        self.owner = owner
        self.traffic: Traffic | None = None  # for the routers to follow
        self._settings = settings
        self._client = client
        self._children = Children(owner, client, cache)
        self._rollout = WorkerRollout(self._children)
        self._downloads = Downloads(self._children, client, cache)
        self._record = TrafficRecord(owner, self._children)
        self._autoscaler: Autoscaler | None = None
        self._secret_values: tuple[str, ...] = ()
        self._offered: tuple[str, ...] = ()

    async def router_headers(self) -> dict[str, str]:
        """Returns the headers for polling a router. They offer earlier secrets too, as its file may lag."""
        current = await internal_secrets(self.owner, self._children)
        self._offered = tuple(dict.fromkeys(current + self._offered))[:MAX_SECRETS]
        return authorization(" ".join(self._offered))

    async def reconcile(
        self, resource: Object, pods: list[Object], reports: Mapping[str, FleetReport | None]
    ) -> float:
        """Returns how many seconds may pass until the next one."""
        now = datetime.now(UTC)
        observed = observe(pods, reports, now)
        try:
            progress = await self._converge(resource, observed)
            problems = [Problem("RolloutBlocked", _BLOCKED)] if progress.plan.blocked else []
            if rejection := progress.routing.rejection:
                problems.insert(0, Problem("RevisionFailing", rejection.message))
            problems += self._autoscaler.problems if self._autoscaler else []
            current = {each.template for each in progress.plan.workloads if each.current}
            problems += [problem for template, problem in observed.mismatches.items() if template in current]
            problems += [*progress.download.problems, *progress.adapters.problems]
        except Problem as problem:
            progress, problems = None, [problem]
        observed.pods, observed.draining = (
            [without_secrets(pod, self._secret_values) for pod in each]
            for each in (observed.pods, observed.draining)
        )
        problems += find_problems(self._children.owned("Deployment"), observed, now)
        if progress and not problems:
            sets = [each for each in progress.plan.workloads if each.current and each.ordinals is not None]
            unfinished = {each.template for each in sets if each.available < each.replicas}
            problems = problems_of_deleted_pods(resource, unfinished, observed)
        await self._report(resource, next_status(resource, observed, progress, problems, now))
        return _wait_seconds(progress, observed)

    async def _converge(self, resource: Object, observed: ObservedState) -> Progress:
        try:
            spec = admit_resource(resource).spec
        except ManifestError as error:  # it was stored before the webhook was there, or under older rules
            raise Problem("InvalidSpec", str(error)) from None
        self._children.labels = inherited_labels(resource)
        credentials = await read_credentials(self.owner, spec, self._children, self._client)
        # A pod's last output may hold a value that has been rotated since.
        self._secret_values = tuple(dict.fromkeys(credentials.values + self._secret_values))[:_MAX_SECRETS]
        context = Context(self.owner, spec, self._settings, credentials, live_routers=self._live_routers())
        context = self._downloads.with_size(context)
        for desired in supporting_objects(context):
            await self._children.apply(desired)
        if not spec.network_policy.enabled:
            for policy in self._children.owned("NetworkPolicy"):
                await self._children.delete(policy)
        running = await self._rollout.running(context)
        wanted = await self._sync_pools(context, resource, observed, running)
        routing = await self._record.read()
        step = next_step(context, wanted, running, running_routers(self._children), observed, routing)
        pin = await record_pins(self._children, step, observed.pins)  # before any new worker starts
        download = await self._downloads.converge(step)
        allowed = held_back(step) if download.waiting else step
        await self._record.write(step.routing)  # before any new router starts
        self.traffic = step.routing.traffic
        is_idle = not (all(wanted.values()) or self.traffic.asleep)
        routers = await roll_routers(self._children, context, allowed.wires, observed, is_idle=is_idle)
        await self._rollout.apply(allowed, observed)
        workers = observed.of("prefill") + observed.of("decode")
        revision, is_fetching = step.context.revision, download.is_fetching_adapters
        listed = self.traffic.adapters.get(revision, [])
        adapters = adapter_status(listed, revision, observed.reports, is_fetching=is_fetching)
        return Progress(
            step.context, wanted, step.plan, routers, workers, pin, download, step.routing, adapters
        )

    def _live_routers(self) -> int:
        name, live = self.owner.child("router"), running_routers(self._children)
        return next((each["spec"]["replicas"] for each in live if each["metadata"]["name"] == name), 1)

    async def _sync_pools(
        self, context: Context, resource: Object, observed: ObservedState, running: list[Object]
    ) -> Counts:
        """Returns the counts that the spec fixes, the autoscaler decides, or else the pools hold."""
        spec = context.spec
        live = {role: await self._children.find("PDPool", self.owner.child(role)) for role in ROLES}
        last = {role: resource.get("status", {}).get(role, {}).get("replicas", 1) for role in live}
        held = {role: pool["spec"]["replicas"] for role, pool in live.items() if pool}
        counts = {role: held.get(role, last[role]) for role in spec.pools}
        if (pool := live["decode"]) and topology_of(pool) != spec.topology:
            counts = dict(converted_counts(held, topology_of(pool), spec.topology))
        # Prefill's pool outlasts its workers, so that a revert finds its count.
        is_used = "prefill" in spec.pools or any(label(each, ROLE_LABEL) == "prefill" for each in running)
        if (pool := live["prefill"]) and not is_used:
            await self._children.delete(pool)
        if spec.autoscaling:
            self._autoscaler = self._autoscaler or Autoscaler()
            decision = self._autoscaler.decide(spec, spec.autoscaling, counts, observed)
            wanted, changes = decision.replicas, decision.changes
        else:
            self._autoscaler, changes = None, []
            wanted = {role: spec.workers(role).replicas or count for role, count in counts.items()}
        for role, count in wanted.items():
            await self._write_pool(context, role, count, live[role], observed)
            if not spec.autoscaling and count == last[role] != held.get(role, count):
                message = (
                    f"set PDPool {self.owner.child(role)} back from {held[role]} to {count}, which is "
                    f"spec.{role}.replicas; leave that field out to scale the pool"
                )
                await self._post_event("Warning", "ScaleReverted", message)
        for reason, message in changes:
            await self._post_event("Warning" if reason == "AtGPULimit" else "Normal", reason, message)
        return wanted

    async def _write_pool(
        self, context: Context, role: RoleName, count: int, live: Object | None, observed: ObservedState
    ) -> None:
        pool = await self._children.apply(workloads.pool(context, role, count), based_on=live)
        status = {
            "replicas": len(observed.of(role)),
            "readyReplicas": len(observed.ready(role)),
            "selector": ",".join(f"{key}={value}" for key, value in self.owner.selector(role).items()),
        }
        if pool.get("status") != status:
            await self._children.patch(pool, {"status": status}, "/status")

    async def _report(self, resource: Object, status: Object) -> None:
        if status == resource.get("status"):
            return
        await self._children.patch(resource, {"status": status}, "/status")
        for event in events_of(resource, status):
            await self._post_event(*event)

    async def _post_event(self, kind: str, reason: str, message: str) -> None:
        owner, now = self.owner, timestamp(datetime.now(UTC))
        logger.info("%s/%s: %s: %s", owner.namespace, owner.name, reason, message)
        subject = {"apiVersion": API_VERSION, "kind": KIND, "namespace": owner.namespace, "name": owner.name}
        event = {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"namespace": owner.namespace, "generateName": f"{owner.name}-"},
            "involvedObject": subject | {"uid": owner.uid},
            "source": {"component": MANAGER},
            "type": kind,
            "reason": reason,
            "message": message,
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        with contextlib.suppress(ApiError):  # as in a namespace that is being deleted
            await self._client.create(event)


def _wait_seconds(progress: Progress | None, observed: ObservedState) -> float:
    if observed.awaits_links:
        return _LINK_WAIT_SECONDS
    if progress is None:
        return _PROBLEM_WAIT_SECONDS
    waits: list[float] = [
        _PROBLEM_WAIT_SECONDS if observed.problems or progress.download.waiting else _STEADY_WAIT_SECONDS
    ]
    traffic, targets = progress.routing.traffic, progress.context.spec.autoscaling
    is_behind = any(each.traffic not in (None, traffic) for each in observed.reports)
    if not progress.has_all_adapters:
        waits.append(_WATCH_WAIT_SECONDS if progress.adapters.named("Loading") else _PROBLEM_WAIT_SECONDS)
    if is_behind or traffic.asleep or (traffic.candidate and not traffic.rejected):
        waits.append(_WATCH_WAIT_SECONDS)
    return min(*waits, sample_seconds(targets) if targets else _STEADY_WAIT_SECONDS)
