"""The download Job, the cache's claim, and the workers that wait for them."""

import itertools
import json
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from pdserve_operator.downloads import Downloads, held_back
from pdserve_operator.kube.cache import Cache
from pdserve_operator.kube.children import Children
from pdserve_operator.kube.client import ApiError
from pdserve_operator.observed_state import observe
from pdserve_operator.render.jobs import download_job
from pdserve_operator.render.merge import merge
from pdserve_operator.render.pods import worker_pod
from pdserve_operator.render.supporting import supporting_objects
from pdserve_operator.render.workloads import router_deployment
from pdserve_operator.workers import next_step
from tests.operator.examples import context

HUB, CACHE = "model.uri=owner/model", "model.cache.size=1Ti"
S3 = "model.s3={endpoint: 'http://store:9000', region: $(HF_TOKEN), secretName: keys}"


class Rig:
    """Holds objects in the operator's own cache, in place of an API server."""

    def __init__(self):
        self.cache, self.refuses, self._versions = Cache(lambda _: None), False, itertools.count(1)
        self.downloads = Downloads(Children(context().owner, self, self.cache), self, self.cache)

    def all(self, kind):
        return self.cache.children(("team", "demo"), kind)

    def put(self, body):
        version = str(next(self._versions))
        self.cache.put(
            stored := merge(
                {"metadata": {"uid": version}}, merge(body, {"metadata": {"resourceVersion": version}})
            )
        )
        return stored

    async def get(self, kind, namespace, name):
        return next((each for each in self.all(kind) if each["metadata"]["name"] == name), None)

    async def apply(self, body):
        if self.refuses:
            raise ApiError(403, "this class cannot expand volumes")
        return self.put(body)

    async def delete(self, live):
        """`Children` drops it from the cache."""

    def end_job(self, state, total=0):
        [job] = self.all("Job")
        self.put(job | {"status": {"conditions": [{"type": state, "status": "True"}]}})
        ended = {"exitCode": int(state == "Failed"), "message": json.dumps({"done": total, "total": total})}
        metadata = job["metadata"] | {"labels": job["metadata"]["labels"].copy()}
        metadata["labels"]["batch.kubernetes.io/controller-uid"] = job["metadata"]["uid"]
        status = {"containerStatuses": [{"state": {"terminated": ended}}]}
        self.put({"kind": "Pod", "metadata": metadata, "status": status})

    async def reconcile(self, *overrides, running=()):
        own = self.downloads.with_size(context(*overrides))
        step = next_step(own, {"prefill": 1, "decode": 1}, running, [], observe([], {}, datetime.now(UTC)))
        return step, await self.downloads.converge(step)


def started(step):
    return [merge(each, {"spec": {"replicas": 1}}) for each in step.current.values()]


def disk(pod):
    return pod["spec"]["containers"][0]["resources"]["requests"].get("ephemeral-storage")


def variables(pod):
    return {each["name"]: each.get("value") for each in pod["spec"]["containers"][0]["env"]}


async def test_workers_wait_for_the_size_and_request_it():
    rig = Rig()
    step, download = await rig.reconcile(HUB)
    assert download.waiting[0] == "MeasuringModel" and not held_back(step).plan.workloads
    rig.end_job("Complete", 16 * 10**9)
    step, download = await rig.reconcile(HUB)
    assert not download.waiting and [disk(each["spec"]["template"]) for each in started(step)] == ["16Gi"] * 2


async def test_a_failed_measurement_holds_nothing_back_and_running_workers_need_none():
    rig = Rig()
    await rig.reconcile(HUB)
    rig.end_job("Failed")
    step, download = await rig.reconcile(HUB)
    assert not download.waiting and not disk(started(step)[0]["spec"]["template"])
    assert not (await rig.reconcile(HUB, running=started(step)))[1].waiting and not rig.all("Job")


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("model.uri=s3://bucket/model", "2Gi"),
        ("decode.resources.requests.ephemeral-storage=9Gi", "9Gi"),
        ("decode.resources.limits.ephemeral-storage=1Gi", None),
        ("decode.podTemplate.spec.containers=[{name: worker, env: [{name: HF_HOME, value: /a}]}]", None),
        ("decode.podTemplate.spec.volumes=[{name: pdserve-tmp, hostPath: {path: /a}}]", None),
        ("model.volume={hostPath: {path: /a}}", None),
        (CACHE, None),
    ],
)
def test_disk_is_requested_only_where_a_download_lands_on_it(override, expected):
    assert disk(worker_pod(replace(context(HUB, override), download_bytes=1), "decode", "image")) == expected


