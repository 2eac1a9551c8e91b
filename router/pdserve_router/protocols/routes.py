"""Says which protocol each route speaks."""

from collections.abc import Mapping

from pdserve_router.protocols.anthropic import errors as anthropic_errors
from pdserve_router.protocols.anthropic.parse import parse_messages
from pdserve_router.protocols.interface import ErrorShape, Parser
from pdserve_router.protocols.openai import errors as openai_errors
from pdserve_router.protocols.openai.parse import parse_chat, parse_text
from pdserve_router.protocols.responses import errors as responses_errors
from pdserve_router.protocols.responses.parse import parse_response

PARSERS: dict[str, Parser] = {
    "/v1/chat/completions": parse_chat,
    "/v1/completions": parse_text,
    "/v1/responses": parse_response,
    "/v1/messages": parse_messages,
}

_OPENAI = ErrorShape(
    lambda error, _: openai_errors.error_body(error), lambda error, _: openai_errors.error_events(error)
)
_RESPONSES = ErrorShape(lambda error, _: responses_errors.error_body(error), responses_errors.error_events)
_ANTHROPIC = ErrorShape(anthropic_errors.error_body, lambda error, _: anthropic_errors.error_events(error))


def error_shape(path: str, headers: Mapping[str, str]) -> ErrorShape:
    """On a route that generates nothing, or does not exist, Anthropic's clients are known by their header."""
    if path.startswith("/v1/messages") or (path not in PARSERS and "anthropic-version" in headers):
        return _ANTHROPIC
    return _RESPONSES if path == "/v1/responses" else _OPENAI
