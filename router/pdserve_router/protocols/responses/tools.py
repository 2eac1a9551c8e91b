"""Flattens a request's tools into functions, and remembers what the client calls each."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from pdserve_router.errors import ApiError
from pdserve_router.protocols.openai.fields import unsupported
from pdserve_router.protocols.responses.schema import ResponseTool, ResponseToolChoice
from pdserve_router.text.calls.custom import custom_tool
from pdserve_router.text.chat import Chat, Json, Tool
from pdserve_router.text.tools import allowing

TOOL_SEARCH = "tool_search"


class Origin(NamedTuple):
    """A tool as its client knows it."""

    type: str
    name: str
    namespace: str | None = None


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class Toolbox:
    """Collects the request's `tools`, and those that its items load."""

    def __init__(self) -> None:
        self.tools: list[Tool] = []
        self.origins: dict[str, Origin] = {}

    def declare(self, listed: list[ResponseTool]) -> None:
        for tool, origin in _flattened(listed):
            self.tools.append(tool)
            self.origins[tool.name] = origin

    def load(self, listed: list[ResponseTool]) -> list[Tool]:
        """Adds deferred tools, which the caller must announce. One may be loaded more than once."""
        loaded = list(_flattened(listed))
        for tool, origin in loaded:
            if tool.name not in self.origins:
                self.tools.append(tool._replace(is_deferred=True))
                self.origins[tool.name] = origin
        return [tool for tool, _ in loaded]

    def with_choice(self, chat: Chat, choice: ResponseToolChoice) -> Chat:
        if choice.type != "allowed_tools":
            return replace(chat, tool_choice="required", named_tool=self._name(choice))
        names, listed = set[str](), choice.tools or []
        if spaces := {each.name for each in listed if each.type == "namespace"}:
            names = {name for name, origin in self.origins.items() if origin.namespace in spaces}
        names |= {self._name(each) for each in listed if each.type != "namespace"}
        return allowing(chat, names, choice.mode or "auto")

    def _name(self, choice: ResponseToolChoice) -> str:
        if choice.type == TOOL_SEARCH:
            return TOOL_SEARCH
        if choice.type not in ("function", "custom") or not choice.name:
            raise unsupported("`tool_choice` must name a function or a custom tool", "tool_choice")
        name = flat_name(choice.namespace, choice.name)
        return name if name in self.origins else name.replace(".", "__")  # as OpenAI qualifies it


def _flattened(listed: list[ResponseTool]) -> Iterator[tuple[Tool, Origin]]:
    for each in listed:
        if each.type == "namespace":
            about = each.description
            for member in each.tools or ():
                description = "\n\n".join(filter(None, [about, member.description]))
                yield _tool(member, _named(each), description)
                about = None  # the model needs to read it only once
        elif each.type == TOOL_SEARCH and each.execution == "client":
            yield Tool(_function(each, TOOL_SEARCH, each.description)), Origin(TOOL_SEARCH, TOOL_SEARCH)
        # Codex offers every model a web search. A hosted search for tools has none left to find.
        elif not each.type.startswith(("web_search", TOOL_SEARCH)):
            yield _tool(each, None, each.description)


def _tool(listed: ResponseTool, namespace: str | None, description: str | None) -> tuple[Tool, Origin]:
    if listed.type not in ("function", "custom"):
        raise unsupported(
            f"tools of type {listed.type[:64]!r} are not supported, only function, custom and namespace",
            "tools",
        )
    origin = Origin(listed.type, _named(listed), namespace)
    name = flat_name(namespace, origin.name)
    if listed.type == "function":
        return Tool(_function(listed, name, description)), origin
    if listed.format is None or listed.format.type == "text":
        return custom_tool(name, description, None, None), origin
    if listed.format.syntax is None or listed.format.definition is None:
        raise ApiError("a tool's grammar needs a `syntax` and a `definition`", param="tools")
    return custom_tool(name, description, listed.format.syntax, listed.format.definition), origin


def _function(listed: ResponseTool, name: str, description: str | None) -> Json:
    function = {"name": name, "description": description, "parameters": listed.parameters}
    return {key: value for key, value in (function | {"strict": listed.strict}).items() if value}


def _named(listed: ResponseTool) -> str:
    if not listed.name:
        raise ApiError("a tool needs a `name` beside its `type`, not inside a `function`", param="tools")
    return listed.name