async def test_old_workers_and_their_claim_stay_while_a_new_model_is_filled():
    rig, other = Rig(), ["model.uri=owner/other", CACHE, "rollout={maxSurge: 0, maxUnavailable: 1}"]
    await rig.reconcile(HUB, CACHE)
    rig.end_job("Complete", 5)
    first, download = await rig.reconcile(HUB, CACHE)
    assert not download.waiting and (download.cache["state"], download.cache["filledBytes"]) == ("Filled", 5)

    step, download = await rig.reconcile(*other, running=started(first))
    assert download.waiting[0] == "FillingCache" and len(rig.all("PersistentVolumeClaim")) == 2
    assert not any(each.replicas for each in step.plan.workloads if not each.current)
    assert {each.template: each.replicas for each in held_back(step).plan.workloads} == dict.fromkeys(
        first.current, 1
    )
    rig.end_job("Complete")
    await rig.reconcile(*other, running=started(step))
    assert [each["metadata"]["name"] for each in rig.all("PersistentVolumeClaim")] == [
        download.cache["claimName"]
    ]


async def test_a_claim_that_is_made_anew_is_filled_anew():
    rig = Rig()
    await rig.reconcile(HUB, CACHE)
    rig.end_job("Complete")
    [claim] = rig.all("PersistentVolumeClaim")
    claim = rig.put(merge(claim, {"metadata": {"deletionTimestamp": "now"}}))
    assert (await rig.reconcile(HUB, CACHE))[1].problems[0].reason == "CacheDeleted" and not rig.all("Job")
    rig.cache.drop(claim)
    assert (await rig.reconcile(HUB, CACHE))[1].waiting[0] == "FillingCache"


async def test_a_claim_grows_if_it_can_and_an_unfinished_job_follows_the_spec():
    rig = Rig()
    await rig.reconcile(HUB, CACHE)
    await rig.reconcile(HUB, "model.cache.size=2Ti", S3)
    [claim], [job] = rig.all("PersistentVolumeClaim"), rig.all("Job")
    assert claim["spec"]["resources"]["requests"] == {"storage": "2Ti"}
    assert "AWS_ACCESS_KEY_ID" in variables(job["spec"]["template"])
    rig.refuses = True
    _, download = await rig.reconcile(HUB, "model.cache.size=3Ti", S3)
    assert [each.reason for each in download.problems] == ["CacheNotResized"]


def test_with_a_cache_only_the_job_has_credentials_and_may_write_checkpoints():
    containers = "[{name: worker, env: [{name: A, value: b}]}, {name: sidecar, image: any}]"
    template = f"{{serviceAccountName: reader, containers: {containers}}}"
    own = context(
        HUB,
        CACHE,
        S3,
        "model.secretRef={name: hub, key: token}",
        "device=cuda",
        f"decode.podTemplate.spec={template}",
    )
    job, worker = download_job(own, "job")["spec"]["template"], worker_pod(own, "decode", "image")
    secrets = {"HF_TOKEN", "AWS_SECRET_ACCESS_KEY"}
    assert secrets | {"A"} <= variables(job).keys() and not secrets & variables(worker).keys()
    assert variables(job)["AWS_DEFAULT_REGION"] == "$$(HF_TOKEN)"
    [container] = job["spec"]["containers"]
    assert job["spec"]["serviceAccountName"] == "reader" and "limits" not in container["resources"]
    mounts = {
        each.get("subPath"): each.get("readOnly") for each in worker["spec"]["containers"][0]["volumeMounts"]
    }
    assert (mounts["checkpoints"], mounts["kernels"]) == (True, None)
    [policy] = (each for each in supporting_objects(own) if each["metadata"]["name"] == "demo-download")
    assert policy["spec"]["podSelector"]["matchLabels"].items() <= job["metadata"]["labels"].items()
    assert [each["port"] for each in policy["spec"]["egress"][-1]["ports"]] == [443, 9000]


@pytest.mark.parametrize(("given", "live", "applied"), [(None, 5, None), (None, 0, 1), (1, 5, 1)])
def test_the_routers_count_is_left_alone_unless_it_is_given_or_zero(given, live, applied):
    own = replace(context(*[f"router.replicas={given}"] * bool(given)), live_routers=live)
    assert router_deployment(own)["spec"].get("replicas") == applied
    assert own.router_replicas == (applied or live)
