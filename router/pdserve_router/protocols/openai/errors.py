"""Renders an error in OpenAI's shape, as a document or as the end of a stream."""

import msgspec

from pdserve_router.errors import ApiError
from pdserve_router.protocols.openai.reply import DONE

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


def error_body(error: ApiError) -> dict[str, object]:
    kind = _TYPES.get(error.status, "server_error" if error.status >= 500 else "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def error_events(error: ApiError) -> bytes:
    return b"data: %b\n\n%b" % (msgspec.json.encode(error_body(error)), DONE)
