"""The routes that describe the deployment."""

import time

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from pdserve_api.launch import RouterLaunch, WorkerAddress
from pdserve_api.pin import pin_of
from pdserve_router.fleet.fleet import Fleet
from pdserve_router.fleet.links import Links
from pdserve_router.generation.admission import no_workers_error
from pdserve_router.http.gate import Gate
from pdserve_router.http.middleware import json_response
from pdserve_router.protocols.openapi import openapi_document
from pdserve_router.scrape import Scraper


class StatusRoutes:
    """Serves health, metrics, the lists of models and workers, and the OpenAPI document."""

    def __init__(
        self, launch: RouterLaunch, fleet: Fleet, links: Links, gate: Gate, scraper: Scraper
    ) -> None:
        self._launch = launch
        self._fleet = fleet
        self._links = links
        self._gate = gate
        self._scraper = scraper
        self._created = int(time.time())

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/health", self._health),
            web.get("/metrics", self._scrape),
            web.get("/openapi.json", self._openapi),
            web.get("/workers", self._workers),
            web.get("/v1/models", self._models),
            web.get("/v1/models/{name:.+}", self._model),
        ]

    async def _health(self, request: web.Request) -> web.Response:
        self._gate.refuse_if_draining()
        if self._fleet.ready_pairs():
            return json_response({"status": "ok"})
        if self._fleet.revisions.traffic.asleep:  # a load balancer must still send the request that wakes it
            return json_response({"status": "asleep"})
        raise no_workers_error()

    async def _scrape(self, request: web.Request) -> web.Response:
        body = await self._scraper.scrape()
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _workers(self, request: web.Request) -> web.Response:
        return json_response([self._describe(address) for address in self._links.addresses])

    async def _models(self, request: web.Request) -> web.Response:
        return json_response({"object": "list", "data": list(map(self._card, self._names()))})

    async def _model(self, request: web.Request) -> web.Response:
        if (name := request.match_info["name"]) not in self._names():
            raise self._fleet.names.not_found(name, self._fleet.served_adapters())
        return json_response(self._card(name))

    async def _openapi(self, request: web.Request) -> web.Response:
        return json_response(openapi_document(self._fleet.names.listed()[0]))

    def _names(self) -> list[str]:
        return list(dict.fromkeys(self._fleet.names.listed() + self._fleet.served_adapters()))

    def _card(self, name: str) -> dict[str, object]:
        names, pairs = self._fleet.names, self._fleet.pairs_named(name)
        parent = {"parent": names.of(pairs[0].decode) if pairs else names.wanted}
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "pdserve",
            "max_model_len": min((pair.max_length for pair in pairs), default=None),
        } | (parent if name in self._fleet.adapters.names else {})

    def _describe(self, address: WorkerAddress) -> dict[str, object]:
        entry: dict[str, object] = {"role": address.role, "url": address.url}
        if (worker := self._fleet.workers.get(address.url)) is None:
            return entry | {"state": "unavailable", "detail": self._links.problems.get(address, "connecting")}
        local = {"pid": worker.info.pid, "pin": pin_of(worker.info), "cache_tokens": worker.info.pool_tokens}
        linked = {"role": worker.info.role, "state": worker.state}
        revision = {"revision": worker.info.revision} if worker.info.revision else {}
        if adapters := self._fleet.adapters.describe(worker):
            entry["adapters"] = adapters
        return entry | linked | revision | (local if self._launch.local else {})
