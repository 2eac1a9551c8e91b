"""Tool loops through the official clients, in each protocol."""

import asyncio
import json
import sys
from typing import NamedTuple

import anthropic
import openai
import pydantic
from openai.types.responses import Response, ResponseStreamEvent

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTIONS = [{"name": name, "parameters": CITY} for name in ("weather", "clock")]
RESPONSE_TOOLS = [{"type": "function"} | each for each in FUNCTIONS]
MESSAGE_TOOLS = [{"name": each["name"], "input_schema": CITY} for each in FUNCTIONS]
QUESTION = {"role": "user", "content": "What is it like in Oslo?"}

_RESPONSE_EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def hermes(name, **arguments):
    return (
        f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"
    )


class Said(NamedTuple):
    """One reply, in terms that every protocol shares."""

    reasoning: str
    text: str
    calls: list
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int


async def respond(client, stream, **request):
    """Returns a response, having held it and its events to the SDK's types and to each other."""
    if not stream:
        response = await client.responses.create(**request)
        Response.model_validate(response.to_dict(warnings=False))
        return response
    events = [event async for event in await client.responses.create(stream=True, **request)]
    for event in events:
        _RESPONSE_EVENT.validate_python(event.to_dict(warnings=False))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response = events[-1].response
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{response.status}")
    assert [event.item for event in events if event.type == "response.output_item.done"] == response.output
    for item in response.output:
        own = [event for event in events if getattr(event, "item_id", None) == item.id]
        if item.type != "tool_search_call":
            whole = item.content[0].text if item.type in ("message", "reasoning") else _payload(item)
            assert "".join(event.delta for event in own if event.type.endswith(".delta")) == whole
    return response


def _payload(call):
    return call.input if call.type == "custom_tool_call" else call.arguments


async def message(client, stream, **request):
    """Returns a message. A streamed one is put together by the SDK's own helper."""
    request = {"max_tokens": 4096} | request
    if stream:
        async with client.messages.stream(**request) as events:
            reply = await events.get_final_message()
    else:
        reply = await client.messages.create(**request)
    return anthropic.types.Message.model_validate(reply.to_dict(warnings=False))


async def chat_loop(url, key, model, system, stream):
    messages = [{"role": "system", "content": system}, QUESTION]
    request = {"model": model, "tools": [{"type": "function", "function": each} for each in FUNCTIONS]}
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0) as client:
        while True:
            completions = client.chat.completions
            if stream:
                state = openai.lib.streaming.chat.ChatCompletionStreamState()
                options = {"stream": True, "stream_options": {"include_usage": True}}
                async for chunk in await completions.create(messages=messages, **request, **options):
                    state.handle_chunk(chunk)
                reply = state.get_final_completion()
            else:
                reply = await completions.create(messages=messages, **request)
            said, usage = reply.choices[0].message, reply.usage
            calls = said.tool_calls or []
            yield Said(
                getattr(said, "reasoning_content", ""),
                said.content or "",
                [(call.function.name, json.loads(call.function.arguments)) for call in calls],
                *(usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, usage.completion_tokens),
            )
            if not calls:
                return
            messages.append(said.model_dump(warnings=False))
            messages += [{"role": "tool", "tool_call_id": each.id, "content": "sunny"} for each in calls]


async def responses_loop(url, key, model, system, stream):
    items, request = [QUESTION], {"model": model, "instructions": system, "tools": RESPONSE_TOOLS}
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0) as client:
        while True:
            reply = await respond(client, stream, input=items, reasoning={"effort": "high"}, **request)
            calls, usage = [item for item in reply.output if item.type == "function_call"], reply.usage
            yield Said(
                "".join(item.content[0].text for item in reply.output if item.type == "reasoning"),
                reply.output_text,
                [(call.name, json.loads(call.arguments)) for call in calls],
                *(usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens),
            )
            if not calls:
                return
            items += reply.output
            items += [
                {"type": "function_call_output", "call_id": each.call_id, "output": "sunny"} for each in calls
            ]
            items.append({"role": "developer", "content": f"Reminder {len(items)}"})


async def messages_loop(url, key, model, system, stream):
    """It sets both of Claude Code's traps: a billing header that changes, and a reminder in each turn."""
    messages, request = [QUESTION], {"model": model, "tools": MESSAGE_TOOLS, "thinking": {"type": "adaptive"}}
    async with anthropic.AsyncAnthropic(base_url=url, api_key=key, max_retries=0) as client:
        while True:
            messages.append({"role": "system", "content": f"Reminder {len(messages)}"})
            header = f"x-anthropic-billing-header: cch={len(messages)};"
            blocks = [{"type": "text", "text": text} for text in (header, system)]
            reply = await message(client, stream, system=blocks, messages=messages, **request)
            calls, usage = [block for block in reply.content if block.type == "tool_use"], reply.usage
            assert reply.stop_reason == ("tool_use" if calls else "end_turn")
            cached = usage.cache_read_input_tokens
            yield Said(
                "".join(block.thinking for block in reply.content if block.type == "thinking"),
                "".join(block.text for block in reply.content if block.type == "text"),
                [(call.name, call.input) for call in calls],
                *(usage.input_tokens + cached, cached, usage.output_tokens),
            )
            if not calls:
                return
            results = [{"type": "tool_result", "tool_use_id": each.id, "content": "sunny"} for each in calls]
            messages += [
                {"role": "assistant", "content": reply.content},
                {"role": "user", "content": results},
            ]


LOOPS = {"chat": chat_loop, "responses": responses_loop, "messages": messages_loop}


async def main(protocol, form, *arguments):
    print(json.dumps([said async for said in LOOPS[protocol](*arguments, form == "streamed")]))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
