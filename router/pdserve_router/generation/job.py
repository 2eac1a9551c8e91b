"""Defines a call that is bound to a model, and the updates that its choices produce."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from pdserve_api.adapter_source import AdapterSource
from pdserve_api.wire import Logprobs, Request
from pdserve_router.fleet.context import EncodedContext
from pdserve_router.generation.call import Call
from pdserve_router.text.codec import Codec
from pdserve_router.text.detokenizer import Delta
from pdserve_router.text.layout import Layout


@dataclass(frozen=True)
class Job:
    """A `Call` that is tokenised for one model, and ready to be sent to its workers."""

    id: str
    call: Call
    codec: Codec
    requests: list[Request]  # one for each choice
    layout: Layout | None  # of a chat's reply
    served_name: str  # of the weights that answer
    adapter: AdapterSource | None = None
    images: dict[bytes, bytes] = field(default_factory=dict)  # files, by digest

    @cached_property
    def contexts(self) -> list[EncodedContext]:
        """One for each prompt."""
        return list(map(EncodedContext, self.requests[:: self.call.n]))


class PromptInfo(NamedTuple):
    """What became known about a choice's prompt with its first token."""

    cached_tokens: int
    prompt_logprobs: list[Logprobs]  # empty unless they were asked for


class Update(NamedTuple):
    """The next part of one choice's reply."""

    choice: int
    delta: Delta
    prompt_info: PromptInfo | None  # in the choice's first update only
