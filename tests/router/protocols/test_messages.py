"""The Messages API, through the official client."""

import asyncio

import anthropic
import pydantic
import pytest

from tests.router import models
from tests.router.agents import FUNCTIONS, MESSAGE_TOOLS, QUESTION, hermes, message
from tests.router.rig import HELLO, NAME, TEXT

THOUGHTFUL = "<think>\nLet me é\n</think>\n\nYes."
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
CALL = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "weather", "input": {}}]}


class Answer(pydantic.BaseModel):
    ok: bool


async def connect(rig, key="key"):
    return await rig.enter_async_context(
        anthropic.AsyncAnthropic(base_url=rig.url, api_key=key, max_retries=0)
    )


@pytest.fixture
async def client(rig):
    return await connect(rig)


async def qwen(rig, text=TEXT, **options):
    return await rig.add("colocated", model=models.tiny("qwen3"), text=text, max_context=4096, **options)


def last_prompt(worker):
    return worker.model.oracle.decode(worker.attempts[-1].request.prompt)


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def result(content, **more):
    return {"type": "tool_result", "tool_use_id": "c", "content": content} | more


async def test_a_request_is_its_chat_completion_to_a_worker_and_is_counted_so(rig, client):
    worker = await qwen(rig)
    sampling = {"seed": 3, "top_k": 5, "temperature": 0.5}
    await rig.chat(
        [{"role": "system", "content": "Be good."}, QUESTION],
        tools=[{"type": "function", "function": each} for each in FUNCTIONS],
        tool_choice="required",
        parallel_tool_calls=False,
        reasoning_effort="none",
        max_tokens=7,
        extra_body=sampling,
    )
    request = {
        "model": NAME,
        "system": "x-anthropic-billing-header: cch=1;\nBe good.",
        "messages": [
            user({"type": "text", "text": QUESTION["content"], "cache_control": {"type": "ephemeral"}})
        ],
        "tools": MESSAGE_TOOLS,
        "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
    }
    edits = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
    await client.beta.messages.create(
        max_tokens=7, context_management=edits, extra_body=sampling | {"next_years_field": 1}, **request
    )
    names = ("prompt", "sampling", "max_tokens", "grammar")
    chat, own = ([getattr(each.request, name) for name in names] for each in worker.attempts)
    assert own == chat
    assert (await client.messages.count_tokens(**request)).input_tokens == len(chat[0])
    assert (
        await client.messages.count_tokens(model=NAME, messages=[user({"type": "text", "text": "a" * 5000})])
    ).input_tokens > 5000


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("display", "shown"), [("summarized", "Let me é"), ("omitted", "")])
async def test_thinking_returns_to_the_model_even_if_it_is_not_shown(rig, client, stream, display, shown):
    worker = await qwen(rig, THOUGHTFUL)
    request = {"model": NAME, "thinking": {"type": "adaptive", "display": display}}
    reply = await message(client, stream, messages=HELLO, **request)
    assert (reply.content[0].thinking, reply.content[1].text) == (shown, "Yes.")

    later = {"role": "system", "content": "Go on."}
    await message(
        client, stream, messages=[*HELLO, {"role": "assistant", "content": reply.content}, later], **request
    )
    assert THOUGHTFUL in last_prompt(worker)


@pytest.mark.parametrize(
    ("family", "script", "thinking"),
    [
        ("deepseek_r1_distill", "hm\n</think>\n\nYes.", {}),
        ("llama", "Yes.", {"thinking": {"type": "adaptive"}}),
    ],
)
async def test_a_model_without_a_switch_answers_whatever_is_asked(rig, client, family, script, thinking):
    await rig.add("colocated", model=models.tiny(family), text=script)
    reply = await message(
        client, True, model=NAME, messages=HELLO, output_config={"effort": "high"}, **thinking
    )
    assert [block.text for block in reply.content] == ["Yes."]


@pytest.mark.parametrize("stream", [False, True])
async def test_the_stop_reason_says_what_ended_the_reply(rig, client, stream):
    worker = await rig.add("colocated")
    for fields, ending in [
        ({}, ("end_turn", None)),
        ({"stop_sequences": ["dog", "brown"]}, ("stop_sequence", "brown")),
        ({"max_tokens": 2}, ("max_tokens", None)),
        ({"max_tokens": 0}, ("max_tokens", None)),
        ({"max_tokens": 20_000, "extra_body": {"ignore_eos": True}}, ("model_context_window_exceeded", None)),
    ]:
        reply = await message(client, stream, model=NAME, messages=HELLO, **fields)
        assert (reply.stop_reason, reply.stop_sequence) == ending
    assert reply.usage.input_tokens + reply.usage.output_tokens == worker.max_context


async def test_a_last_message_of_the_assistant_is_continued(rig, client):
    worker = await qwen(rig, " two")
    reply = await message(
        client, False, model=NAME, messages=[*HELLO, {"role": "assistant", "content": "One,"}]
    )
    assert (last_prompt(worker).endswith("One,"), reply.content[0].text) == (True, " two")


async def test_a_budget_ends_the_thinking(rig, client):
    await qwen(rig, f"<think>{'a' * 99}")
    thinking = {"type": "enabled", "budget_tokens": 8}
    reply = await message(client, True, model=NAME, messages=HELLO, thinking=thinking)
    assert [block.type for block in reply.content] == ["thinking", "text"]
    assert 6 <= len(reply.content[0].thinking) <= 8


