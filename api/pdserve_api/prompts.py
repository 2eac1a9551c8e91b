"""Reads a file of prompts: single texts, chats, the requests of OpenAI's batch API, or ShareGPT."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from pdserve_api.errors import UserError
from pdserve_api.records import read_records

Json = dict[str, Any]

_EXAMPLE = '{"prompt": "Hello"} or {"messages": [{"role": "user", "content": "Hello"}]}'
_SHAREGPT_ROLES = {"human": "user", **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model"), "assistant")}
_ROLES = ("system", "developer", "user", "assistant", "tool", "function")


class Prompt(NamedTuple):
    """A chat up to the turn that the model is to answer."""

    messages: list[Json]
    tools: list[Json] | None = None
    source: str = "prompts"

    @classmethod
    def of(cls, text: str) -> "Prompt":
        return cls([{"role": "user", "content": text}])

    @property
    def text(self) -> str:
        return "\n".join(map(text_of, self.messages))

    @property
    def body(self) -> Json:
        """The prompt's fields in a chat request."""
        return {"messages": self.messages} | ({"tools": self.tools} if self.tools else {})


class _Line(msgspec.Struct):
    """One record of a prompts file. Only its first field that is set counts, and is checked."""

    prompt: Any = None
    messages: Any = None
    conversations: Any = None
    body: Any = None
    system: Any = None
    tools: Any = None
    source: Any = None


class _Part(msgspec.Struct):
    type: str
    text: str = ""


class _Message(msgspec.Struct):
    role: str
    content: str | list[_Part] | None = None
    tool_calls: list[Json] | None = None


def read_prompts(path: Path) -> Iterator[tuple[int, Prompt]]:
    """Yields each prompt after its line's number. A chat's last answer is left for the model to write."""
    for number, line in read_records(path, _Line, _EXAMPLE):
        try:
            prompt = _prompt(line)
        except (ValueError, msgspec.ValidationError) as error:
            raise UserError(f"{path}, line {number}, must be like {_EXAMPLE}: {error}") from None
        yield number, prompt if line.source is None else prompt._replace(source=str(line.source))


def text_of(message: Json) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content)


def _prompt(line: _Line) -> Prompt:
    if line.prompt is line.messages is line.conversations is None and line.body is not None:
        line = msgspec.convert(line.body, _Line)
    if isinstance(line.prompt, str):
        return Prompt.of(line.prompt)
    if (turns := line.prompt or line.messages or line.conversations) is None:
        raise ValueError("it has no prompt and no messages")
    messages = [_message(turn) for turn in msgspec.convert(turns, list[Json])]
    if line.system and not any(message["role"] == "system" for message in messages):
        messages.insert(0, _message({"role": "system", "content": line.system}))
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages:
        raise ValueError("it has no message for the model to answer")
    # Data sets often keep their tools as a JSON text.
    tools = msgspec.json.decode(line.tools) if line.tools and isinstance(line.tools, str) else line.tools
    return Prompt(messages, msgspec.convert(tools or [], list[Json]) or None)


def _message(turn: Json) -> Json:
    if "role" not in turn and isinstance(speaker := turn.get("from"), str):
        turn = {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": turn.get("value")}
    message = msgspec.convert(turn, _Message)
    if message.role not in _ROLES:
        raise ValueError(f"the role {message.role!r:.40} is none of {', '.join(_ROLES)}")
    if message.content is None and message.role != "assistant":
        raise ValueError(f"a {message.role} message has no content")
    return turn
