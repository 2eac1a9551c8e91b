"""Custom tools, which take free text. Models know only functions, so each is a function of one string."""

import re

import msgspec

from pdserve_router.text.chat import Json, Tool, ToolCall, json_object, to_json

_KEY = "input"
_HEAD = re.compile(rf'\s*{{\s*"{_KEY}"\s*:\s*"')
_MAX_HEAD_CHARACTERS = 64
_UNTIL_QUOTE = re.compile(r'(?:[^"\\]|\\.)*+', re.DOTALL)
_HEX, _HIGH = "[0-9a-fA-F]", "u[dD][89abAB][0-9a-fA-F]{2}"
_ESCAPE = re.compile(
    rf"(?P<unfinished>\\(?:u{_HEX}{{0,3}}|{_HIGH}(?:\\u{_HEX}{{0,3}})?)\Z)"
    rf"|\\{_HIGH}\\u[dD][c-fC-F]{_HEX}{{2}}|\\u{_HEX}{{4}}|\\.",
    re.DOTALL,
)


def custom_tool(name: str, description: str | None, syntax: str | None, definition: str | None) -> Tool:
    """A regular expression is enforced. A Lark grammar is only shown, since the text is inside a call."""
    text: Json = {"type": "string", "description": "The tool's whole input, as plain text."}
    if syntax == "regex":
        text["pattern"] = f"^(?:{definition})$"
    elif syntax == "lark":
        text["description"] += f" It must follow this Lark grammar:\n{definition}"
    parameters = {"type": "object", "properties": {_KEY: text}, "required": [_KEY]}
    function = {"name": name, "description": description or "", "parameters": parameters}
    return Tool(function | {"strict": True} if syntax == "regex" else function, is_custom=True)


def custom_call(call_id: str, name: str, text: str) -> ToolCall:
    return ToolCall(call_id, name, to_json({_KEY: text}))


class CustomInput:
    """Takes a custom tool's text out of its call's arguments, as they arrive."""

    def __init__(self) -> None:
        self._held = ""
        self._is_open = self._is_closed = False

    def push(self, arguments: str) -> str:
        """Returns the text that has become certain."""
        if self._is_closed:
            return ""
        self._held += arguments
        if not self._is_open:
            if not (head := _HEAD.match(self._held, 0, _MAX_HEAD_CHARACTERS)):
                return ""
            self._held, self._is_open = self._held[head.end() :], True
        body = _UNTIL_QUOTE.match(self._held)
        assert body is not None
        self._held = self._held[body.end() :]
        self._is_closed = self._held.startswith('"')
        return _ESCAPE.sub(self._unescape, body[0])

    def release(self) -> str:
        """Returns what a model wrote in another form: its only string, or else the arguments as they are."""
        if self._is_open:
            return ""
        values = list((json_object(self._held) or {}).values())
        return values[0] if len(values) == 1 and isinstance(values[0], str) else self._held

    def _unescape(self, escape: re.Match[str]) -> str:
        if escape["unfinished"] and not self._is_closed:
            self._held = escape[0] + self._held
            return ""
        try:
            return msgspec.json.decode(f'"{escape[0]}"', type=str)
        except msgspec.DecodeError:
            return escape[0]
