"""Decides who may call the router, and which tenant a caller is."""

import asyncio
import hashlib
import re

from aiohttp import hdrs, web

from pdserve_api.keys import SAVE_SECONDS, Keys, may_be_half_saved, offered_api_key, tenants_of
from pdserve_api.launch import API_KEY_VARIABLE
from pdserve_router.errors import ApiError
from pdserve_router.protocols.openapi import OPEN_ROUTES
from pdserve_router.tenants import Sender, Tenant

IS_LISTED_ORIGIN = web.RequestKey("is_listed_origin", bool)

_POLL_SECONDS = 0.02
_MAX_USER_CHARACTERS = 1024
# Names that no DNS server can point at this machine.
_LOCAL_HOST = r"(?:(?:[\w-]+\.)*localhost\.?|127(?:\.\d{1,3}){3}|0\.0\.0\.0|\[::1\])(?::\d+)?"
_LOCAL_HEADERS = {
    hdrs.HOST: re.compile(_LOCAL_HOST, re.IGNORECASE),
    hdrs.ORIGIN: re.compile(f"https?://{_LOCAL_HOST}", re.IGNORECASE),
}


async def identify(request: web.Request, route: str, keys: Keys | None) -> Tenant:
    """Returns the caller's tenant, whose id is empty where no key is needed. Raises if it may not call."""
    if keys is None:
        _refuse_web_pages(request)
        return Tenant()
    if route in OPEN_ROUTES:
        return Tenant()
    for _ in range(round(SAVE_SECONDS / _POLL_SECONDS)):
        if (key := offered_api_key(request.headers, keys)) is not None:
            return Tenant.of(key, tenants_of(keys)[key])
        if not may_be_half_saved(keys):
            break
        await asyncio.sleep(_POLL_SECONDS)
    raise ApiError("missing or wrong API key", status=401, code="invalid_api_key")


def sender_of(request: web.Request, tenant: Tenant, user: str) -> Sender:
    """A client can write any `user` or `X-Forwarded-For`, so they only divide its address's share."""
    claimed = request.headers.get(hdrs.X_FORWARDED_FOR, ""), user[:_MAX_USER_CHARACTERS]
    return Sender(
        tenant.id,
        tenant.settings.priority,
        _digest(request.remote or ""),
        _digest("\n".join(claimed)) if any(claimed) else "",
    )


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=8).hexdigest()


def _refuse_web_pages(request: web.Request) -> None:
    """Any page in the user's browser can send to the loopback address, and with DNS rebinding read too."""
    for name, local in _LOCAL_HEADERS.items():
        is_allowed = name == hdrs.ORIGIN and request.get(IS_LISTED_ORIGIN)
        if name in request.headers and not is_allowed and not local.fullmatch(request.headers[name]):
            raise ApiError(
                f"without an API key, the {name} header must name localhost; set {API_KEY_VARIABLE} "
                "to answer others",
                status=403,
                code="foreign_origin",
            )
    if request.method == hdrs.METH_POST and request.content_type == "text/plain":
        raise ApiError("send the body as application/json", status=415, code="unsupported_media_type")
