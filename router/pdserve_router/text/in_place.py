"""Keeps what an agent adds to a conversation where it was added, so that the prompt only ever grows.

A system message or a tool that moved to the prompt's start would void the cached prefix at every turn.
"""

from dataclasses import replace

from pdserve_router.errors import ApiError
from pdserve_router.text.chat import Chat, Escape, Turn
from pdserve_router.text.layout import ChatFormat, Layout

_PROBE = [
    Turn(role, [f"probe {number}"])
    for number, role in enumerate(["system", "user", "system", "assistant", "system", "user", "system"])
]


def keeps_system_in_place(chat_format: ChatFormat) -> bool:
    """False if the format refuses a later system message, drops it or moves it."""
    try:
        prompt = "".join(chat_format.render(Chat(_PROBE), str)[0])
    except ApiError:
        return False
    places = [prompt.find(turn.parts[0]) for turn in _PROBE]
    return min(places) >= 0 and places == sorted(places)


def render_in_place(
    chat_format: ChatFormat, chat: Chat, escape: Escape, *, keeps_system: bool
) -> tuple[list[str], Layout]:
    """Renders the chat without its deferred tools, which can still be called."""
    declared = [tool for tool in chat.tools if not tool.is_deferred or tool.name == chat.named_tool]
    turns = _as_user_turns(chat.turns) if chat.system_in_place and not keeps_system else chat.turns
    segments, layout = chat_format.render(replace(chat, turns=turns, tools=declared or chat.tools), escape)
    return segments, replace(layout, tools=chat.callable_tools) if layout.tools else layout


def _as_user_turns(turns: list[Turn]) -> list[Turn]:
    """Later system messages become the user's. Neighbours join, since roles may have to alternate."""
    joined = [turn._replace(parts=[*turn.parts]) for turn in turns[:1]]
    for turn in turns[1:]:
        if turn.role not in ("system", "user"):
            joined.append(turn)
            continue
        if joined[-1].role != "user":
            joined.append(Turn("user", []))
        joined[-1].parts.extend(turn.parts)
    return joined
