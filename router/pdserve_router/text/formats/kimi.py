"""The chat format of Kimi K3, which its publisher defines in code and not by a template."""

import json

from pdserve_router.errors import ApiError
from pdserve_router.text.calls import tagged
from pdserve_router.text.chat import (
    EFFORT_LEVELS,
    Chat,
    Escape,
    ToolCall,
    Turn,
    json_object,
    to_json,
)
from pdserve_router.text.layout import Envelope, Layout
from pdserve_router.text.schemas import type_of

_CALLS = tagged.KimiK3()
_ENVELOPE = Envelope(
    think_start="<|open|>think<|sep|>",
    think_end="<|close|>think<|sep|>",
    text_start="<|open|>response<|sep|>",
    text_end="<|close|>response<|sep|>",
    reply_end="<|close|>message<|sep|>",
)

# The model was trained on these very words.
_TOOLS = "# Tools\nHere are the available tools, described in JSONSchema.\n\n```json\n{}\n```"
_EFFORT = (
    "`thinking_effort` guides on how much to think in your thinking channel (not including the response "
    "channel), supported values include `low`, `medium`, `high`, and `max`.\n"
    "Now the system is invoked with `thinking_effort={}`."
)
_CHOICE = "The system is invoked with `tool_choice={}`.\nYou MUST {} in the next message."
_DEMANDS = {"required": "call tools", "none": "NOT call any tools"}
_JSON = (
    "The system is invoked with `response_format={}`.\n"
    "Your response must be raw JSON data without markdown code blocks (```json) or any additional formatting."
)
_SCHEMA = "\nThe JSON data must match the following schema:\n```json\n{}\n```"


class KimiK3:
    """Renders a chat as Kimi K3's prompt."""

    def render(self, chat: Chat, escape: Escape) -> tuple[list[str], Layout]:
        prompt, effort, thinks = _Prompt(escape), _effort(chat), chat.thinking is not False
        if chat.tools:
            prompt.notice("tool-declare", _TOOLS.format(_sorted([tool.declaration for tool in chat.tools])))
        if thinks:
            prompt.notice("thinking-effort", _EFFORT.format(effort))
        results = 0
        for turn in chat.turns:
            results = results + 1 if turn.role == "tool" else 0
            prompt.message(turn, results, thinks=thinks)
        if chat.tools and chat.tool_choice in _DEMANDS:
            prompt.notice("tool-choice", _CHOICE.format(chat.tool_choice, _DEMANDS[chat.tool_choice]))
        if chat.json_format:
            schema = chat.json_format.schema
            demand = _JSON.format("json_object" if schema is None else "json_schema")
            prompt.notice(
                "response-format", demand + ("" if schema is None else _SCHEMA.format(_sorted(schema)))
            )
        prompt.open("message", role="assistant")
        prompt.open("think" if thinks else "response")
        return prompt.segments, Layout.of(chat, "begun" if thinks else "off", _CALLS, _ENVELOPE)


class _Prompt:
    """Builds a prompt as a list of segments.

    The publisher tokenises each name, attribute and text by itself, so each is a segment.
    """

    def __init__(self, escape: Escape) -> None:
        self.segments: list[str] = []
        self._escape = escape

    def notice(self, kind: str, text: str) -> None:
        self._element("message", [text], role="system", type=kind)
        self.segments.append("<|end_of_msg|>")

    def message(self, turn: Turn, result: int, *, thinks: bool) -> None:
        named = {"name": turn.name} if turn.name else {}
        if turn.role == "tool":
            self._element("message", turn.parts, role="tool", tool=turn.name, index=str(result))
        elif turn.role != "assistant":
            self._element("message", turn.parts, role=turn.role, **named)
        else:
            self.open("message", role="assistant", **named)
            if thinks:
                self._element("think", [turn.reasoning] if turn.reasoning.strip() else [])
            self._element("response", turn.parts)
            if turn.tool_calls:
                self.open("tools")
                for index, call in enumerate(turn.tool_calls, start=1):
                    self._call(call, index)
                self._close("tools")
            self._close("message")
        self.segments.append("<|end_of_msg|>")

    def open(self, tag: str, **attributes: str) -> None:
        self.segments.append(f"<|open|>{tag}")
        for key, value in attributes.items():
            self.segments += [f" {key}", '="', self._escape(tagged.attribute(value)), '"']
        self.segments.append("<|sep|>")

    def _close(self, tag: str) -> None:
        self.segments.append(f"<|close|>{tag}<|sep|>")

    def _element(self, tag: str, texts: list[str], **attributes: str) -> None:
        self.open(tag, **attributes)
        self.segments += map(self._escape, texts)
        self._close(tag)

    def _call(self, call: ToolCall, index: int) -> None:
        self.open("call", tool=call.name, index=str(index))
        values = json_object(call.arguments)
        if values is None and call.arguments.strip():
            self._element("json", [call.arguments], type="object")
        for key, value in (values or {}).items():
            text = value if isinstance(value, str) else to_json(value)
            self._element("argument", [text], key=key, type=type_of(value))
        self._close("call")


def _sorted(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), sort_keys=True)


def _effort(chat: Chat) -> str:
    effort = chat.options.get("thinking_effort", chat.effort or "max")
    if not isinstance(effort, str) or effort not in EFFORT_LEVELS:
        names = ", ".join(EFFORT_LEVELS)
        raise ApiError(
            f"this model takes a reasoning effort by name only: {names}", param="chat_template_kwargs"
        )
    return EFFORT_LEVELS[effort]
