"""Specs, pods and routers' reports for tests of the pure functions."""

from datetime import UTC, datetime, timedelta

import msgspec

from pdserve_api import admit
from pdserve_api.fleet_report import FleetReport
from pdserve_api.identity import Compatibility, ModelIdentity
from pdserve_api.layout import StateLayout
from pdserve_operator.names import WIRE, Owner
from pdserve_operator.render.context import Context, Credentials
from pdserve_operator.settings import read_settings
from tests.api.test_rules import MINIMAL

NOW = datetime(2026, 1, 1, tzinfo=UTC)
ENVIRONMENT = {
    "PDSERVE_POD_IP": "10.0.0.1",
    "PDSERVE_POD_NAME": "operator",
    "PDSERVE_POD_NAMESPACE": "system",
    "PDSERVE_WORKER_IMAGE": "worker:1",
    "PDSERVE_ROUTER_IMAGE": "router:1",
}


def context(*overrides, **environment):
    spec = admit(MINIMAL, overrides).spec
    credentials = Credentials(
        internal={"name": "demo-internal", "key": "secret"},
        api_key={"name": "demo-api-key", "key": "api-key"},
        hub_token=spec.model.secret_ref and spec.model.secret_ref.model_dump(),
    )
    return Context(Owner("team", "demo", "uid"), spec, read_settings(ENVIRONMENT | environment), credentials)


def pod(name, role, *, revision="a", wire=WIRE, ready_for=5, terminating=False, **status):
    """Its address is its name. With `ready_for=None` it is not ready."""
    since = (NOW - timedelta(seconds=ready_for or 0)).isoformat()
    labels = {"role": role, "revision": revision, "template": f"{role}-{revision}", "wire": wire}
    metadata = {"name": name, "labels": {f"pdserve.dev/{key}": value for key, value in labels.items()}}
    ready = {"type": "Ready", "status": str(ready_for is not None), "lastTransitionTime": since}
    return {
        "metadata": metadata
        | {"creationTimestamp": since}
        | ({"deletionTimestamp": since} if terminating else {}),
        "status": {"podIP": name, "conditions": [ready]} | status,
    }


def report(can_serve=True, problems=None, **page_sizes):
    """Each further keyword is a linked worker's address."""
    sizes = sorted(set(page_sizes.values()))
    made = FleetReport(
        can_serve=can_serve,
        compatibilities=[
            Compatibility(
                model=ModelIdentity(weights="w", tokenizer="t", dtype="float32"),
                layout=StateLayout(page_size=size, components=()),
                transfer_backend="mooncake",
                transfer_protocol="tcp",
            )
            for size in sizes
        ],
        ready={address: sizes.index(size) for address, size in page_sizes.items()},
        problems=problems or {},
    )
    return msgspec.json.decode(msgspec.json.encode(made), type=FleetReport)
