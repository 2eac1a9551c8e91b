"""Finds out what a template leaves out of a chat, by rendering one of the same outline with tags for texts.

An outline has a letter for each turn: the first of its role, as a capital if the turn has no text. A `c`
follows for each call.
"""

import re
from collections.abc import Sequence

from pdserve_router.text.chat import Chat, Json, Tool, ToolCall, Turn, to_json

PROBE_PARAMETERS: Json = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "Any text."}},
    "required": ["key"],
}

_ROLES = {role[0]: role for role in ("system", "user", "assistant", "tool")}
_NAMES = {
    "s": "a system message",
    "u": "a user's message",
    "a": "an assistant's text",
    "t": "a tool's result",
    "c": "a tool call",
}
_REPEATS = re.compile(r"(.)\1{2,}")
_EXCHANGE = re.compile("[aA]?[^aA]*")
_WHOLE_EXCHANGES = 8
_TAG = re.compile(r"7309\d{8}")  # digits, which no filter changes


def outline_of(turns: Sequence[Turn]) -> str:
    """Leaves out repeats, so that a long conversation has a short outline that seldom changes."""
    letters = (
        (turn.role[0] if turn.has_text else turn.role[0].upper()) + "c" * len(turn.tool_calls)
        for turn in turns
    )
    exchanges = _EXCHANGE.findall(_REPEATS.sub(r"\1\1", "".join(letters).replace("T", "t")))
    return "".join([*dict.fromkeys(exchanges[:-_WHOLE_EXCHANGES]), *exchanges[-_WHOLE_EXCHANGES:]])


class TaggedChat:
    """A chat in which each text, call and tool is a tag of its own."""

    def __init__(self, outline: str, *, has_tools: bool) -> None:
        self._names: dict[str, str] = {}
        turns, unanswered = list[Turn](), list[ToolCall]()
        for letter in outline:
            parts = [self._tag(_NAMES[letter])] if letter.islower() else [""]
            if letter == "c":
                unanswered.append(ToolCall(f"probe{len(self._names)}", "probe", to_json({"key": parts[0]})))
                turns[-1] = turns[-1]._replace(tool_calls=[*unanswered])
            elif letter == "t":
                call = unanswered.pop(0)
                turns.append(Turn("tool", parts, call.name, tool_call_id=call.id))
            else:
                turns.append(Turn(_ROLES[letter.lower()], parts))
                unanswered = []
        function = {"description": "Probes it.", "parameters": PROBE_PARAMETERS}
        tools = [Tool({"name": self._tag("the tools")} | function)] if has_tools else []
        self.chat = Chat(turns, tools=tools)

    def left_out(self, prompt: str) -> str | None:
        """Names the first thing that the prompt lacks."""
        shown = set(_TAG.findall(prompt))
        return next((name for tag, name in self._names.items() if tag not in shown), None)

    def _tag(self, name: str) -> str:
        self._names[tag := f"7309{len(self._names):08}"] = name
        return tag
