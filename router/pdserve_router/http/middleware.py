"""Wraps every route: checks the API key, renders errors, and counts and logs the request."""

import asyncio
import logging
import traceback

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from pdserve_api.keys import Keys
from pdserve_router.errors import ApiError
from pdserve_router.http.access import identify
from pdserve_router.http.connections import Connection
from pdserve_router.protocols.interface import Renderer
from pdserve_router.protocols.routes import error_shape
from pdserve_router.reports import Reports
from pdserve_router.request_log import ID_HEADER, RequestLog
from pdserve_router.tenant_limits import OverLimitError
from pdserve_router.tenants import Tenant

# The response whose headers have gone out. From then on, an error can only be an event in the stream.
STREAM = web.RequestKey("stream", web.StreamResponse)
LOG = web.RequestKey("log", RequestLog)
TENANT = web.RequestKey("tenant", Tenant)
RENDERER = web.RequestKey[Renderer]("renderer")
HEAD_BYTES = web.RequestKey("head_bytes", int)

REVISION_HEADER = "Pdserve-Revision"

_CLIENT_LEFT = 499  # nginx's name for it; only the metrics and the log see this status
_RETRY = {"Retry-After": "1"}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: _RETRY, 503: _RETRY}

logger = logging.getLogger(__name__)


def json_response(value: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), status=status, content_type="application/json")


def request_middleware(api_key: Keys | None, reports: Reports) -> Middleware:
    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        resource = request.match_info.route.resource
        route = "other" if resource is None else resource.canonical
        log = request[LOG] = RequestLog(route, request.headers)
        status, error, connection = _CLIENT_LEFT, None, None
        try:
            connection = Connection.of(request)
            request[HEAD_BYTES] = connection.begin_request(request)
            request[TENANT] = log.tenant = await identify(request, route, api_key)
            response = await handler(request)
            status = response.status
            return response
        except ConnectionError:
            raise asyncio.CancelledError from None  # a write noticed the disconnect before aiohttp did
        except Exception as cause:
            error = _as_api_error(request, route, cause)
            _free_locals(cause)
            status = error.status
            return await _report(request, error)
        finally:
            request.pop(RENDERER, None)  # it holds the job, and the request may outlive its account
            if connection is not None:
                connection.end_request(had_key=bool(log.tenant and log.tenant.id))
            reports.finish(log, status, error, is_poll=request.method != "POST")

    return middleware


async def add_request_id(request: web.Request, response: web.StreamResponse) -> None:
    if LOG in request:
        response.headers[ID_HEADER] = request[LOG].request_id
        if "anthropic-version" in request.headers:
            response.headers["Request-Id"] = request[LOG].request_id
        if revision := request[LOG].revision:
            response.headers[REVISION_HEADER] = revision


def _as_api_error(request: web.Request, route: str, cause: Exception) -> ApiError:
    if isinstance(cause, ApiError):
        return cause
    if isinstance(cause, web.HTTPNotFound):
        routes = ", ".join(sorted({each.canonical for each in request.app.router.resources()}))
        return ApiError(f"Not Found: {request.path[:64]!r} is not one of the routes {routes}", status=404)
    if isinstance(cause, web.HTTPException):
        return ApiError(f"{cause.reason}: {request.method} {request.path!r}", status=cause.status)
    logger.error("a request to %s failed", route, exc_info=cause)
    return ApiError("internal error; the router's log has the cause", status=500)


def _free_locals(error: BaseException | None) -> None:
    """Its frames hold the request's body and reply, often in a cycle, and these no longer count."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error.__traceback__, error = None, error.__context__


async def _report(request: web.Request, error: ApiError) -> web.StreamResponse:
    shape = error_shape(request.path, request.headers)
    if STREAM in request:
        stream = request[STREAM]
        try:
            await stream.write_eof(shape.events(error, request.get(RENDERER)))
        except ConnectionError:
            raise asyncio.CancelledError from None
        return stream
    response = json_response(shape.body(error, request[LOG].request_id), error.status)
    response.headers.update(_ERROR_HEADERS.get(error.status, {}))
    if isinstance(error, OverLimitError):
        response.headers["Retry-After"] = str(error.retry_after)
    if isinstance(refusal := request.match_info.http_exception, web.HTTPMethodNotAllowed):
        response.headers["Allow"] = refusal.headers["Allow"]
    return response
