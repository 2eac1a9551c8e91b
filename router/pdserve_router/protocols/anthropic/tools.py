"""Reads a request's tools, and the changes that its messages make to them."""

from pdserve_router.errors import ApiError
from pdserve_router.protocols.anthropic.schema import MessagesTool, ToolChange
from pdserve_router.protocols.conversation import announcement
from pdserve_router.protocols.openai.fields import unsupported
from pdserve_router.text.chat import Tool, to_json

_HOSTED_SEARCH = "tool_search_tool"
MAX_ANNOUNCED_CHARACTERS = 2**23  # a reference is short, and what it stands for may be long


class Toolbox:
    """Holds the tools by name. A deferred one is declared only where a message refers to it."""

    def __init__(self, listed: list[MessagesTool]) -> None:
        own = [each for each in listed if not (each.type or "").startswith(_HOSTED_SEARCH)]
        # Without the hosted search, the model would never learn of the deferred tools.
        self.tools = [
            _tool(each, is_deferred=len(own) == len(listed) and bool(each.defer_loading)) for each in own
        ]
        self._by_name = {tool.name: tool for tool in self.tools}
        self._announced = 0

    def announce(self, name: str | None) -> str:
        if (tool := self._by_name.get(name or "")) is None:
            return f"The tool {to_json(name)} is not available."
        self._announced += len(text := announcement(tool))
        if self._announced > MAX_ANNOUNCED_CHARACTERS:
            raise ApiError(
                f"references to tools stand for more than {MAX_ANNOUNCED_CHARACTERS} characters",
                param="messages",
            )
        return text

    def add(self, change: ToolChange) -> str:
        if change.definition is None:
            return self.announce(change.name)
        tool = _tool(change.definition, is_deferred=True)
        if tool.name not in self._by_name:
            self.tools.append(tool)
        self._by_name[tool.name] = tool
        return self.announce(tool.name)


def _tool(listed: MessagesTool, *, is_deferred: bool) -> Tool:
    if listed.type not in (None, "custom"):
        raise unsupported(
            f"tools of type {str(listed.type)[:64]!r} are not supported, only those with an `input_schema`",
            "tools",
        )
    if not listed.name or listed.input_schema is None:
        raise ApiError("a tool needs a `name` and an `input_schema`", param="tools")
    examples = [f"Example input: {to_json(each)}" for each in listed.input_examples or ()]
    function = {
        "name": listed.name,
        "description": "\n".join(filter(None, [listed.description, *examples])),
        "parameters": listed.input_schema,
        "strict": listed.strict,
    }
    return Tool({key: value for key, value in function.items() if value}, is_deferred=is_deferred)
