"""Writes a large reply in slices, so that its request lasts, and counts, until the client has taken it."""

from aiohttp import web

SLICE_BYTES = 64 << 10


async def send_json(request: web.Request, body: bytes) -> web.StreamResponse:
    if len(body) <= SLICE_BYTES:
        return web.Response(body=body, content_type="application/json")
    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    response.content_length = len(body)
    await response.prepare(request)
    await write_slices(request, response, body)
    return response


async def write_slices(request: web.Request, response: web.StreamResponse, data: bytes) -> None:
    """If it is cut short, it resets the connection, since no error could follow half a reply."""
    try:
        for start in range(0, len(data), SLICE_BYTES):
            await response.write(data[start : start + SLICE_BYTES])
    except BaseException:
        if request.transport is not None:
            request.transport.abort()
        raise
