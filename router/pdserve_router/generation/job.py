"""A call that is bound to a model, and the progress of its choices."""

from dataclasses import dataclass
from typing import NamedTuple

from pdserve_api.wire import Logprobs, Request
from pdserve_router.protocols.openai.parse import Call
from pdserve_router.text.codec import Codec
from pdserve_router.text.detokenizer import Piece
from pdserve_router.text.layout import Layout


@dataclass(frozen=True)
class Job:
    id: str
    call: Call
    codec: Codec
    records: list[Request]  # one for each choice
    layout: Layout | None  # of a chat's reply


class Opening(NamedTuple):
    """What became known about a choice's prompt with its first token."""

    cached_tokens: int
    prompt_logprobs: list[Logprobs]  # empty unless they were asked for


class Update(NamedTuple):
    choice: int
    piece: Piece
    opening: Opening | None  # in the choice's first update only
