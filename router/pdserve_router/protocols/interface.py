"""Defines what a protocol gives the HTTP layer: a parser, a renderer and the shape of its errors."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from pdserve_router.errors import ApiError
from pdserve_router.fleet.statistics import Statistics
from pdserve_router.generation.call import Call
from pdserve_router.generation.job import Job, Update


class Renderer(Protocol):
    """Turns one job's updates into the bytes of its reply.

    Its methods may run in any thread, one at a time.
    """

    def cost(self, updates: list[Update]) -> int:
        """Estimates how many tokens and logprobs it takes to render them. Many are rendered in a thread."""

    def document(self, updates: list[Update]) -> bytes:
        """Renders all of the job's updates as one JSON document."""

    def events(self, updates: list[Update]) -> bytes:
        """Renders the next updates as server-sent events, or as nothing if they hold no news."""

    def closing_events(self) -> bytes:
        """Renders what ends a stream, after its last update."""


class Parsed(NamedTuple):
    """A parsed request: what to generate, and how to render the reply."""

    call: Call
    id_prefix: str  # of the reply's id
    # Takes the served name and each choice's statistics. Each job of a call gets its own.
    renderer: Callable[[Job, str, list[Statistics]], Renderer]


Parser = Callable[[bytes], Parsed]  # raises `ApiError`


class ErrorShape(NamedTuple):
    """How a protocol words an error, whichever part of the router raised it."""

    body: Callable[[ApiError, str], dict[str, object]]  # also takes the request's id
    events: Callable[[ApiError, Renderer | None], bytes]  # that end a stream; also takes its renderer


def renamed(error: ApiError, fields: Mapping[str, str]) -> ApiError:
    """Returns the error with a protocol's own names for the fields of a chat completion."""
    message = str(error)
    for theirs, ours in fields.items():
        message = message.replace(f"`{theirs}`", f"`{ours}`")
    param = error.param if error.code == "unknown_parameter" else fields.get(error.param or "", error.param)
    return ApiError(message, status=error.status, param=param, code=error.code)
