"""Rules for where the model and its draft come from."""

import re
from collections.abc import Iterator

from pdserve_api.locations import FOLDER_STARTS, LocationError, parse_url, remote_source, with_revision
from pdserve_api.quantities import parse_quantity
from pdserve_api.rules.rule import Breach, Rule, RuleTable
from pdserve_api.spec import ROLES, PDDeployment, Spec

RULES = RuleTable()

_LEAST_CACHE_BYTES = 2**20
_ENDPOINT = re.compile(r"https?://(?:[\w.-]+|\[[0-9a-f:]+\])(?::(\d{1,5}))?(?:/[\w./-]*)?", re.ASCII)


def locations(spec: Spec) -> dict[str, str]:
    """Returns the model's and the drafts' locations, by field."""
    sections = {"spec": spec.speculative} | {f"spec.{role}": spec.workers(role).speculative for role in ROLES}
    drafts = {f"{at}.speculative.draft": each.draft for at, each in sections.items() if each and each.draft}
    in_use = {spec.speculative_fields(role).get("draft") for role in ROLES}
    return {"spec.model.uri": spec.model.uri} | {at: draft for at, draft in drafts.items() if draft in in_use}


def _addresses(deployment: PDDeployment) -> Iterator[Breach]:
    for field, location in locations(deployment.spec).items():
        try:
            if parse_url(location) and field == "spec.model.uri":
                remote_source(location, deployment.spec.model.revision)
        except LocationError as error:
            yield Breach(field, error.problem, error.fix)


RULES.append(
    Rule(
        "address",
        "spec.model.uri",
        when="The model or the draft is a URL that names no model on the Hugging Face hub or in an S3 "
        "bucket, such as one with `gs://`, `pvc://` or `oci://`. Or the URL's revision is not "
        "`model.revision`.",
        reason="a checkpoint is one revision of a hub model, or a folder in a bucket or on a disk",
        fix="give a hub id or s3://bucket/prefix, or put the checkpoint on model.volume and give its folder",
        breaches=_addresses,
    )
)


@RULES.spec_rule(
    "folder-revision",
    "spec.model.revision",
    when="A folder has a `revision`.",
    reason="only a hub id has revisions",
    fix="remove revision",
)
def _folder_revision(spec: Spec) -> str | None:
    return "uri is a folder" if spec.model.revision and spec.model.uri.startswith(FOLDER_STARTS) else None


@RULES.spec_rule(
    "draft-revision",
    "spec.speculative.revision",
    when="`speculative.revision` comes without a draft on the hub, or differs from the one in its URL.",
    reason="only a draft on the hub has revisions, and it is served at one",
    fix="remove revision, or give the draft's hub id",
)
def _draft_revision(spec: Spec) -> str | None:
    for fields in map(spec.speculative_fields, ROLES):
        if "revision" not in fields:
            continue
        if "draft" not in fields:
            return "there is no draft"
        try:
            with_revision(fields["draft"], fields["revision"])
        except LocationError as error:
            return error.problem
    return None


@RULES.spec_rule(
    "model-cache",
    "spec.model.cache",
    when="`model.cache` has both or neither of `size` and `claimName`, a class beside `claimName`, or a "
    "size that is no quantity of 1Mi or more.",
    reason="a cache is either a new claim or one of yours",
    fix="give a size such as 2Ti and perhaps storageClassName, or only claimName",
)
def _model_cache(spec: Spec) -> str | None:
    if (cache := spec.model.cache) is None:
        return None
    if cache.claim_name:
        return "claimName is not alone" if cache.size or cache.storage_class_name else None
    if cache.size is None:
        return "it has neither size nor claimName"
    return f"size is {cache.size!r}" if (parse_quantity(cache.size) or 0) < _LEAST_CACHE_BYTES else None


@RULES.spec_rule(
    "s3-endpoint",
    "spec.model.s3.endpoint",
    when="The endpoint is no plain `http` or `https` URL.",
    reason="an endpoint is a host, perhaps with a port and a path",
    fix="write it as https://host:port, and put credentials in the Secret that secretName names",
)
def _s3_endpoint(spec: Spec) -> str | None:
    if spec.model.s3 is None or spec.model.s3.endpoint is None:
        return None
    found = _ENDPOINT.fullmatch(spec.model.s3.endpoint)
    return None if found and 0 < int(found[1] or 1) < 2**16 else "it has another form"
