"""Checks a chat's tools, and pairs each result with its call."""

from collections import Counter
from collections.abc import Set
from dataclasses import replace
from itertools import groupby
from typing import Literal

from pdserve_router.errors import ApiError
from pdserve_router.text.calls.syntax import is_name
from pdserve_router.text.chat import Chat, Turn

MAX_TOOLS = 512


def checked(chat: Chat) -> Chat:
    """In the result, tool results are in the order of their calls, and have those calls' ids and names."""
    if len(chat.tools) > MAX_TOOLS:
        raise ApiError(f"there are more than {MAX_TOOLS} tools", param="tools")
    names = Counter(tool.name for tool in chat.tools)
    for name, count in names.items():
        if not is_name(name):
            raise ApiError(
                f"the tool name {name[:64]!r} must be 1 to 128 of the characters a-z A-Z 0-9 _ . : / -",
                param="tools",
            )
        if count > 1:
            raise ApiError(f"there are {count} tools named {name!r}", param="tools")
    if chat.tool_choice == "required" and not names:
        raise ApiError("`tool_choice` asks for a call, but there are no `tools`", param="tool_choice")
    if chat.named_tool is not None and chat.named_tool not in names:
        raise _not_in_tools(chat.named_tool)
    turns: list[Turn] = []
    for are_results, run in groupby(chat.turns, key=lambda turn: turn.role == "tool"):
        some = list(run)
        if are_results:
            turns += _paired(turns[-1] if turns else None, some)
        else:
            turns += [_with_distinct_ids(turn, at) for at, turn in enumerate(some, start=len(turns))]
    return replace(chat, turns=turns)


def allowing(chat: Chat, names: Set[str], mode: Literal["auto", "required"]) -> Chat:
    """Returns the chat with only these of its tools."""
    if unknown := names - {tool.name for tool in chat.tools}:
        raise _not_in_tools(min(unknown))
    return replace(chat, tools=[tool for tool in chat.tools if tool.name in names], tool_choice=mode)


def _not_in_tools(name: str) -> ApiError:
    return ApiError(f"`tool_choice` names {name[:64]!r}, which is not in `tools`", param="tool_choice")


def _with_distinct_ids(turn: Turn, at: int) -> Turn:
    """Templates find a result's call by its id, so calls that share one are numbered."""
    if len({call.id for call in turn.tool_calls}) == len(turn.tool_calls):
        return turn
    calls = [call._replace(id=f"call_{at}_{index}") for index, call in enumerate(turn.tool_calls)]
    return turn._replace(tool_calls=calls)


def _paired(asking: Turn | None, results: list[Turn]) -> list[Turn]:
    """By their ids, or else by their order, since some clients make up ids or leave them out."""
    calls = asking.tool_calls if asking else ()
    if len(results) > len(calls):
        raise ApiError(
            "each message with the role `tool` must answer one of the `tool_calls` of the message before it",
            param="messages",
        )
    by_id = {result.tool_call_id: result for result in results}
    pairs = [(call, by_id.pop(call.id)) for call in calls if call.id in by_id]
    if len(pairs) < len(results):
        pairs = list(zip(calls, results, strict=False))
    return [result._replace(name=call.name, tool_call_id=call.id) for call, result in pairs]
