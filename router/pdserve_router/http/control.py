"""The routes that the kubelet and the operator call, on a cluster."""

import asyncio
from urllib.parse import urlsplit

import msgspec
from aiohttp import web

from pdserve_api.fleet_report import FLEET_PATH, LIVE_PATH, READY_PATH, TRAFFIC_PATH, FleetReport, Traffic
from pdserve_api.keys import Keys
from pdserve_api.link import require_secret
from pdserve_api.pin import pin_of
from pdserve_router.fleet.fleet import Fleet
from pdserve_router.fleet.links import Links
from pdserve_router.http.middleware import json_response
from pdserve_router.timeouts import Timeouts

_ALONE = "its two workers do not form a ready pair"
_STARTING = "it is still loading its adapters"


def control_app(fleet: Fleet, links: Links, timeouts: Timeouts, secret: Keys) -> web.Application:
    async def live(request: web.Request) -> web.Response:
        return web.Response()

    async def ready(request: web.Request) -> web.Response:
        """Unlike `/health`, it stays up while requests wait for a replacement worker, or for a wake-up."""
        is_ready = asyncio.get_running_loop().time() < fleet.last_served + timeouts.replacement
        return web.Response(status=200 if is_ready or fleet.revisions.traffic.asleep else 503)

    async def follow(request: web.Request) -> web.Response:
        require_secret(request, secret)
        try:
            fleet.revisions.follow(msgspec.json.decode(await request.read(), type=Traffic))
        except msgspec.DecodeError as error:
            raise web.HTTPBadRequest(text=str(error)) from None
        return web.Response()

    async def report(request: web.Request) -> web.Response:
        require_secret(request, secret)
        candidate, others = fleet.revisions.outcomes()
        everyone = fleet.workers.values()
        # The operator knows pods, so a paired pod's decode worker stands for both.
        halves = {each for each in everyone if each.partner_url and each.info.role == "prefill"}
        held_up = _held_up(fleet)
        workers = [
            each
            for each in everyone
            if each.state == "ready"
            and each not in halves
            and held_up.keys().isdisjoint((each.url, each.partner_url))
        ]
        problems = held_up | {address.url: problem for address, problem in links.problems.items()}
        distinct = list(dict.fromkeys(worker.info.compatibility for worker in workers))
        return json_response(
            FleetReport(
                can_serve=bool(fleet.ready_pairs()),
                compatibilities=distinct,
                ready={_host(each.url): distinct.index(each.info.compatibility) for each in workers},
                problems={_host(url): problem for url, problem in problems.items()},
                other_wire=[_host(address.url) for address in links.other_wire],
                pins={_host(each.url): pin_of(each.info) for each in workers if each.info.role != "prefill"},
                loads={_host(each.url): each.load for each in everyone if each.load and each not in halves},
                partner_loads={_host(each.url): each.load for each in halves if each.load},
                traffic=fleet.revisions.traffic,
                unproven=links.prober.unproven,
                candidate=candidate,
                others=others,
                adapters=fleet.adapters.reports(),
                held=fleet.revisions.held.total,
                idle_seconds=fleet.revisions.idle_seconds,
            )
        )

    app = web.Application()
    app.add_routes([web.get(LIVE_PATH, live), web.get(READY_PATH, ready), web.get(FLEET_PATH, report)])
    app.add_routes([web.put(TRAFFIC_PATH, follow)])
    return app


def _held_up(fleet: Fleet) -> dict[str, str]:
    """Says, by URL, why each ready worker that cannot serve yet cannot."""
    ready = [each for each in fleet.workers.values() if each.state == "ready"]
    paired = {worker for pair in fleet.pairs if pair.is_ready for worker in pair}
    alone = {each.url: _ALONE for each in ready if each.partner_url and each not in paired}
    return alone | {each.url: _STARTING for each in ready if fleet.adapters.is_starting(each)}


def _host(url: str) -> str:
    return urlsplit(url).hostname or url
