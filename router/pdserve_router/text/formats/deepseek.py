"""The chat formats of DeepSeek V4 and V4.1, which their publisher defines in code and not by a template."""

# ruff: noqa: RUF001 - the markers' bars are full-width

from pdserve_router.errors import ApiError
from pdserve_router.text.calls.tagged import Dsml, DsmlV41
from pdserve_router.text.chat import EFFORT_LEVELS, Chat, Escape, Turn, to_json
from pdserve_router.text.layout import Envelope, Layout

BEGIN, END = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
_SYSTEM, USER, ASSISTANT = "<｜System｜>", "<｜User｜>", "<｜Assistant｜>"
_THINK, _END_THINK = "<think>", "</think>"
PARAGRAPH = "\n\n"

# The models were trained on these very words.
_V41_EFFORTS = {"low": 50, "high": 75, "max": 100}
_V4_EFFORTS = {
    "low": "",
    "high": (
        "Reasoning Effort: Absolute maximum with no shortcuts permitted.\n"
        "You MUST be very thorough in your thinking and comprehensively decompose the problem to resolve the "
        "root cause, rigorously stress-testing your logic against all potential paths, edge cases, and "
        "adversarial scenarios.\n"
        "Explicitly write out your entire deliberation process, documenting every intermediate step, "
        "considered alternative, and rejected hypothesis to ensure absolutely no assumption is left "
        "unchecked.\n\n"
    ),
    "max": (
        "Reasoning Effort: Beyond maximum — exhaustive, relentless, and uncompromising.\n"
        "You MUST reason with the utmost depth and rigor, leaving absolutely nothing to chance: exhaustively "
        "decompose the problem into its most fundamental components, trace every causal chain to its root, "
        "and resolve the underlying cause rather than any surface symptom.\n"
        "Do not stop reasoning until you have independently verified the solution from multiple angles and "
        "are certain that no assumption remains unchecked and no error remains undiscovered.\n\n"
    ),
}
_TOOLS = """## Tools

You have access to a set of tools to help answer the user's question. You can invoke tools by writing a \
"<｜DSML｜{0}>" block like the following:

<｜DSML｜{0}>
<｜DSML｜{1} name="$TOOL_NAME">
<｜DSML｜{2} name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</｜DSML｜{2}>
...
</｜DSML｜{1}>
<｜DSML｜{1} name="$TOOL_NAME2">
...
</｜DSML｜{1}>
</｜DSML｜{0}>

String parameters should be specified as is and set `string="true"`. For all other types (numbers, \
booleans, arrays, objects), pass the value in JSON format and set `string="false"`.

If thinking_mode is enabled (triggered by <think>), you MUST output your complete reasoning inside \
<think>...</think> BEFORE any tool calls or final response.

Otherwise, output directly after </think> with tool calls or final response.

### Available Tool Schemas

{3}

You MUST strictly follow the above defined tool name and parameter schemas to invoke tool calls.
"""
SCHEMA = "## Response Format:\n\nYou MUST strictly adhere to the following schema to reply:\n"


