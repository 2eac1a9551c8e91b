"""Finds out how a checkpoint's template deals with tools, by giving it a call to write."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pdserve_api.chat_template import ChatTemplate
from pdserve_router.text.calls import in_json, tagged
from pdserve_router.text.calls.gemma import Gemma4
from pdserve_router.text.calls.harmony import Harmony
from pdserve_router.text.calls.syntax import CallSyntax
from pdserve_router.text.chat import Chat, Escape, Json, Tool, ToolCall, Turn, to_json
from pdserve_router.text.formats.harmony import with_reasoning_as_text
from pdserve_router.text.template_mends import one_call_each
from pdserve_router.text.template_outline import PROBE_PARAMETERS

_HERMES = in_json.Hermes()
_GRANITE = in_json.JsonList()
_SYNTAXES = (
    _HERMES,
    tagged.Glm(),
    tagged.Glm45(),
    tagged.QwenXml(),
    tagged.MiniMax(),
    tagged.DSML_V32,
    Gemma4(),
    Harmony(),
    in_json.MistralList(),
    in_json.Mistral(has_id=False),
    in_json.Mistral(has_id=True),
    in_json.KimiK2(),
    in_json.DeepseekV31(),
    in_json.DeepseekV3(),
    in_json.Llama(),
)
_PROBE = ToolCall("probe0000", "probe", '{"key": "value"}')
PROBE_TOOLS = [
    Tool({"name": "probe", "description": "Probes it.", "parameters": PROBE_PARAMETERS}).declaration
]
_OPENINGS = ([Turn("user", ["?"])], [Turn("system", ["!"]), Turn("user", ["?"])])
_EXAMPLE = ToolCall("", "tool_name", '{"parameter_name": "value"}')


@dataclass(frozen=True)
class TemplateTools:
    """Converts a chat's tools, calls and results into the messages that one template expects."""

    syntax: CallSyntax | None  # None: it has a syntax, but an unknown one
    declares: bool = True  # it shows the model its tools; or else they go into the system message
    writes: bool = True  # it writes calls and results; or else they go into plain messages
    takes_text: bool = False  # arguments as JSON text, not as an object
    needs_null: bool = False  # it writes a message's calls only if its content is null

    @staticmethod
    def of(template: ChatTemplate) -> "TemplateTools":
        chats = [[_message(turn, str) for turn in turns] for turns in _OPENINGS]
        shown = "".join(template.probe(chat, tools=PROBE_TOOLS) for chat in chats)
        if not shown and any(map(template.probe, chats)):  # it refuses tools
            return TemplateTools(None)
        declares = _PROBE.name in shown
        for opening, takes_text, needs_null in itertools.product(_OPENINGS, (False, True), (False, True)):
            chat, alike = Chat([*opening, Turn("assistant", [], tool_calls=[_PROBE])]), []
            for syntax in _SYNTAXES:
                guess = TemplateTools(syntax, declares, True, takes_text, needs_null)
                prompt = template.probe(guess.messages(chat, str), tools=PROBE_TOOLS)
                if (written := syntax.write_call(_PROBE, 0, str)) in prompt:
                    return guess
                if _without_whitespace(written) in _without_whitespace(prompt):
                    alike.append(guess)
            if alike:
                return alike[0]
        if in_json.GRANITE_TOKEN in shown:  # it asks for calls, yet never writes one
            return TemplateTools(_GRANITE, declares, writes=False)
        asks_for_hermes = _HERMES.call_start in shown and '"arguments"' in shown  # yet never writes it
        if not declares or asks_for_hermes:
            return TemplateTools(_HERMES, declares, writes=False)
        return TemplateTools(None)

    def messages(self, chat: Chat, escape: Escape) -> list[Json]:
        turns = chat.turns
        if isinstance(self.syntax, Harmony):  # its template writes only a turn's first call
            turns = list(map(with_reasoning_as_text, one_call_each(turns)))
        messages = (
            self._own(turns, escape) if self.writes else _as_text(turns, self.syntax or _HERMES, escape)
        )
        if chat.callable_tools and self.syntax and not self.declares:
            declaration = _declaration(chat.callable_tools, self.syntax, escape)
            if messages[0]["role"] == "system":
                messages[0]["content"] += f"\n\n{declaration}"
            else:
                messages.insert(0, {"role": "system", "content": declaration})
        return messages

    def _own(self, turns: Sequence[Turn], escape: Escape) -> list[Json]:
        messages, numbers = [], itertools.count()
        ids: dict[str | None, str] = {}
        for turn in turns:
            messages.append(message := _message(turn, escape))
            if turn.role == "tool":
                message["tool_call_id"] = escape(ids[turn.tool_call_id])
                if isinstance(self.syntax, in_json.KimiK2):  # its template would take the name for the role
                    del message["name"]
            for call in turn.tool_calls:
                ids[call.id] = self.syntax.call_id(call, next(numbers)) if self.syntax else call.id
                function = {
                    "name": call.name,
                    "arguments": call.arguments if self.takes_text else call.values,
                }
                written = {"id": ids[call.id], "type": "function", "function": function}
                message.setdefault("tool_calls", []).append(escape_all(written, escape))
                if self.needs_null:
                    message["content"] = None
        return messages


def escape_all(value: Any, escape: Escape) -> Any:
    if isinstance(value, dict):
        return {escape(key): escape_all(each, escape) for key, each in value.items()}
    if isinstance(value, list):
        return [escape_all(each, escape) for each in value]
    return escape(value) if isinstance(value, str) else value


def _message(turn: Turn, escape: Escape) -> Json:
    text = "\n".join(turn.parts)
    if turn.role == "assistant":  # templates look there for earlier reasoning, to drop it
        closed = ("<think>".join(map(escape, part.split("<think>"))) for part in text.split("</think>"))
        content = "</think>".join(closed)
    else:
        content = escape(text)
    optional = {"name": turn.name, "reasoning_content": turn.reasoning}
    return {"role": turn.role, "content": content} | {
        key: escape(each) for key, each in optional.items() if each
    }


def _as_text(turns: Sequence[Turn], syntax: CallSyntax, escape: Escape) -> list[Json]:
    """Results become a user's message. The user's next words join it, as roles may have to alternate."""
    messages: list[Json] = []
    of_results: Json | None = None
    for are_results, run in itertools.groupby(turns, key=lambda turn: turn.role == "tool"):
        if are_results and syntax is not _GRANITE:  # its template has a role for them
            results = (
                "\n".join(["<tool_response>", *map(escape, turn.parts), "</tool_response>"]) for turn in run
            )
            messages.append(of_results := {"role": "user", "content": "\n".join(results)})
            continue
        for turn in run:
            if turn.role == "user" and of_results and messages[-1] is of_results:
                of_results["content"] += f"\n\n{_message(turn, escape)['content']}"
                continue
            messages.append(message := _message(turn, escape))
            if turn.tool_calls:
                parts = (message["content"], syntax.write(turn.tool_calls, escape))
                message["content"] = "\n".join(filter(None, parts))
    return messages


def _declaration(tools: Sequence[Tool], syntax: CallSyntax, escape: Escape) -> str:
    listed = "\n".join(escape(to_json(tool.declaration)) for tool in tools)
    return (
        f"## Tools\nYou have access to the following tools:\n{listed}\n\n"
        "To call one, write its name and its arguments, which must follow its schema, in exactly this form:\n"
        f"{syntax.write([_EXAMPLE], str)}"
    )


def _without_whitespace(text: str) -> str:
    return "".join(text.split())
