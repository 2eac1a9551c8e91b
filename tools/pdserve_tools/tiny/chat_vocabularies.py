"""Vocabularies whose templates think and call tools, in the markup of their families' published ones."""

# ruff: noqa: RUF001 - DeepSeek's bars are full-width

from pdserve_tools.tiny.vocabularies import Vocabulary

_THINK = ("<think>", "</think>")


def _pairs(*tags: str) -> tuple[str, ...]:
    return tuple(marker for tag in tags for marker in (f"<{tag}>", f"</{tag}>"))


GLM = Vocabulary(
    ("[gMASK]", "<|user|>", "<|endoftext|>", "<sop>", "<|system|>", "<|assistant|>", "<|observation|>"),
    _pairs("think", "tool_call", "tool_response", "arg_key", "arg_value"),
    chat_template=(
        "[gMASK]<sop>{% set thinks = enable_thinking | default(true) %}"
        "{% if thinks and reasoning_effort %}"
        "<|system|>Reasoning Effort: {{ 'high' if reasoning_effort == 'high' else 'max' }}{% endif %}"
        "{% if tools %}<|system|>{{ tools | tojson }}{% endif %}"
        "{% for message in messages %}"
        "{% if message.role == 'tool' %}"
        "{% if loop.previtem.role != 'tool' %}<|observation|>{% endif %}"
        "<tool_response>{{ message.content }}</tool_response>"
        "{% elif message.role == 'assistant' %}"
        "<|assistant|><think>{{ message.reasoning_content }}</think>{{ message.content }}"
        "{% for call in message.tool_calls %}<tool_call>{{ call.function.name }}"
        "{% for key, value in call.function.arguments.items() %}<arg_key>{{ key }}</arg_key>"
        "<arg_value>{{ value if value is string else value | tojson }}</arg_value>"
        "{% endfor %}</tool_call>{% endfor %}"
        "{% else %}<|{{ message.role }}|>{{ message.content }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|><think>{% if not thinks %}</think>{% endif %}{% endif %}"
    ),
)
DEEPSEEK_V3 = Vocabulary(
    ("<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<｜▁pad▁｜>"),
    (
        *("<｜User｜>", "<｜Assistant｜>", "<｜tool▁sep｜>", *_THINK),
        *(f"<｜tool▁{part}▁{end}｜>" for part in ("calls", "call", "output") for end in ("begin", "end")),
    ),
    chat_template=(
        "{{ bos_token }}{% for message in messages %}"
        "{% if message.role == 'user' %}<｜User｜>{{ message.content }}"
        "{% elif message.role == 'tool' %}<｜tool▁output▁begin｜>{{ message.content }}<｜tool▁output▁end｜>"
        "{% elif message.role == 'assistant' %}<｜Assistant｜></think>{{ message.content }}"
        "{% if message.tool_calls %}<｜tool▁calls▁begin｜>{% for call in message.tool_calls %}"
        "<｜tool▁call▁begin｜>{{ call.function.name + '<｜tool▁sep｜>' + call.function.arguments }}"
        "<｜tool▁call▁end｜>{% endfor %}<｜tool▁calls▁end｜>{% endif %}{{ eos_token }}"
        "{% else %}{{ message.content }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt and messages[-1].role != 'tool' %}"
        "<｜Assistant｜>{{ '<think>' if thinking else '</think>' }}{% endif %}"
    ),
)
KIMI_K25 = Vocabulary(
    ("[BOS]", "<|im_end|>", "[PAD]", "<|im_system|>", "<|im_user|>", "<|im_assistant|>", "<|im_middle|>"),
    (
        *("<|tool_call_argument_begin|>", *_THINK),
        *(f"<|tool_{part}_{end}|>" for part in ("calls_section", "call") for end in ("begin", "end")),
    ),
    chat_template=(
        "{% if tools %}<|im_system|>tool_declare<|im_middle|>"
        "{{ tools_ts_str or tools | tojson }}<|im_end|>{% endif %}"
        "{% for message in messages %}"
        "<|im_{{ 'system' if message.role == 'tool' else message.role }}|>{{ message.role }}<|im_middle|>"
        "{% if message.role == 'assistant' %}<think>{{ message.reasoning_content }}</think>"
        "{% elif message.role == 'tool' %}## Return of {{ message.tool_call_id }}\n{% endif %}"
        "{{ message.content }}"
        "{% if message.tool_calls %}<|tool_calls_section_begin|>{% for call in message.tool_calls %}"
        "<|tool_call_begin|>{{ call.id }}<|tool_call_argument_begin|>{{ call.function.arguments | tojson }}"
        "<|tool_call_end|>{% endfor %}<|tool_calls_section_end|>{% endif %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_assistant|>assistant<|im_middle|>"
        "<think>{% if thinking is false %}</think>{% endif %}{% endif %}"
    ),
)
# The router writes K3's chats itself.
KIMI_K3 = Vocabulary(("[BOS]", "<|end_of_msg|>", "[PAD]"), ("<|open|>", "<|close|>", "<|sep|>"))
