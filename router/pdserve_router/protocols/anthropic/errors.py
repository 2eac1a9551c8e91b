"""Renders an error in Anthropic's shape, as a document or as the end of a stream."""

from pdserve_router.errors import ApiError, ContextOverflowError
from pdserve_router.protocols.blocks import event
from pdserve_router.protocols.interface import renamed

_FIELDS = {"response_format": "output_config.format", "reasoning_effort": "output_config.effort"}
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def error_body(error: ApiError, request_id: str) -> dict[str, object]:
    return {"type": "error", "error": _error(error), "request_id": request_id}


def error_events(error: ApiError) -> bytes:
    return event("error", {"error": _error(error)})


def _error(error: ApiError) -> dict[str, str]:
    kind = _TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    return {"type": kind, "message": _message(error)}


def _message(error: ApiError) -> str:
    """Claude Code knows an overflow by Anthropic's words, and then compacts the conversation."""
    if not isinstance(error, ContextOverflowError):
        return str(renamed(error, _FIELDS))
    longest = error.max_length - 1  # the reply needs a token
    if error.tokens is not None and error.tokens > longest:
        return f"prompt is too long: {error.tokens} tokens > {longest} maximum"
    return f"prompt is too long for a context of {error.max_length} tokens: {error.detail}"
