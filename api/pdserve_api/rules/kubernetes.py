"""Rules for the resources and names that a manifest hands to Kubernetes, which would refuse them later."""

import re
import reprlib
from collections.abc import Iterator
from typing import Any

from pdserve_api.quantities import parse_quantity
from pdserve_api.rules.rule import Breach, Rule, RuleTable
from pdserve_api.spec import GPU_RESOURCE, ROLES, PDDeployment

_DNS_LABEL = r"[a-z0-9]([a-z0-9-]*[a-z0-9])?"
_DOMAIN = rf"(?=[^/]{{1,253}}(/|$)){_DNS_LABEL}(\.{_DNS_LABEL})*"
_WORD = r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?"
_RESOURCE = rf"cpu|memory|ephemeral-storage|hugepages-{_WORD}|{_DOMAIN}/{_WORD}"
_WORD_FIX = "up to 63 letters, digits and inner '-', '_' or '.'"
_MIN_MEMORY_LIMIT = 2**20

Amounts = dict[Any, Any]


def _matches(pattern: str, text: object) -> bool:
    return re.fullmatch(pattern, str(text), re.ASCII) is not None


def _resources(deployment: PDDeployment) -> Iterator[tuple[str, Amounts, Amounts]]:
    """Yields the field, the requests and the limits of each part and of its podTemplate's containers."""
    for part in (*ROLES, "router"):
        section = getattr(deployment.spec, part)
        own, pod = dict(section.resources), _inner(section.pod_template, "spec")
        for kind in ("containers", "initContainers"):
            for index, container in enumerate(pod[kind] if isinstance(pod.get(kind), list) else []):
                given = {key: _inner(_inner(container, "resources"), key) for key in own}
                requests, limits = (
                    {name: each for name, each in given[key].items() if each is not None}
                    for key in ("requests", "limits")
                )
                yield f"spec.{part}.podTemplate.spec.{kind}[{index}].resources", requests, limits
                if any(given.values()) and container.get("name") in ("worker", "router"):  # these amounts win
                    own = {
                        key: {n: each for n, each in own[key].items() if n not in given[key]} for key in own
                    }
        yield f"spec.{part}.resources", own["requests"], own["limits"]


def _inner(section: object, key: str) -> dict[Any, Any]:
    inner = section.get(key) if isinstance(section, dict) else None
    return inner if isinstance(inner, dict) else {}


def _amounts(deployment: PDDeployment) -> Iterator[tuple[str, str, object]]:
    """Yields each amount after its section's field and its name."""
    for field, requests, limits in _resources(deployment):
        for section, amounts in (("requests", requests), ("limits", limits)):
            yield from ((f"{field}.{section}", str(name), amount) for name, amount in amounts.items())


def _is_device(name: str) -> bool:
    return "/" in name and "kubernetes.io/" not in name


def _resource_names(deployment: PDDeployment) -> Iterator[Breach]:
    for field, name, _ in _amounts(deployment):
        if not _matches(_RESOURCE, name):
            meant = {"cpu": "cpu", "mem": "memory", "gpu": GPU_RESOURCE}.get(name[:3].lower())
            yield Breach(field, f"it has {reprlib.repr(name)}", meant and f"write {meant}")


def _quantities(deployment: PDDeployment) -> Iterator[Breach]:
    for section, name, amount in _amounts(deployment):
        if not _matches(_RESOURCE, name):
            continue
        field, parsed = f"{section}.{name}", parse_quantity(amount)
        if isinstance(amount, int) and amount.bit_length() > 64:
            yield Breach(field, "it is too large")
        elif _is_device(name) and (parsed is None or parsed < 0 or parsed.denominator > 1):
            yield Breach(field, f"it is {reprlib.repr(amount)}", "write a whole number")
        elif parsed is None or parsed < 0:
            yield Breach(field, f"it is {reprlib.repr(amount)}", _quantity_fix(name, str(amount)))
        elif field.endswith(".limits.memory") and 0 < parsed < _MIN_MEMORY_LIMIT:
            yield Breach(field, f"{amount} is less than 1Mi", _quantity_fix(name, str(amount)))


