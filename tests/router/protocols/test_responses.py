"""The Responses API, through the official client."""

import asyncio

import openai
import pydantic
import pytest

from tests.router import models
from tests.router.agents import CITY, FUNCTIONS, QUESTION, RESPONSE_TOOLS, hermes, respond
from tests.router.rig import HELLO, NAME, TEXT

PATCH = '*** "a\\b"\n+🙂'
TOOLS = [
    {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "start: A"},
    },
    {"type": "namespace", "name": "mcp__geo", "description": "About places", "tools": RESPONSE_TOOLS},
    {"type": "tool_search", "execution": "client", "parameters": CITY},
    {"type": "web_search"},
]
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
CALL = {"type": "function_call", "call_id": "c", "name": "weather", "arguments": "{}"}


class Answer(pydantic.BaseModel):
    ok: bool


async def qwen(rig, text=TEXT, **options):
    return await rig.add("colocated", model=models.tiny("qwen3"), text=text, max_context=4096, **options)


def last_prompt(worker):
    return worker.model.oracle.decode(worker.attempts[-1].request.prompt)


async def test_a_request_is_its_chat_completion_to_a_worker(rig):
    worker = await qwen(rig)
    shared = {"temperature": 0.5, "top_p": 0.75, "parallel_tool_calls": False, "tool_choice": "required"}
    shared["extra_body"] = {"seed": 3, "top_k": 5, "cache_salt": "s", "priority": 2}
    functions = [{"type": "function", "function": each} for each in FUNCTIONS]
    system = {"role": "system", "content": "Be good."}
    await rig.chat(
        [system, QUESTION], tools=functions, max_tokens=7, verbosity="low", reasoning_effort="none", **shared
    )
    await rig.client.responses.create(
        model=NAME,
        instructions=system["content"],
        input=QUESTION["content"],
        tools=RESPONSE_TOOLS,
        max_output_tokens=7,
        text={"verbosity": "low"},
        reasoning={"effort": "none", "summary": "auto"},
        include=["reasoning.encrypted_content"],
        store=True,
        **shared | {"extra_body": shared["extra_body"] | {"client_metadata": {}, "next_years_field": 1}},
    )
    names = ("prompt", "sampling", "max_tokens", "grammar", "cache_salt", "priority")
    chat, response = ([getattr(each.request, name) for name in names] for each in worker.attempts)
    assert response == chat


@pytest.mark.parametrize("stream", [False, True])
async def test_each_kind_of_tool_comes_back_as_its_own_item_and_goes_in_again(rig, stream):
    script = [
        hermes("patch", input=PATCH),
        hermes("mcp__geo__clock", city="é"),
        hermes("tool_search", city="x"),
    ]
    worker = await qwen(rig, "\n".join(script))

    reply = await respond(rig.client, stream, model=NAME, input=HELLO, tools=TOOLS)

    patch, clock, search = reply.output
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "patch", PATCH)
    assert (clock.namespace, clock.name, clock.arguments) == ("mcp__geo", "clock", '{"city": "é"}')
    assert (search.type, search.execution, search.arguments) == ("tool_search_call", "client", {"city": "x"})
    assert (last_prompt(worker).count("About places"), "web_search" in last_prompt(worker)) == (1, False)

    results = [
        {
            "type": "function_call_output",
            "call_id": clock.call_id,
            "output": [{"type": "input_text", "text": "2nd"}],
        },
        {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "1st"},
        {"type": "tool_search_output", "call_id": search.call_id, "tools": []},
    ]
    await respond(rig.client, stream, model=NAME, input=[*HELLO, *reply.output, *results], tools=TOOLS)
    prompt = last_prompt(worker)
    assert "\n".join(script) in prompt
    assert prompt.index("1st") < prompt.index("2nd") < prompt.index("No tool was found")


@pytest.mark.parametrize(
    ("choice", "callable_tools"),
    [
        ({"type": "custom", "name": "patch"}, ["patch"]),
        ({"type": "function", "name": "mcp__geo.clock"}, ["clock"]),
        ({"type": "allowed_tools", "mode": "required", "tools": [TOOLS[1]]}, ["weather", "clock"]),
    ],
)
async def test_tool_choice_decides_the_grammar(rig, choice, callable_tools):
    worker = await qwen(rig)
    await rig.client.responses.create(model=NAME, input="hi", tools=TOOLS, tool_choice=choice)
    grammar = worker.attempts[0].request.grammar
    assert [name for name in ("patch", "weather", "clock") if name in grammar] == callable_tools


