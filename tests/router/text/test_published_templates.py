"""The templates that each family's publishers have shipped, with what agents and pydantic send."""

import re

import pytest

from pdserve_api.wire import TokenizerFiles
from pdserve_router.text.chat import Chat, Tool, ToolCall, Turn
from pdserve_router.text.template import TemplateFormat
from tests.router.models import package_file, published_template
from tests.support.slow import slow

OURS = re.compile(r"deepseek(_r1|v3)|gemma[34]|glm|gptoss|idefics3|llama3|mistral|qwen|smol")
OTHERS = re.compile(r"_training|_vl")
QUICK = ("gemma3", "gptoss", "idefics3", "qwen3_coder_v2")
NAMES = sorted(path.stem for path in package_file("trl", "chat_templates").glob("*.jinja"))

PROPERTIES = {
    "optional": {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None},
    "nullable": {"type": ["integer", "null"]},
    "referred": {"type": "array", "items": {"$ref": "#/$defs/Item"}},
    "level": {"enum": [1, 2], "type": "integer", "default": 2},
    "either": {"oneOf": [{"type": "string"}, {"type": "boolean"}], "default": False},
    "anything": {},
}
TOOLS = [
    Tool({"name": "described", "description": "Has fields.", "parameters": {"properties": PROPERTIES}}),
    Tool({"name": "bare"}),
]
TURNS = [
    Turn("system", ["the rules"]),
    Turn("system", ["the date"]),
    Turn("user", ["the question"]),
    Turn(
        "assistant", ["the remark"], tool_calls=[ToolCall("c", "described", '{"optional": "the argument"}')]
    ),
    Turn("tool", ["the result"], "described", tool_call_id="c"),
    Turn("user", ["the reminder"]),
]


def prompt(name, check=""):
    files = TokenizerFiles(
        fingerprint="",
        tokenizer_json="",
        chat_template=check + published_template(name),
        special_tokens={"bos_token": "<s>", "eos_token": "</s>"},
        eos_token_ids=[],
    )
    return TemplateFormat(files).render(Chat(TURNS, tools=TOOLS), str)[0][0]


@pytest.mark.parametrize(
    "name",
    [name if name in QUICK else slow(name) for name in NAMES if OURS.match(name) and not OTHERS.search(name)],
)
def test_the_prompt_holds_every_message_and_tool(name):
    text, parts = prompt(name), ("rules", "date", "question", "remark", "argument", "result", "reminder")
    assert [each for each in ("bare", *(f"the {part}" for part in parts)) if each not in text] == []


def test_gpt_oss_is_shown_a_choices_default():
    assert "level?: number, // default: 2," in prompt("gptoss")


def test_a_users_message_joins_a_result_only_if_the_template_refuses_it_there():
    """Mistral Small 3.2's, Nemo's and Ministral's do."""
    check = (
        "{% for message in messages if message.role == 'user' %}{% if not loop.first %}"
        "{{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}"
    )
    assert "the result\n\nthe reminder[/TOOL_RESULTS]" in prompt("mistral_medium_3_5", check)
    assert "the result[/TOOL_RESULTS][INST]the reminder" in prompt("mistral_medium_3_5")
