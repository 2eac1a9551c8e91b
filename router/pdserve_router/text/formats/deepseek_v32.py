"""The chat format of DeepSeek V3.2, which its publisher defines in code and not by a template."""

# ruff: noqa: RUF001 - the markers' bars are full-width

from pdserve_router.text.calls.tagged import DSML_V32
from pdserve_router.text.chat import Chat, Escape, to_json
from pdserve_router.text.formats.deepseek import ASSISTANT, BEGIN, END, PARAGRAPH, SCHEMA, USER
from pdserve_router.text.layout import THINK_TAGS, Layout, Thinking

# The model was trained on these very words.
_TOOLS = """## Tools

You have access to a set of tools you can use to answer the user's question.
You can invoke functions by writing a "<｜DSML｜function_calls>" block like the following as part of your \
reply to the user:
<｜DSML｜function_calls>
<｜DSML｜invoke name="$FUNCTION_NAME">
<｜DSML｜parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</｜DSML｜parameter>
...
</｜DSML｜invoke>
<｜DSML｜invoke name="$FUNCTION_NAME2">
...
</｜DSML｜invoke>
</｜DSML｜function_calls>

String and scalar parameters should be specified as is without any escaping or quotes, while lists and \
objects should use JSON format. The "string" attribute should be set to "true" for string type parameters \
and "false" for other types (numbers, booleans, arrays, objects).

If the thinking_mode is enabled, then after function results you should strongly consider outputting a \
thinking block. Here is an example:

<｜DSML｜function_calls>
...
</｜DSML｜function_calls>

<function_results>
...
</function_results>

<think>...thinking about results</think>

Here are the functions available in JSONSchema format:
<functions>
{}
</functions>
"""


class DeepseekV32:
    """Renders a chat as DeepSeek V3.2's prompt. Reasoning is kept from the user's last turn on."""

    def render(self, chat: Chat, escape: Escape) -> tuple[list[str], Layout]:
        system = PARAGRAPH.join(part for turn in chat.turns if turn.role == "system" for part in turn.parts)
        prompt = [BEGIN, escape(system)]
        if tools := chat.callable_tools:
            prompt += [PARAGRAPH, _TOOLS.format(escape("\n".join(to_json(tool.function) for tool in tools)))]
        if chat.json_format and chat.json_format.schema is not None:
            prompt += [PARAGRAPH, SCHEMA, escape(to_json(chat.json_format.schema))]
        turns = [turn for turn in chat.turns if turn.role != "system"]
        roles = ["start", *(turn.role for turn in turns), "assistant"]
        last_question = max((at for at, turn in enumerate(turns) if turn.role == "user"), default=-1)

        def opening(at: int) -> str:
            """What comes before the assistant's turn at this place."""
            before = f"\n</function_results>{PARAGRAPH}" if roles[at] == "tool" else ASSISTANT
            thinks = chat.thinking and at > last_question
            return before + (THINK_TAGS.think_start if thinks else THINK_TAGS.think_end)

        for at, turn in enumerate(turns):
            text = escape(PARAGRAPH.join(turn.parts))
            if turn.role == "tool":
                prompt += [
                    f"{PARAGRAPH}<function_results>" * (roles[at] != "tool"),
                    f"\n<result>{text}</result>",
                ]
            elif turn.role == "user":
                prompt += [opening(at) * (roles[at] in ("user", "tool")), USER, text]
            else:
                thinks = chat.thinking and at > last_question
                reasoning = escape(turn.reasoning) + THINK_TAGS.think_end if thinks else ""
                calls = PARAGRAPH + DSML_V32.write(turn.tool_calls, escape) if turn.tool_calls else ""
                prompt += [opening(at), reasoning, text, calls, END]
        prompt.append(opening(len(turns)))
        thinking: Thinking = "begun" if chat.thinking else "off"
        return ["".join(prompt)], Layout.of(chat, thinking, DSML_V32 if tools else None, THINK_TAGS)
