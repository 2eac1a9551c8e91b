"""Lets web pages of the listed origins call the router from a browser."""

import re
from collections.abc import Collection

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler, Middleware

from pdserve_router.http.access import IS_LISTED_ORIGIN
from pdserve_router.http.connections import Connection

_HEADER_NAME = re.compile(r"[\w-]+", re.ASCII)
_PREFLIGHT = {hdrs.ACCESS_CONTROL_ALLOW_METHODS: "GET, POST", hdrs.ACCESS_CONTROL_MAX_AGE: "600"}


def allow_origins(app: web.Application, origins: Collection[str]) -> None:
    """A preflight carries no key, so it is answered first. Cookies are never allowed, and never needed."""
    if origins:
        app.middlewares.insert(0, _middleware(frozenset(origins)))
        app.on_response_prepare.append(_add_headers)


def _middleware(origins: frozenset[str]) -> Middleware:
    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        is_listed = request[IS_LISTED_ORIGIN] = request.headers.get(hdrs.ORIGIN) in origins
        if not (is_listed and request.method == hdrs.METH_OPTIONS):
            return await handler(request)
        connection = Connection.of(request)
        connection.begin_request(request)
        connection.end_request(had_key=False)
        wanted = request.headers.get(hdrs.ACCESS_CONTROL_REQUEST_HEADERS, "")
        names = ", ".join(_HEADER_NAME.findall(wanted))
        return web.Response(status=204, headers=_PREFLIGHT | {hdrs.ACCESS_CONTROL_ALLOW_HEADERS: names})

    return middleware


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.add(hdrs.VARY, hdrs.ORIGIN)
    if request.get(IS_LISTED_ORIGIN):
        response.headers[hdrs.ACCESS_CONTROL_ALLOW_ORIGIN] = request.headers[hdrs.ORIGIN]
        response.headers[hdrs.ACCESS_CONTROL_EXPOSE_HEADERS] = "*"
