"""Registers the watches and the webhook with kopf, which keeps no state and no finalizer."""

import logging
from collections.abc import Callable, Coroutine
from http import HTTPStatus
from typing import Any

import kopf

from pdserve_api.manifest import ManifestError
from pdserve_api.spec import KIND
from pdserve_operator.admission import review
from pdserve_operator.controller import WATCHED, Controller
from pdserve_operator.kube.cache import Cache
from pdserve_operator.kube.client import RESOURCES, Client
from pdserve_operator.settings import Settings

WEBHOOK_ID = "validate"  # the last part of the webhook's path; kopf admits everything on any other

_WATCH_SECONDS = 600

logger = logging.getLogger(__name__)


def kopf_registry(settings: Settings, client: Client, controller: Controller) -> kopf.OperatorRegistry:
    registry = kopf.OperatorRegistry()
    kopf.on.login(registry=registry)(client.login)
    for kind in WATCHED:
        kopf.on.event(*_selector(kind), id=kind, registry=registry)(_recorder(kind, controller.cache))

    @kopf.on.validate(*_selector(KIND), id=WEBHOOK_ID, operations=["CREATE", "UPDATE"], registry=registry)
    async def validate(body: kopf.Body, userinfo: Any, warnings: list[str], **others: Any) -> None:
        if (old := others["old"]) is not None and old.get("spec") == body.get("spec"):
            return  # even an invalid stored object may be labelled, or lose a finalizer
        try:
            warnings += await review(dict(body), dict(userinfo), settings, client)
        except ManifestError as error:
            controller.metrics.admissions.labels("refused").inc()
            rules = ", ".join(dict.fromkeys(each.rule for each in error.violations))
            logger.info("refused %s/%s: %s", body.metadata.namespace, body.metadata.name, rules)
            raise kopf.AdmissionError(str(error), code=HTTPStatus.BAD_REQUEST) from None
        controller.metrics.admissions.labels("allowed").inc()

    return registry


class _NoDiffs(kopf.DiffBaseStorage):
    """Turns off kopf's stored diffs. No handler reads them, and they cost a sixth of the CPU time."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}

    def fetch(self, **_: Any) -> None:
        return None

    def store(self, **_: Any) -> None:
        return None


def kopf_settings(settings: Settings) -> kopf.OperatorSettings:
    options = kopf.OperatorSettings()
    options.posting.enabled = False
    options.persistence.diffbase_storage = _NoDiffs()
    options.scanning.disabled = True  # it would need rights on CRDs and namespaces
    options.watching.server_timeout = _WATCH_SECONDS
    for kind, labels in WATCHED.items():
        if labels:
            options.watching.label_selectors[_selector(kind)] = labels
    options.admission.server = kopf.WebhookServer(
        addr=settings.pod_ip,
        port=settings.webhook_port,
        certfile=settings.cert_dir / "tls.crt",
        pkeyfile=settings.cert_dir / "tls.key",
    )
    return options


def _selector(kind: str) -> tuple[str, str, str]:
    api_version, plural = RESOURCES[kind]
    group, _, version = api_version.rpartition("/")
    return group, version, plural


def _recorder(kind: str, cache: Cache) -> Callable[..., Coroutine[Any, Any, None]]:
    async def record(event: Any, **_: Any) -> None:
        (cache.drop if event["type"] == "DELETED" else cache.put)(event["object"] | {"kind": kind})

    return record
