"""Renders an error with this API's names for fields, as a document or as the end of a stream."""

from pdserve_router.errors import ApiError
from pdserve_router.protocols.blocks import event
from pdserve_router.protocols.interface import Renderer, renamed
from pdserve_router.protocols.openai import errors as openai_errors
from pdserve_router.protocols.responses.reply import ResponseReply

_FIELDS = {"messages": "input", "response_format": "text.format", "reasoning_effort": "reasoning.effort"}
_CODES = {429: "rate_limit_exceeded", 400: "invalid_prompt"}  # a failed response has only a few
_OVERFLOW = "context_length_exceeded"  # Codex looks for it


def error_body(error: ApiError) -> dict[str, object]:
    return openai_errors.error_body(renamed(error, _FIELDS))


def error_events(error: ApiError, renderer: Renderer | None) -> bytes:
    """The SDKs raise at the first event, and Codex reads only the second."""
    error = renamed(error, _FIELDS)
    fields = {"code": error.code, "message": str(error), "param": error.param} | error_body(error)
    code = _OVERFLOW if error.code == _OVERFLOW else _CODES.get(error.status, "server_error")
    failure: dict[str, object] = {"code": code, "message": str(error)}
    if isinstance(renderer, ResponseReply):
        begun = b"" if renderer.has_begun else renderer.begun()
        return begun + renderer.event("error", fields) + renderer.failed(failure)
    response = {"object": "response", "status": "failed", "error": failure}
    return event("error", {"sequence_number": 0} | fields) + event(
        "response.failed", {"sequence_number": 1, "response": response}
    )
