"""Decides who may call the router, and which tenant a caller is."""

import asyncio
import hashlib
import re

from aiohttp import hdrs, web

from pdserve_api.keys import SAVE_SECONDS, Keys, may_be_half_saved, offered_api_key
from pdserve_api.launch import API_KEY_VARIABLE
from pdserve_router.errors import ApiError
from pdserve_router.protocols.openai.openapi import OPEN_ROUTES

_POLL_SECONDS = 0.02
# Names that no DNS server can point at this machine.
_LOCAL_HOST = r"(?:(?:[\w-]+\.)*localhost\.?|127(?:\.\d{1,3}){3}|0\.0\.0\.0|\[::1\])(?::\d+)?"
_LOCAL_HEADERS = {
    hdrs.HOST: re.compile(_LOCAL_HOST, re.IGNORECASE),
    hdrs.ORIGIN: re.compile(f"https?://{_LOCAL_HOST}", re.IGNORECASE),
}


async def identify(request: web.Request, route: str, keys: Keys | None) -> str:
    """Returns the caller's tenant, which is empty where no key is needed. Raises if it may not call."""
    if keys is None:
        _refuse_web_pages(request)
        return ""
    if route in OPEN_ROUTES:
        return ""
    for _ in range(round(SAVE_SECONDS / _POLL_SECONDS)):
        if (key := offered_api_key(request.headers, keys)) is not None:
            return hashlib.sha256(f"pdserve tenant:{key}".encode()).hexdigest()[:32]
        if not may_be_half_saved(keys):
            break
        await asyncio.sleep(_POLL_SECONDS)
    raise ApiError("missing or wrong API key", status=401, code="invalid_api_key")


def _refuse_web_pages(request: web.Request) -> None:
    """Any page in the user's browser can send to the loopback address, and with DNS rebinding read too."""
    for name, local in _LOCAL_HEADERS.items():
        if name in request.headers and not local.fullmatch(request.headers[name]):
            raise ApiError(
                f"without an API key, the {name} header must name localhost; set {API_KEY_VARIABLE} "
                "to answer others",
                status=403,
                code="foreign_origin",
            )
    if request.method == hdrs.METH_POST and request.content_type == "text/plain":
        raise ApiError("send the body as application/json", status=415, code="unsupported_media_type")