async def test_the_sdks_helpers_parse_structured_output(rig):
    worker = await qwen(rig, '<think>\nhm\n</think>\n\n{"ok": true}')
    whole = await rig.client.responses.parse(model=NAME, input="hi", text_format=Answer)
    async with rig.client.responses.stream(model=NAME, input="hi", text_format=Answer) as events:
        streamed = await events.get_final_response()
    assert whole.output_parsed == streamed.output_parsed == Answer(ok=True)
    assert all("boolean" in attempt.request.grammar for attempt in worker.attempts)
    assert whole.usage.output_tokens_details.reasoning_tokens == len(
        worker.model.encode("<think>\nhm\n</think>")
    )


@pytest.mark.parametrize("stream", [False, True])
async def test_a_reply_that_is_cut_short_is_incomplete(rig, stream):
    await qwen(rig, f"Well.\n{hermes('weather', city='Oslo')}")
    reply = await respond(
        rig.client, stream, model=NAME, input="hi", tools=RESPONSE_TOOLS, max_output_tokens=48
    )
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [item.status for item in reply.output] == ["completed", "incomplete"]


async def test_an_empty_reply_has_a_message_and_a_large_limit_is_cut_to_the_context(rig):
    worker = await rig.add("colocated", text="")
    reply = await respond(
        rig.client, True, model=NAME, input="the", max_output_tokens=10**6, reasoning={"effort": "high"}
    )
    request = worker.attempts[0].request
    assert ([item.type for item in reply.output], request.max_tokens) == (
        ["message"],
        512 - len(request.prompt),
    )


REFUSALS = [
    ({"previous_response_id": "resp_1"}, "previous_response_id", "send the whole conversation"),
    ({"conversation": "c"}, "conversation", "stores no responses"),
    ({"background": True}, "background", "stores no responses"),
    ({"context_management": [{"type": "compaction"}]}, "context_management", "must compact"),
    ({"include": ["message.output_text.logprobs"]}, "include", "logprobs"),
    ({"input": [{"id": "msg_1"}]}, "input", "stores no items"),
    ({"input": [{"type": "compaction"}]}, "input", "'compaction'"),
    ({"input": []}, "input", "no message"),
    ({"input": [{"role": "user", "content": [IMAGE]}]}, "input[0].content[0]", "only text"),
    (
        {"input": [CALL, {"type": "function_call_output", "call_id": "c", "output": [IMAGE]}]},
        "input[1].output[0]",
        "only text",
    ),
    ({"input": [CALL, {"type": "function_call_output", "call_id": "d", "output": ""}]}, "input", "'d'"),
    ({"input": "fox " * 2000}, "input", "maximum context length"),
    ({"tools": [{"type": "file_search"}]}, "tools", "'file_search'"),
    ({"tools": [{"type": "function", "function": FUNCTIONS[0]}]}, "tools", "beside its `type`"),
    ({"tools": TOOLS, "tool_choice": {"type": "web_search"}}, "tool_choice", "must name a function"),
    ({"text": {"format": {"type": "json_schema", "schema": {"not": {}}}}}, "text.format", "`text.format`"),
    ({"temprature": 1}, "temprature", "unknown parameter"),
    ({"max_tokens": 1}, "max_tokens", "unknown parameter"),
    ({"messages": HELLO}, "messages", "unknown parameter"),
]


async def test_refusals_name_their_field_and_cause(rig):
    worker = await qwen(rig)
    for fields, param, words in REFUSALS:
        with pytest.raises(openai.BadRequestError, match=words) as refused:
            await rig.client.responses.create(model=NAME, input="hi", extra_body=fields)
        assert refused.value.param == param
    assert worker.attempts == []


@pytest.mark.parametrize("tokens", [0, 3])
async def test_a_late_error_raises_in_the_sdk_and_fails_the_response(unstarted, tokens):
    rig = unstarted
    await rig.start(keep_alive=0.01)
    worker = await qwen(rig, manual=True)

    async def fail(opening):
        opening = asyncio.ensure_future(opening)
        attempt = await worker.next_attempt()
        if tokens:
            attempt.emit(tokens)
        stream = await opening
        attempt.give_back("invalid")
        return stream

    with pytest.raises(openai.APIError, match="as the test asked"):
        _ = [
            event
            async for event in await fail(rig.client.responses.create(model=NAME, input="hi", stream=True))
        ]
    async with await fail(rig.http.post("/v1/responses", json={"input": "hi", "stream": True})) as response:
        events = [line[6:] for line in (await response.text()).splitlines() if line.startswith("data: ")]
    failed = openai.types.responses.ResponseFailedEvent.model_validate_json(events[-1])
    assert (failed.sequence_number, failed.response.error.code) == (len(events) - 1, "invalid_prompt")