def _quantity_fix(name: str, amount: str) -> str:
    if name == "cpu":
        return "write a number of cores, such as 2 or 500m"
    if size := re.fullmatch(r"([\d.]{1,20}) ?([kmgt])i?b?", amount, re.IGNORECASE):
        return f"write {size[1]}{size[2].upper()}i"
    return "write a size such as 512Mi or 16Gi"


def _requests_and_limits(deployment: PDDeployment) -> Iterator[Breach]:
    for field, requests, limits in _resources(deployment):
        for name in (name for name in requests if name in limits and _matches(_RESOURCE, name)):
            request, limit = parse_quantity(requests[name]), parse_quantity(limits[name])
            if request is None or limit is None or request == limit:
                continue
            found = f"it is {requests[name]}, and the limit is {limits[name]}"
            if _is_device(name) or name.startswith("hugepages-"):
                yield Breach(f"{field}.requests.{name}", found, "make the two equal")
            elif request > limit:
                yield Breach(f"{field}.requests.{name}", found)


def _names(deployment: PDDeployment) -> Iterator[Breach]:
    metadata, spec = deployment.metadata, deployment.spec
    lower_case = "lower-case letters, digits and inner hyphens"
    names = [
        ("metadata.namespace", metadata.namespace, rf"(?=.{{,63}}$){_DNS_LABEL}", f"up to 63 {lower_case}")
    ]
    for key, value in metadata.labels.items():
        names += [
            ("metadata.labels", key, rf"({_DOMAIN}/)?{_WORD}", f"{_WORD_FIX}, after any domain and '/'")
        ]
        names += [("metadata.labels", value, f"({_WORD})?", _WORD_FIX)]
    secrets = {
        "model.secretRef": spec.model.secret_ref,
        "router.apiKeySecretRef": spec.router.api_key_secret_ref,
    }
    for field, secret in secrets.items():
        if secret:
            names += [(f"spec.{field}.name", secret.name, _DOMAIN, f"a Secret's name, in {lower_case}")]
            names += [(f"spec.{field}.key", secret.key, r"[\w.-]+", "letters, digits, '-', '_' and '.'")]
    cache, s3 = spec.model.cache, spec.model.s3
    objects = {
        "cache.claimName": cache.claim_name if cache else None,
        "cache.storageClassName": cache.storage_class_name if cache else None,
        "s3.secretName": s3.secret_name if s3 else None,
    }
    names += [(f"spec.model.{field}", name, _DOMAIN, lower_case) for field, name in objects.items()]
    for field, name, pattern, form in names:
        if name is not None and not _matches(pattern, name):
            # Someone may have put the token itself in place of its Secret's name.
            found = "it has other characters" if field.startswith("spec") else f"it has {reprlib.repr(name)}"
            yield Breach(field, found, f"use {form}")


RULES = RuleTable(
    [
        Rule(
            "resource-name",
            "spec.<role>.resources",
            when="A resource has a name that Kubernetes does not know.",
            reason="Kubernetes has no such resource",
            fix=f"use cpu, memory, ephemeral-storage, hugepages-SIZE, or a name such as {GPU_RESOURCE}",
            breaches=_resource_names,
        ),
        Rule(
            "resource-quantity",
            "spec.<role>.resources",
            when="An amount is no quantity, is negative or part of a device, or limits memory to under 1Mi.",
            reason="no pod can run with this amount",
            fix="write a quantity such as 2, 500m or 16Gi",
            breaches=_quantities,
        ),
        Rule(
            "resource-limit",
            "spec.<role>.resources",
            when="A request is above its limit or, for devices and huge pages, differs from it.",
            reason="the request does not fit its limit",
            fix="lower the request, or raise the limit",
            breaches=_requests_and_limits,
        ),
        Rule(
            "kubernetes-name",
            "metadata",
            when="The namespace, a label, a Secret's key or another name has a form that Kubernetes forbids.",
            reason="Kubernetes allows no such name",
            fix="use the characters that the message lists",
            breaches=_names,
        ),
    ]
)
