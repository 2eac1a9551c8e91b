"""Calls the API server with plain JSON, since the client library's typed models cost too much CPU."""

import json
import os
from datetime import UTC, datetime, timedelta
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

import aiohttp
import kopf
from kubernetes.aio import config
from kubernetes.aio.client import ApiClient, Configuration

from pdserve_api.errors import UserError
from pdserve_api.spec import API_VERSION, KIND
from pdserve_operator.names import LWS_API_VERSION, LWS_KIND, MANAGER, Object

RESOURCES = {  # a kind's API version and plural
    KIND: (API_VERSION, "pddeployments"),
    "PDPool": (API_VERSION, "pdpools"),
    "ConfigMap": ("v1", "configmaps"),
    "Deployment": ("apps/v1", "deployments"),
    "Event": ("v1", "events"),
    "Job": ("batch/v1", "jobs"),
    LWS_KIND: (LWS_API_VERSION, "leaderworkersets"),
    "Lease": ("coordination.k8s.io/v1", "leases"),
    "LocalSubjectAccessReview": ("authorization.k8s.io/v1", "localsubjectaccessreviews"),
    "NetworkPolicy": ("networking.k8s.io/v1", "networkpolicies"),
    "PersistentVolumeClaim": ("v1", "persistentvolumeclaims"),
    "Pod": ("v1", "pods"),
    "PodDisruptionBudget": ("policy/v1", "poddisruptionbudgets"),
    "Secret": ("v1", "secrets"),
    "Service": ("v1", "services"),
}

_TIMEOUT_SECONDS = 30
_LOGIN_LIFETIME = timedelta(minutes=30)


class ApiError(Exception):
    """A call to the API server failed."""

    def __init__(self, status: int | None, message: str) -> None:
        """`status` is None if no answer came."""
        super().__init__(message)
        self.status = status

    @property
    def is_refusal(self) -> bool:
        """The same request would fail again."""
        return self.status in (HTTPStatus.BAD_REQUEST, HTTPStatus.FORBIDDEN, HTTPStatus.UNPROCESSABLE_ENTITY)


class Client:
    """Gets, lists, writes and deletes objects of the kinds in `RESOURCES`."""

    def __init__(self, api: ApiClient) -> None:
        self._api = api

    @classmethod
    async def connect(cls) -> "Client":
        configuration = Configuration()
        try:
            if "KUBERNETES_SERVICE_HOST" in os.environ:
                config.load_incluster_config(configuration)
            else:
                await config.load_kube_config(client_configuration=configuration)
        except config.ConfigException as error:
            raise UserError(f"cannot find the cluster: {error}") from None
        return cls(ApiClient(configuration))

    async def aclose(self) -> None:
        await self._api.close()

    async def login(self, **_: Any) -> kopf.ConnectionInfo:
        """Gives kopf the same credentials. It asks again when they expire, as tokens rotate."""
        configuration: Any = self._api.configuration
        scheme, _space, token = (await configuration.get_api_key_with_prefix("BearerToken") or "").partition(
            " "
        )
        return kopf.ConnectionInfo(
            server=configuration.host,
            ca_path=configuration.ssl_ca_cert,
            insecure=not configuration.verify_ssl,
            scheme=scheme.title() or None,
            token=token.strip() or None,
            certificate_path=configuration.cert_file,
            private_key_path=configuration.key_file,
            expiration=datetime.now(UTC) + _LOGIN_LIFETIME if token else None,
        )

    async def get(self, kind: str, namespace: str, name: str) -> Object | None:
        try:
            return await self._call("GET", _path(kind, namespace, name))
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise

    async def list(self, kind: str, namespace: str | None, selector: str) -> Object:
        return await self._call("GET", _path(kind, namespace), labelSelector=selector)

    async def create(self, body: Object, **query: str) -> Object:
        path = _path(body["kind"], body["metadata"]["namespace"])
        return await self._call("POST", path, body, fieldManager=MANAGER, **query)

    async def replace(self, body: Object) -> Object:
        return await self._call("PUT", _path_of(body), body, fieldManager=MANAGER)

    async def apply(self, body: Object) -> Object:
        content = "application/apply-patch+yaml"
        return await self._call("PATCH", _path_of(body), body, content, fieldManager=MANAGER, force="true")

    async def patch(self, live: Object, changes: Object, subresource: str = "") -> Object:
        body = changes | {"metadata": {"uid": live["metadata"]["uid"]}}  # never a successor of the same name
        content = "application/merge-patch+json"
        return await self._call("PATCH", _path_of(live) + subresource, body, content, fieldManager=MANAGER)

    async def delete(self, live: Object) -> None:
        options = {"preconditions": {"uid": live["metadata"]["uid"]}, "propagationPolicy": "Background"}
        await self._call("DELETE", _path_of(live), options)

    async def _call(
        self,
        method: str,
        path: str,
        body: Object | None = None,
        content: str = "application/json",
        **query: str,
    ) -> Object:
        api: Any = self._api
        _, url, headers, *_ = await api.param_serialize(
            method,
            path,
            query_params=list(query.items()),
            header_params={"Accept": "application/json", "Content-Type": content},
            auth_settings=["BearerToken"],
        )
        try:
            response = await api.call_api(method, url, headers, body, _request_timeout=_TIMEOUT_SECONDS)
            text = await response.read()
        except (aiohttp.ClientError, OSError) as error:
            raise ApiError(None, f"{method} {path}: {str(error) or 'no answer'}") from None
        try:
            answer: Object = json.loads(text)
        except ValueError:  # from a proxy in between
            raise ApiError(response.status, f"{method} {path}: {response.reason}") from None
        if response.status >= HTTPStatus.BAD_REQUEST:
            raise ApiError(response.status, answer.get("message", response.reason))
        return answer


def _path(kind: str, namespace: str | None, name: str | None = None) -> str:
    version, plural = RESOURCES[kind]
    scope = f"/namespaces/{namespace}" if namespace else ""
    item = f"/{quote(name, safe='')}" if name else ""
    return f"/{'apis' if '/' in version else 'api'}/{version}{scope}/{plural}{item}"


def _path_of(body: Object) -> str:
    return _path(body["kind"], body["metadata"]["namespace"], body["metadata"]["name"])
