"""Tools and response formats over HTTP, as the official client's own helpers read them."""

import json

import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.router import models
from tests.router.rig import HELLO, NAME

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": CITY}} for name in ("weather", "time")]
CALLS = [("weather", {"city": "서울 🙂"}), ("time", {"city": "Oslo"})]
SCRIPT = "\n".join(
    f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"
    for name, arguments in CALLS
)


class Answer(pydantic.BaseModel):
    ok: bool


async def ask(rig, stream, **options):
    if not stream:
        reply = await rig.chat(**options)
        ChatCompletion.model_validate(reply.to_dict())
        return reply
    async with rig.client.chat.completions.stream(model=NAME, messages=HELLO, **options) as events:
        async for event in events:
            if event.type == "chunk":
                ChatCompletionChunk.model_validate(event.chunk.to_dict())
                calls = event.chunk.choices[0].delta.tool_calls or []
                assert len(calls) <= 1, "OpenAI streams one call at a time"
                assert not any(call.id and call.function.arguments for call in calls), "and its name first"
        return await events.get_final_completion()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("group", [1, 1000])
async def test_calls_come_back_and_their_results_go_in(rig, stream, group):
    worker = await rig.add("colocated", model=models.smollm2(), text=SCRIPT, max_context=2048)
    worker.group = group

    reply = await ask(rig, stream, tools=TOOLS, n=2)

    for choice in reply.choices:
        made = [
            (call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls
        ]
        assert (made, choice.finish_reason) == (CALLS, "tool_calls")
        assert choice.message.content == ("" if stream else None)
    assert len({call.id for choice in reply.choices for call in choice.message.tool_calls}) == 4

    message = reply.choices[0].message
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": f"result of {call.function.name}"}
        for call in message.tool_calls
    ]
    await rig.chat([*HELLO, message.model_dump(), *results], tools=TOOLS)
    prompt = worker.model.decode(worker.attempts[-1].request.prompt)
    assert all(text in prompt for text in ("서울 🙂", "result of weather", "result of time"))


async def test_tool_choice_decides_the_grammar_and_the_parsing(rig):
    worker = await rig.add("colocated", model=models.smollm2(), text=SCRIPT, max_context=2048)
    assert (await rig.chat(tools=TOOLS, tool_choice="none")).choices[0].message.tool_calls is None
    await rig.chat(tools=TOOLS, tool_choice="required")
    await rig.chat(tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
    await rig.chat(tools=TOOLS, tool_choice={"type": "function", "function": {"name": "time"}})
    none, several, one, named = (attempt.request.grammar for attempt in worker.attempts)
    assert (none, several != one) == (None, True)
    assert ("weather" in several, "weather" in named, "time" in named) == (True, False, True)


async def test_a_response_format_becomes_a_grammar_on_both_routes(rig):
    worker = await rig.add("colocated", model=models.smollm2(), text='{"ok": true}')
    reply = await rig.client.chat.completions.parse(model=NAME, messages=HELLO, response_format=Answer)
    assert reply.choices[0].message.parsed == Answer(ok=True)
    await rig.chat(
        [*HELLO, reply.choices[0].message.model_dump(warnings=False), *HELLO],
        response_format={"type": "json_object"},
    )
    wanted = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    await rig.complete(extra_body={"response_format": wanted})
    first, second, third = (attempt.request.grammar for attempt in worker.attempts)
    assert ("boolean" in first, bool(second), "city" in third) == (True, True, True)


@pytest.mark.parametrize("extra", [{"ignore_eos": True}, {"min_tokens": 3}])
async def test_a_constrained_reply_cannot_be_prolonged(rig, extra):
    await rig.add("colocated", model=models.smollm2())
    with pytest.raises(openai.BadRequestError) as refused:
        await rig.chat(response_format={"type": "json_object"}, extra_body=extra)
    assert refused.value.param in extra
