"""Defines what a protocol gives the HTTP layer: a parser for a request's body, and a reply's renderer."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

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
