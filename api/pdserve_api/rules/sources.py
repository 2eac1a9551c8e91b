"""Rules for where the model and its draft come from."""

from collections.abc import Iterator

from pdserve_api.locations import FOLDER_STARTS, LocationError, hub_id, parse_url
from pdserve_api.rules.rule import Breach, Rule, RuleTable
from pdserve_api.spec import ROLES, PDDeployment, Spec

RULES = RuleTable()


def locations(spec: Spec) -> dict[str, str]:
    """Returns the model's and the drafts' locations, by field."""
    sections = {"spec": spec.speculative} | {f"spec.{role}": spec.workers(role).speculative for role in ROLES}
    drafts = {f"{at}.speculative.draft": each.draft for at, each in sections.items() if each and each.draft}
    in_use = {spec.speculation(role).draft for role in ROLES}
    return {"spec.model.uri": spec.model.uri} | {at: draft for at, draft in drafts.items() if draft in in_use}


def _addresses(deployment: PDDeployment) -> Iterator[Breach]:
    for field, location in locations(deployment.spec).items():
        try:
            if parse_url(location) and field == "spec.model.uri":
                hub_id(location, deployment.spec.model.revision)
        except LocationError as error:
            yield Breach(field, error.problem, error.fix)


RULES.append(
    Rule(
        "address",
        "spec.model.uri",
        when="The model or the draft is a URL that names no model on the Hugging Face hub, such as one with "
        "`s3://`, `gs://`, `pvc://` or `oci://`. Or the URL's revision is not `model.revision`.",
        reason="a checkpoint is one revision of a hub model, or a folder",
        fix="give a hub id, or put the checkpoint on model.volume and give its folder",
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
