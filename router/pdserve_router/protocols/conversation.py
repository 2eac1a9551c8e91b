"""Builds a chat's turns from the flat lists of items or blocks that agents send."""

from typing import NamedTuple

from pdserve_router.errors import ApiError
from pdserve_router.text.chat import Image, Tool, ToolCall, Turn, to_json

_VERBOSITY = {
    "low": "Keep your replies brief: give only what was asked for.",
    "high": "Make your replies thorough: give details, reasons and examples.",
}


class _Draft(NamedTuple):
    """A turn that can still grow."""

    role: str
    parts: list[str]
    thoughts: list[str]
    calls: list[ToolCall]
    results: list[Turn]


class Conversation:
    """Joins neighbouring parts of one role into a turn, and puts each result behind its call's turn."""

    def __init__(self, field: str) -> None:
        self._field = field  # of the request
        self._drafts: list[_Draft] = []
        self._asking: dict[str, _Draft] = {}  # by the ids of their calls

    def add_text(self, role: str, text: str) -> None:
        if text or role != "system":
            self._draft(role).parts.append(text)

    def add_reasoning(self, text: str) -> None:
        if text:
            self._draft("assistant").thoughts.append(text)

    def add_call(self, call: ToolCall) -> None:
        draft = self._asking[call.id] = self._draft("assistant")
        draft.calls.append(call)

    def add_result(self, call_id: str, parts: list[str]) -> None:
        if (draft := self._asking.get(call_id)) is None or len(draft.results) == len(draft.calls):
            raise ApiError(
                f"a tool's result answers no earlier call that is still open: {call_id[:64]!r}",
                param=self._field,
            )
        draft.results.append(Turn("tool", parts or [""], tool_call_id=call_id))

    def turns(self) -> list[Turn]:
        if not self._drafts:
            raise ApiError(f"`{self._field}` holds no message", param=self._field)
        turns = []
        for role, parts, thoughts, calls, results in self._drafts:
            turns += [Turn(role, parts or ([] if calls else [""]), "", "\n".join(thoughts), calls), *results]
        return turns

    def _draft(self, role: str) -> _Draft:
        if not self._drafts or self._drafts[-1].role != role or self._drafts[-1].results:
            self._drafts.append(_Draft(role, [], [], [], []))
        return self._drafts[-1]


def image_part(url: str | None, name: str) -> Image:
    if not url:
        raise ApiError(f"`{name}` is an image without data or a URL; this server stores no files", param=name)
    return Image(url, name)


def announcement(tool: Tool) -> str:
    """Declares a deferred tool in the message that loads it."""
    return f"You can now call this tool: {to_json(tool.function)}"


def with_verbosity(turns: list[Turn], verbosity: str | None) -> list[Turn]:
    """No open model has a setting for it, so it becomes a sentence in the system message."""
    if not (sentence := _VERBOSITY.get(verbosity or "")):
        return turns
    if turns[0].role != "system":
        return [Turn("system", [sentence]), *turns]
    return [turns[0]._replace(parts=[*turns[0].parts, sentence]), *turns[1:]]
