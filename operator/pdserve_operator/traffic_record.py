"""Keeps a deployment's `Routing` in a ConfigMap, where it outlasts the operator and new routers find it."""

from typing import TypeVar

import msgspec

from pdserve_api.fleet_report import Traffic
from pdserve_operator.kube.children import Children
from pdserve_operator.names import TRAFFIC_KEY, TRAFFIC_SUFFIX, Object, Owner
from pdserve_operator.traffic import Rejection, Routing

Value = TypeVar("Value")

_REJECTION_KEY = "rejection"


class TrafficRecord:
    """Reads the ConfigMap at the start of a reconcile, and writes what that changed."""

    def __init__(self, owner: Owner, children: Children) -> None:
        self._owner = owner
        self._children = children
        self._live: Object | None = None

    async def read(self) -> Routing:
        self._live = await self._children.find("ConfigMap", self._owner.child(TRAFFIC_SUFFIX))
        return Routing(
            self._decoded(TRAFFIC_KEY, Traffic) or Traffic(), self._decoded(_REJECTION_KEY, Rejection)
        )

    async def write(self, routing: Routing) -> None:
        values = {TRAFFIC_KEY: routing.traffic, _REJECTION_KEY: routing.rejection}
        data = {key: msgspec.json.encode(value).decode() for key, value in values.items() if value}
        if self._live is None:
            metadata = self._owner.metadata(TRAFFIC_SUFFIX)
            await self._children.create(
                {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}
            )
        elif data != (stored := self._live.get("data", {})):
            await self._children.patch_unwatched(self._live, {"data": dict.fromkeys(stored) | data})

    def _decoded(self, key: str, kind: type[Value]) -> Value | None:
        """A damaged entry counts as missing, and is written anew."""
        try:
            return msgspec.json.decode((self._live or {}).get("data", {}).get(key, ""), type=kind)
        except msgspec.DecodeError:
            return None
