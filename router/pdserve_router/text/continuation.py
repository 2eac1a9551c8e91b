"""Renders a chat whose last message is left open, for the model to continue."""

import secrets
from collections.abc import Callable
from dataclasses import replace

from pdserve_router.errors import ApiError
from pdserve_router.text.chat import Chat
from pdserve_router.text.layout import Layout, Thinking

_PARAM = "continue_final_message"

Rendered = tuple[list[str], Layout]


def render_open(render: Callable[[Chat], Rendered], chat: Chat) -> Rendered:
    """Puts a tag at the message's end, and cuts the prompt there. So any format can do it."""
    *earlier, last = chat.turns
    if last.role != "assistant" or last.tool_calls:
        raise ApiError("only an assistant's message without tool calls can be continued", param=_PARAM)
    *parts, ending = last.parts or [""]
    tag = secrets.token_hex(16)
    segments, layout = render(
        replace(chat, turns=[*earlier, last._replace(parts=[*parts, f"{ending}{tag} "])])
    )
    if (at := next((at for at, each in enumerate(segments) if tag in each), None)) is None:
        raise ApiError("this model's chat format drops the message that is to be continued", param=_PARAM)
    before, _, after = segments[at].partition(tag)
    if not after.startswith(" "):  # the format trims messages
        before = before.rstrip()
    text, envelope = "".join(last.parts), layout.envelope
    is_open = layout.may_reason and text.rfind(envelope.think_start) > text.rfind(envelope.think_end)
    thinking: Thinking = "begun" if is_open else "off"
    return [*segments[:at], before], replace(layout, thinking=thinking)
