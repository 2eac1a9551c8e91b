"""Writes one deployment's children: only its own, and only when something differs."""

import contextlib
from collections.abc import Iterator
from http import HTTPStatus

from pdserve_operator.kube.cache import Cache
from pdserve_operator.kube.client import ApiError, Client
from pdserve_operator.names import DEPLOYMENT_LABEL, Object, Owner
from pdserve_operator.problem import Problem
from pdserve_operator.revisions import digest


class Children:
    """Reads and writes the objects that one deployment owns."""

    def __init__(self, owner: Owner, client: Client, cache: Cache) -> None:
        self._owner = owner
        self._client = client
        self._cache = cache
        self.labels: dict[str, str] = {}  # for each child that is written, under its own
        # The server defaults and normalises what we send, so drift is judged against its last answer.
        self._applied: dict[tuple[str, str], str] = {}

    def owned(self, kind: str) -> list[Object]:
        labelled = self._cache.children((self._owner.namespace, self._owner.name), kind)
        return [each for each in labelled if self._owner.owns(each)]

    async def relist(self, kind: str) -> bool:
        """For a kind that is not watched. False if the cluster does not have it."""
        owner = self._owner
        try:
            with _refusal_as_problem():
                listing = await self._client.list(kind, owner.namespace, f"{DEPLOYMENT_LABEL}={owner.name}")
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            for gone in self.owned(kind):
                self._cache.drop(gone)
            return False
        self._cache.replace(kind, listing, (owner.namespace, owner.name))
        return True

    async def find(self, kind: str, name: str) -> Object | None:
        """Raises a `Problem` if the name is taken by an object that is not ours."""
        live = next((each for each in self.owned(kind) if each["metadata"]["name"] == name), None)
        with _refusal_as_problem():
            live = live or await self._client.get(kind, self._owner.namespace, name)  # it may lack our labels
        if live and not self._owner.owns(live):
            raise Problem("NameConflict", f"{kind} {name} exists, and does not belong to this deployment")
        return live

    async def apply(self, desired: Object, *, based_on: Object | None = None) -> Object:
        """It fails with a conflict if the object has changed since `based_on` was read."""
        desired = self._labelled(desired)
        key = desired["kind"], desired["metadata"]["name"]
        live = based_on or await self.find(*key)
        if live and self._applied.get(key) == _fingerprint(desired, live):
            return live
        guard = {"uid": live["metadata"]["uid"]} if live else {}
        if based_on:
            guard["resourceVersion"] = based_on["metadata"]["resourceVersion"]
        with _refusal_as_problem():
            written = await self._client.apply(desired | {"metadata": desired["metadata"] | guard})
        self._applied[key] = _fingerprint(desired, written)
        self._cache.put(written, announce=False)
        return written

    async def create(self, desired: Object) -> Object:
        with _refusal_as_problem():
            return await self._client.create(self._labelled(desired))

    async def patch(self, live: Object, changes: Object, subresource: str = "") -> None:
        self._cache.put(await self._client.patch(live, changes, subresource), announce=False)

    async def patch_unwatched(self, live: Object, changes: Object) -> None:
        """Keeps the result out of the cache, where nothing would refresh it."""
        with _refusal_as_problem():
            await self._client.patch(live, changes)

    async def delete(self, live: Object) -> None:
        try:
            await self._client.delete(live)
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
        self._applied.pop((live["kind"], live["metadata"]["name"]), None)
        self._cache.drop(live)

    def _labelled(self, child: Object) -> Object:
        return child | {"metadata": child["metadata"] | {"labels": self.labels | child["metadata"]["labels"]}}


def _fingerprint(desired: Object, live: Object) -> str:
    """Others may add labels and annotations of their own."""
    ours, theirs = desired["metadata"], live["metadata"]
    marks = [
        theirs.get(part, {}).get(key) for part in ("labels", "annotations") for key in ours.get(part, {})
    ]
    return digest([desired, theirs["uid"], marks, live["spec"]])


@contextlib.contextmanager
def _refusal_as_problem() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        # A field of the wrong type, from a podTemplate, is answered as an internal error.
        if error.is_refusal or "failed to create typed patch object" in str(error):
            raise Problem("ApplyFailed", str(error)) from None
        raise
