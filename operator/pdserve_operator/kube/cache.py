"""Caches every PDDeployment and child, from watches, listings and the operator's own writes."""

from collections import defaultdict
from collections.abc import Callable

from pdserve_api.spec import KIND
from pdserve_operator.names import DEPLOYMENT_LABEL, Object, label

Key = tuple[str, str]  # a PDDeployment's namespace and name
_Address = tuple[str, str, str]  # any object's kind, namespace and name

_MAX_TOMBSTONES = 10_000


class Cache:
    """Keeps the newest version of each object. Its sources race, so older versions are ignored."""

    def __init__(self, on_change: Callable[[Key], None]) -> None:
        self._on_change = on_change
        self._objects: dict[_Address, Object] = {}
        self._by_deployment: dict[Key, set[_Address]] = defaultdict(set)
        self._tombstones: dict[_Address, int] = {}  # the version at which each was deleted

    def resources(self) -> list[Object]:
        return [each for (kind, _, _), each in self._objects.items() if kind == KIND]

    def resource(self, key: Key) -> Object | None:
        return self._objects.get((KIND, *key))

    def children(self, key: Key, kind: str) -> list[Object]:
        """Returns the objects of a kind that have the deployment's label, sorted by name."""
        return [self._objects[each] for each in sorted(self._by_deployment.get(key, ())) if each[0] == kind]

    def put(self, item: Object, *, announce: bool = True) -> None:
        known = self._objects.get(address := _address(item))
        if _version(item) <= (_version(known) if known else self._tombstones.get(address, 0)):
            return
        if known and _key(known) != _key(item):
            self._remove(address)
        metadata = {field: value for field, value in item["metadata"].items() if field != "managedFields"}
        self._objects[address] = (
            item | {"metadata": metadata} | ({"spec": {}} if item["kind"] == "Pod" else {})
        )
        self._by_deployment[_key(item)].add(address)
        if announce:
            self._on_change(_key(item))

    def drop(self, item: Object, version: int | None = None) -> None:
        address, version = _address(item), version or _version(item)
        if (known := self._objects.get(address)) and _version(known) > version:
            return
        self._tombstones[address] = max(version, self._tombstones.pop(address, 0))
        if len(self._tombstones) > _MAX_TOMBSTONES:
            del self._tombstones[next(iter(self._tombstones))]
        if known:
            self._remove(address)

    def replace(self, kind: str, listing: Object, deployment: Key | None = None) -> None:
        """Applies a listing of all objects or one deployment's, as a broken watch misses deletions."""
        items = [item | {"kind": kind} for item in listing["items"]]
        listed = set(map(_address, items))
        known = self._by_deployment.get(deployment, ()) if deployment else self._objects
        for address in [each for each in known if each[0] == kind and each not in listed]:
            self.drop(self._objects[address], _version(listing))
        for item in items:
            self.put(item)

    def _remove(self, address: _Address) -> None:
        key = _key(self._objects.pop(address))
        self._by_deployment[key].remove(address)
        if not self._by_deployment[key]:
            del self._by_deployment[key]
        self._on_change(key)


def _address(item: Object) -> _Address:
    return item["kind"], item["metadata"]["namespace"], item["metadata"]["name"]


def _key(item: Object) -> Key:
    kind, namespace, name = _address(item)
    return namespace, name if kind == KIND else label(item, DEPLOYMENT_LABEL)


def _version(item: Object) -> int:
    return int(item["metadata"]["resourceVersion"])
