"""Validates a PDDeployment as it is created or changed."""

import asyncio
from http import HTTPStatus

from pdserve_api.locations import may_be_on_hub
from pdserve_api.manifest import ManifestError, admit
from pdserve_api.rules import Violation
from pdserve_api.spec import KIND, PDDeployment, Spec
from pdserve_operator.kube.client import RESOURCES, ApiError, Client
from pdserve_operator.names import Object, Owner
from pdserve_operator.render import workloads
from pdserve_operator.render.context import Context, Credentials
from pdserve_operator.render.supporting import router_service
from pdserve_operator.settings import Settings

# The rules that only the webhook checks, and when each refuses a manifest.
CLUSTER_RULES = {
    "local-folder": "The model or draft is no hub id or absolute folder, and the pods get no volume.",
    "pod-rights": "The user who applies the manifest may not create pods in its namespace.",
    "kubernetes": "The API server refuses the pods or the Service in a dry run.",
}

# The Secrets need not exist yet, and the shape of a pod does not depend on them.
_ANY_SECRET = {"name": "any", "key": "any"}
_ANY_CREDENTIALS = Credentials(_ANY_SECRET, _ANY_SECRET, None)


def admit_resource(resource: Object) -> PDDeployment:
    """The checks of `pdserve check`, which a reconcile repeats."""
    name = resource["metadata"]["name"]
    document = {field: resource.get(field) for field in ("apiVersion", "kind", "spec")}
    return admit(document | {"metadata": {"name": name}}, source=f"{KIND} {name}")


async def review(resource: Object, user: Object, settings: Settings, client: Client) -> list[str]:
    """Raises `ManifestError`, or returns warnings."""
    spec, owner = admit_resource(resource).spec, Owner.of(resource)
    context = Context(owner, spec, settings, _ANY_CREDENTIALS)
    violations = _local_folders(spec) + await _missing_pod_rights(owner, user, client)
    if violations := violations or await _dry_run_children(context, client):
        raise ManifestError(f"{KIND} {owner.name}", violations)
    return _warnings(spec)


def _folders_without_volume(spec: Spec) -> dict[str, str]:
    """Returns the folders that no volume holds, by field. A podTemplate's containers may supply them."""
    found = {}
    for role in spec.pools:
        pod = (spec.workers(role).pod_template or {}).get("spec", {})
        if spec.model.volume is None and not (pod.get("containers") or pod.get("initContainers")):
            found["spec.model.uri"] = spec.model.uri
            found["spec.speculative.draft"] = spec.speculation(role).draft or ""
    return {field: place for field, place in found.items() if place and not may_be_on_hub(place)}


def _local_folders(spec: Spec) -> list[Violation]:
    """An absolute folder may be in the image, and earns only a warning."""
    fix = "put it on a volume and set model.volume, or give a hub id such as owner/name"
    return [
        Violation(
            "local-folder",
            field,
            f"{folder} is no hub id, and no pod can see a folder beside the manifest",
            fix,
        )
        for field, folder in _folders_without_volume(spec).items()
        if not folder.startswith("/")
    ]


async def _missing_pod_rights(owner: Owner, user: Object, client: Client) -> list[Violation]:
    subject = {"user": user.get("username"), **{key: user.get(key) for key in ("uid", "groups", "extra")}}
    action = {"namespace": owner.namespace, "verb": "create", "resource": "pods"}
    answer = await client.create(
        {
            "apiVersion": RESOURCES["LocalSubjectAccessReview"][0],
            "kind": "LocalSubjectAccessReview",
            "metadata": {"namespace": owner.namespace},
            "spec": subject | {"resourceAttributes": action},
        }
    )
    if answer["status"]["allowed"]:
        return []
    reason = (
        f"a spec decides what pods run, and {user.get('username')} may not create pods in {owner.namespace}"
    )
    return [
        Violation("pod-rights", "spec", reason, "grant that right, or have someone who has it apply this")
    ]


async def _dry_run_children(context: Context, client: Client) -> list[Violation]:
    """Has the API server validate, in a dry run, whatever the manifest passes on to it unread."""
    spec, children = context.spec, {}
    for role in spec.pools:
        has_resources = any(
            spec.workers(each).resources.model_fields_set for each in spec.replica_roles(role)
        )
        if spec.workers(role).pod_template or has_resources or spec.model.volume is not None:
            children[f"spec.{role}"] = workloads.dry_run_deployment(context, role)
    if spec.router.pod_template or spec.router.resources.model_fields_set:
        children["spec.router"] = workloads.router_deployment(context)
    if spec.router.service.annotations:
        children["spec.router.service"] = router_service(context)
    found = await asyncio.gather(*(_dry_run(field, child, client) for field, child in children.items()))
    return [violation for violation in found if violation]


async def _dry_run(field: str, child: Object, client: Client) -> Violation | None:
    try:
        await client.create(child, dryRun="All", fieldValidation="Strict")
    except ApiError as error:  # a name in use or a quota is not the manifest's doing
        if error.status in (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY):
            reason = f"Kubernetes refuses the {child['kind']} that this makes ({error})"
            return Violation(
                "kubernetes", field, reason, "mend the podTemplate, resources, volume or annotations"
            )
    return None


def _warnings(spec: Spec) -> list[str]:
    limit = spec.rollout.max_unavailable
    folders = [
        f"{field} is the folder {folder}, and there is no model.volume, so the image must hold it"
        for field, folder in _folders_without_volume(spec).items()
    ]
    outages = []
    for role in spec.pools:
        if (spec.workers(role).replicas or 1) <= limit:
            pool = "" if spec.workers(role).replicas else f" unless its pool is scaled above {limit}"
            outages.append(
                f"rollout.maxUnavailable lets a rollout stop every {role} worker{pool}, "
                "so it will interrupt service"
            )
    return folders + outages
