"""Generates a deployment's own Secrets, and checks those that its manifest names."""

import base64
import contextlib
import secrets
from collections.abc import Sequence
from typing import Any

from pdserve_api.errors import UserError
from pdserve_api.key_format import parse_keys
from pdserve_api.keys import MAX_API_KEYS, MAX_FILE_BYTES, MAX_SECRETS
from pdserve_api.spec import SecretRef, Spec
from pdserve_operator.kube.children import Children
from pdserve_operator.kube.client import Client
from pdserve_operator.names import Object, Owner
from pdserve_operator.observed_state import is_ready
from pdserve_operator.problem import Problem
from pdserve_operator.render.context import Credentials

_Entry = tuple[Object, tuple[str, ...]]  # a `secretKeyRef`, and the keys that it holds

_INTERNAL = ("internal", "secret")  # the Secret's suffix and key
_RANDOM_BYTES = 32
_MIN_HIDDEN_CHARACTERS = 8  # hiding a key such as `a` would garble every message, and give the key away


async def read_credentials(owner: Owner, spec: Spec, children: Children, client: Client) -> Credentials:
    hub_token = None
    hub_values: tuple[str, ...] = ()
    if spec.model.secret_ref:
        hub_token, hub_values = await _given(owner, spec.model.secret_ref, client, max_keys=1)
    if spec.router.api_key_secret_ref:
        api_key, api_keys = await _given(owner, spec.router.api_key_secret_ref, client, MAX_API_KEYS)
    else:
        api_key, api_keys = await _generated(owner, "api-key", "api-key", children, MAX_API_KEYS)
    internal, internal_values = await _generated(owner, *_INTERNAL, children, MAX_SECRETS)
    return Credentials(internal, api_key, hub_token, (*internal_values, *api_keys, *hub_values))


async def internal_secrets(owner: Owner, children: Children) -> tuple[str, ...]:
    """Empty if the Secret is unusable, which the reconcile reports."""
    suffix, key = _INTERNAL
    with contextlib.suppress(Problem):
        if secret := await children.find("Secret", owner.child(suffix)):
            return _entry(secret, key, MAX_SECRETS)[1]
    return ()


def without_secrets(pod: Object, values: Sequence[str]) -> Object:
    """Hides secrets in a pod's messages, which go into the status and Events.

    A sidecar may print anything.
    """
    hidden = sorted((each for each in values if len(each) >= _MIN_HIDDEN_CHARACTERS), key=len, reverse=True)

    def scrub(item: Any, key: str = "") -> Any:
        if isinstance(item, dict):
            return {name: scrub(value, name) for name, value in item.items()}
        if isinstance(item, list):
            return [scrub(each) for each in item]
        for value in hidden if key == "message" else ():
            item = item.replace(value, "[secret]")
        return item

    return pod if is_ready(pod) else pod | {"status": scrub(pod.get("status", {}))}


async def _generated(owner: Owner, suffix: str, key: str, children: Children, max_keys: int) -> _Entry:
    secret = await children.find("Secret", owner.child(suffix)) or await children.create(
        {
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": owner.metadata(suffix),
            "stringData": {key: secrets.token_hex(_RANDOM_BYTES)},
        }
    )
    return _entry(secret, key, max_keys)


async def _given(owner: Owner, reference: SecretRef, client: Client, max_keys: int) -> _Entry:
    if (secret := await client.get("Secret", owner.namespace, reference.name)) is None:
        raise Problem("SecretUnusable", f"Secret {reference.name} does not exist")
    return _entry(secret, reference.key, max_keys)


def _entry(secret: Object, key: str | None, max_keys: int) -> _Entry:
    """Validates a Secret's value as a pod would, so that the status reports a rotation that pods ignore."""
    name, data = secret["metadata"]["name"], secret.get("data", {})
    if key is None and len(data) != 1:
        raise Problem(
            "SecretUnusable", f"Secret {name} has {len(data)} keys; name one in the manifest's `key`"
        )
    key = key or next(iter(data))
    value = base64.b64decode(data.get(key) or "")
    if not value.strip():
        raise Problem("SecretUnusable", f"Secret {name} has no value for the key {key}")
    if len(value) > MAX_FILE_BYTES:
        raise Problem("SecretUnusable", f"Secret {name} has more than {MAX_FILE_BYTES:,} bytes in {key}")
    try:
        keys = parse_keys(value.decode("utf-8-sig", errors="replace"), f"Secret {name}", max_keys)
    except UserError as error:
        raise Problem("SecretUnusable", str(error)) from None
    return {"name": name, "key": key}, keys