class DeepseekV4:
    """Renders a chat as DeepSeek V4's prompt."""

    _efforts = _V4_EFFORTS
    _calls = Dsml("tool_calls", "invoke", "parameter")
    _any_object = (
        "You are a helpful assistant designed to output JSON.\n"
        "## Response Format:\n\nReply with JSON object ONLY."
    )

    def render(self, chat: Chat, escape: Escape) -> tuple[list[str], Layout]:
        keeps_reasoning = _keeps_reasoning(chat)
        turns = [_in_one_part(turn, escape) for turn in chat.turns if turn.role != "system" or _text(turn)]
        turns = self._arranged(turns)
        if instructions := "".join(PARAGRAPH + each for each in self._instructions(chat, escape)):
            turns = self._instructed(turns, instructions)
        preamble = self._preamble(chat.effort) if chat.thinking else ""
        prompt, previous = [BEGIN, preamble], "preamble" if preamble else "start"
        for turn in turns:
            match turn.role:
                case "system":
                    prompt += [self._system_marker(previous), _text(turn)]
                case "user":
                    prompt += [PARAGRAPH if previous == "user" else USER, _text(turn)]
                case _:
                    reasoning = _THINK + escape(turn.reasoning) if keeps_reasoning else ""
                    calls = PARAGRAPH + self._calls.write(turn.tool_calls, escape) if turn.tool_calls else ""
                    prompt += [ASSISTANT, reasoning, _END_THINK, _text(turn), calls, END]
            previous = turn.role
        prompt += [ASSISTANT, _THINK if chat.thinking else _END_THINK]
        syntax = self._calls if chat.callable_tools else None
        return ["".join(prompt)], Layout.of(chat, "begun" if chat.thinking else "off", syntax, Envelope())

    def _instructions(self, chat: Chat, escape: Escape) -> list[str]:
        instructions = []
        if tools := chat.callable_tools:
            shown = [
                {
                    "name": tool.name,
                    "description": tool.function.get("description") or "",
                    "parameters": tool.parameters,
                }
                for tool in tools
            ]
            instructions.append(_TOOLS.format(*self._calls.tags, escape("\n".join(map(to_json, shown)))))
        if chat.json_format:
            schema = chat.json_format.schema
            instructions.append(self._any_object if schema is None else SCHEMA + escape(to_json(schema)))
        return instructions

    def _instructed(self, turns: list[Turn], instructions: str) -> list[Turn]:
        """They end the system text that opens the chat."""
        count = self._opening_system_turns(turns)
        text = PARAGRAPH.join(map(_text, turns[:count])) + instructions
        return [Turn("system", [text]), *turns[count:]]

    def _opening_system_turns(self, turns: list[Turn]) -> int:
        return sum(turn.role == "system" for turn in turns)

    def _preamble(self, effort: str | int | None) -> str:
        if isinstance(effort, int):
            raise ApiError("this model takes a reasoning effort by name only", param="chat_template_kwargs")
        return self._efforts[EFFORT_LEVELS[effort or "high"]]

    def _arranged(self, turns: list[Turn]) -> list[Turn]:
        """V4 has no marker for system text, so all of it comes first. Empty user turns merge away."""
        arranged: list[Turn] = []
        for turn in sorted(turns, key=lambda turn: turn.role != "system"):
            if not (arranged and arranged[-1].role == turn.role == "user"):
                arranged.append(turn)
            elif not _text(arranged[-1]):
                arranged[-1] = turn
            elif _text(turn):
                arranged.append(turn)
        return arranged

    def _system_marker(self, previous: str) -> str:
        return PARAGRAPH if previous == "system" else ""


class DeepseekV4Preview(DeepseekV4):
    """The first V4 checkpoints know one preamble, and use it for `max`."""

    _efforts = _V4_EFFORTS | {"high": "", "max": _V4_EFFORTS["high"]}


class DeepseekV41(DeepseekV4):
    _calls = DsmlV41(" calls", " invoke", " parameter")
    _any_object = SCHEMA + '{"type": "json_object"}'

    def _opening_system_turns(self, turns: list[Turn]) -> int:
        return sum(turn.role == "system" for turn in turns[:1])

    def _preamble(self, effort: str | int | None) -> str:
        number = effort if isinstance(effort, int) else _V41_EFFORTS[EFFORT_LEVELS[effort or "high"]]
        scale = "range 1-100, the higher the value, the more thorough the reasoning"
        return f"{_SYSTEM}Reasoning Effort: {number} ({scale}){PARAGRAPH}"

    def _arranged(self, turns: list[Turn]) -> list[Turn]:
        return turns

    def _system_marker(self, previous: str) -> str:
        return "" if previous == "preamble" else _SYSTEM


def _text(turn: Turn) -> str:
    return PARAGRAPH.join(turn.parts)


def _in_one_part(turn: Turn, escape: Escape) -> Turn:
    """Joins and escapes the turn's text. A tool's result becomes a user's turn."""
    text = escape(_text(turn))
    if turn.role == "tool":
        return Turn("user", [f"<tool_result>{text}</tool_result>"])
    return turn._replace(parts=[text])


def _keeps_reasoning(chat: Chat) -> bool:
    if not isinstance(drops := chat.options.get("drop_thinking", True), bool):
        raise ApiError("`drop_thinking` must be true or false", param="chat_template_kwargs")
    return bool(chat.thinking) and (not drops or bool(chat.callable_tools))