async def test_structured_output_and_a_named_tool_become_grammars(rig, client):
    worker = await qwen(rig, '{"ok": true}')
    reply = await client.messages.parse(model=NAME, max_tokens=99, messages=HELLO, output_format=Answer)
    assert (reply.parsed_output, "boolean" in worker.attempts[0].request.grammar) == (Answer(ok=True), True)

    worker.script = worker.model.encode(hermes("clock", city="Oslo"))
    choice = {"type": "tool", "name": "clock"}
    reply = await message(
        client, False, model=NAME, messages=HELLO, tools=MESSAGE_TOOLS, tool_choice=choice, max_tokens=40
    )
    assert (reply.stop_reason, reply.content[0].input) == ("max_tokens", {})
    assert "weather" not in worker.attempts[1].request.grammar


async def test_every_kind_of_text_block_reaches_the_prompt(rig, client):
    worker = await qwen(rig)
    document = {
        "type": "document",
        "title": "T1",
        "source": {"type": "text", "media_type": "text/plain", "data": "T2"},
    }
    found = {
        "type": "search_result",
        "source": "T4",
        "title": "T3",
        "content": [{"type": "text", "text": "T5"}],
    }
    added = {
        "type": "tool_addition",
        "tool": {"type": "tool_definition", "definition": {"name": "T7", "input_schema": {}}},
    }
    messages = [
        *HELLO,
        {"role": "system", "content": "cleared", "clear_at": "next_user_message"},
        CALL,
        user({"type": "text", "text": "T6"}, result([document, found], is_error=True)),
        {"role": "system", "content": [added]},
    ]
    await message(client, False, model=NAME, messages=messages, tools=MESSAGE_TOOLS)
    prompt = last_prompt(worker)
    places = [prompt.index(text) for text in ("The call failed", *(f"T{number}" for number in range(1, 8)))]
    assert (places, "cleared" in prompt) == (sorted(places), False)


REFUSALS = [
    ({"messages": [user(IMAGE)]}, "only text"),
    ({"messages": [*HELLO, CALL, user(result([IMAGE]))]}, "only text"),
    ({"messages": [user(result("a"))]}, "answers no earlier call"),
    ({"messages": [CALL | {"role": "user"}]}, "belongs in a message of the assistant"),
    ({"messages": [user({"type": "document", "source": {"type": "url", "url": "x"}})]}, "plain text"),
    (
        {"messages": [user({"type": "text", "text": "a" * 5000})]},
        r"prompt is too long: 50\d\d tokens > 4095 maximum",
    ),
    ({"messages": [user({"type": "text", "text": "a" * 10**6})]}, "prompt is too long"),
    ({"max_tokens": None}, "max_tokens"),
    ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
    ({"tool_choice": {"type": "tool"}}, "go together"),
    ({"output_config": {"format": {"type": "json_schema", "schema": {"not": {}}}}}, "`output_config.format`"),
    ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "compact_20260112"),
    ({"container": "c"}, "runs no code"),
    ({"stop": ["a"]}, "unknown parameter 'stop'"),
]


async def test_refusals_name_their_cause(rig, client):
    worker = await qwen(rig)
    for fields, words in REFUSALS:
        with pytest.raises(anthropic.BadRequestError, match=words) as refused:
            await message(client, False, model=NAME, messages=HELLO, extra_body=fields)
        assert refused.value.body["error"]["type"] == "invalid_request_error"
    assert worker.attempts == []


async def test_errors_from_before_the_parser_have_anthropics_shape_too(unstarted):
    rig = unstarted
    await rig.start(api_key="sesame", max_queue=1, new_request=0.01, replacement=0.01)
    client, stranger = await connect(rig, "sesame"), await connect(rig, "wrong")

    async def refusal(call):
        with pytest.raises(anthropic.APIStatusError) as refused:
            await call
        body, headers = refused.value.body, refused.value.response.headers
        assert (body["type"], body["request_id"]) == ("error", headers["request-id"])
        return refused.value.status_code, body["error"]["type"], "retry-after" in headers

    def ask(who=client, **fields):
        return message(who, False, **{"model": NAME, "messages": HELLO} | fields)

    assert await refusal(ask()) == (503, "overloaded_error", True)
    worker = await rig.add("colocated", manual=True)
    assert await refusal(ask(stranger)) == (401, "authentication_error", False)
    assert await refusal(stranger.models.list()) == (401, "authentication_error", False)
    assert await refusal(ask(model="claude")) == (404, "not_found_error", False)
    assert await refusal(client.messages.batches.list()) == (404, "not_found_error", False)
    assert await refusal(ask(system="a" * 5 * 2**20)) == (413, "request_too_large", False)
    waiting = asyncio.create_task(ask())
    attempt = await worker.next_attempt()
    assert await refusal(ask()) == (429, "rate_limit_error", True)
    attempt.finish()
    assert (await waiting).content[0].text == TEXT


async def test_a_late_error_raises_in_the_sdk(rig, client):
    worker = await qwen(rig, manual=True)
    reading = asyncio.create_task(
        client.messages.create(model=NAME, max_tokens=99, messages=HELLO, stream=True)
    )
    (attempt := await worker.next_attempt()).emit(3)
    stream = await reading
    attempt.give_back("invalid")
    with pytest.raises(anthropic.APIStatusError, match="as the test asked"):
        _ = [event async for event in stream]
