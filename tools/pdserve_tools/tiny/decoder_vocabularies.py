"""Vocabularies in the markup of Qwen3.5, Mistral, Granite, MiniMax, gpt-oss and Gemma."""

from pdserve_tools.tiny.vocabularies import QWEN, Vocabulary

_VALUE = "{{ value if value is string else value | tojson }}"
_EACH_ARGUMENT = "{% for key, value in call.function.arguments.items() %}"

QWEN3_5 = Vocabulary(
    QWEN.special,
    ("<think>", "</think>", "<tool_call>", "</tool_call>"),
    chat_template=(
        "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
        "{% for message in messages %}<|im_start|>{{ message.role }}\n"
        "{% if message.role == 'assistant' %}<think>\n{{ message.reasoning_content }}\n</think>\n\n"
        "{% endif %}{{ message.content }}{% for call in message.tool_calls %}"
        "<tool_call>\n<function={{ call.function.name }}>\n"
        f"{_EACH_ARGUMENT}<parameter={{{{ key }}}}>\n{_VALUE}\n</parameter>\n"
        "{% endfor %}</function>\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n"
        "{{ '\n</think>\n\n' if enable_thinking is false }}{% endif %}"
    ),
)
MISTRAL = Vocabulary(
    ("<s>", "</s>", "<pad>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    chat_template=(
        "{{ bos_token }}{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}"
        "{% for message in messages %}{% if message.role == 'assistant' %}{{ message.content }}"
        "{% for call in message.tool_calls %}{{ '[TOOL_CALLS][' if loop.first else ', ' }}"
        "{{ dict(call.function, id=call.id) | tojson }}{{ ']' if loop.last }}{% endfor %}{{ eos_token }}"
        "{% else %}[INST]{{ message.content }}[/INST]{% endif %}{% endfor %}"
    ),
)
GRANITE = Vocabulary(
    ("<|start_of_role|>", "<|end_of_text|>", "<fim_pad>", "<|end_of_role|>", "<|tool_call|>"),
    chat_template=(
        "{% if tools %}<|start_of_role|>tools<|end_of_role|>"
        "Call these with <|tool_call|>: {{ tools | tojson }}<|end_of_text|>\n{% endif %}"
        "{% for message in messages %}"
        "<|start_of_role|>{{ message.role }}<|end_of_role|>{{ message.content }}<|end_of_text|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|start_of_role|>assistant<|end_of_role|>{% endif %}"
    ),
)
MINIMAX = Vocabulary(
    ("]~!b[", "[e~[", "]!p~[", "]~b]"),
    ("<think>", "</think>", "<minimax:tool_call>", "</minimax:tool_call>"),
    chat_template=(
        "{{ bos_token }}{% if tools %}]~b]system\n{{ tools | tojson }}[e~[\n{% endif %}"
        "{% for message in messages %}]~b]{% if message.role == 'assistant' %}"
        "ai\n<think>\n{{ message.reasoning_content }}\n</think>\n\n{% else %}{{ message.role }}\n{% endif %}"
        "{{ message.content }}{% for call in message.tool_calls %}{{ '<minimax:tool_call>\n' if loop.first }}"
        '<invoke name="{{ call.function.name }}">\n'
        f'{_EACH_ARGUMENT}<parameter name="{{{{ key }}}}">{_VALUE}</parameter>\n'
        "{% endfor %}</invoke>\n{{ '</minimax:tool_call>' if loop.last }}{% endfor %}[e~[\n{% endfor %}"
        "{% if add_generation_prompt %}]~b]ai\n<think>\n{% endif %}"
    ),
)
HARMONY = Vocabulary(
    (
        *("<|startoftext|>", "<|return|>", "<|endoftext|>", "<|call|>"),
        *("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
    ),
    chat_template=(
        "<|start|>system<|message|>Reasoning: {{ reasoning_effort | default('medium') }}"
        "{{ tools | tojson if tools }}<|end|>{% for message in messages %}"
        "{% if message.tool_calls %}{% set function = message.tool_calls[0].function %}"
        "<|start|>assistant<|channel|>analysis<|message|>{{ message.content }}<|end|><|start|>assistant "
        "to=functions.{{ function.name }}<|channel|>commentary json<|message|>"
        "{{ function.arguments | tojson }}<|call|>"
        "{% else %}<|start|>{{ message.role }}{{ '<|channel|>final' if message.role == 'assistant' }}"
        "<|message|>{{ message.content }}<|end|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
    ),
)
GEMMA3 = Vocabulary(
    ("<bos>", "<end_of_turn>", "<pad>", "<start_of_turn>"),
    chat_template=(
        "{{ bos_token }}{% for message in messages %}"
        "<start_of_turn>{{ 'model' if message.role == 'assistant' else 'user' }}\n"
        "{{ message.content }}<end_of_turn>\n{% endfor %}"
        "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
    ),
)
GEMMA4 = Vocabulary(
    (
        *("<bos>", "<turn|>", "<pad>", "<|tool_response>", "<tool_response|>", "<|turn>"),
        *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
    ),
    chat_template=(
        "{% macro write(value) %}{% if value is mapping %}{{ '{' }}{% for key, each in value | dictsort %}"
        "{{ key }}:{{ write(each) }}{{ ',' if not loop.last }}{% endfor %}}"
        '{% elif value is string %}<|"|>{{ value }}<|"|>{% elif value is sequence %}'
        "[{% for each in value %}{{ write(each) }}{{ ',' if not loop.last }}{% endfor %}]"
        "{% else %}{{ value | tojson }}{% endif %}{% endmacro %}"
        "{{ bos_token }}{% if tools %}<|turn>system\n{{ write(tools) }}<turn|>\n{% endif %}"
        "{% for message in messages %}<|turn>{{ message.role | replace('assistant', 'model') }}\n"
        "{{ message.content }}{% for call in message.tool_calls %}"
        "<|tool_call>call:{{ call.function.name }}{{ write(call.function.arguments) }}<tool_call|>"
        "{% endfor %}<turn|>\n{% endfor %}{% if add_generation_prompt %}<|turn>model\n"
        "{{ '<|channel>thought\n<channel|>' if not enable_thinking }}{% endif %}"
    ),
)
