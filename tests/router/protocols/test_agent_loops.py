"""What holds in every protocol: the same reply, through a failover, from a prompt that only grows."""

import asyncio
import json
import random
import re
from itertools import pairwise

import pytest

from pdserve_router.protocols.anthropic.parse import parse_messages
from pdserve_router.protocols.responses.parse import parse_response
from pdserve_router.text.codec import Codec
from tests.router import models
from tests.router.agents import CITY, LOOPS, MESSAGE_TOOLS, QUESTION, RESPONSE_TOOLS, hermes, respond
from tests.router.rig import NAME
from tests.router.tool_rig import FAMILIES, TOOLS, asking, family

SCRIPTS = [
    '<think>\nA "city" 🙂\n</think>\n\nLet me see.\n'
    + f"{hermes('weather', city='서울')}\n{hermes('clock', city='é')}",
    hermes("clock", city="Oslo"),
    "It is sunny.\n100% so.",
]
EXPECTED = [
    ('A "city" 🙂', "Let me see.", [("weather", {"city": "서울"}), ("clock", {"city": "é"})]),
    ("", "", [("clock", {"city": "Oslo"})]),
    ("", "It is sunny.\n100% so.", []),
]
LARGE = {"model": models.tiny("qwen3"), "max_context": 8192, "pool_tokens": 8192}


def recite(attempt):
    """Gives the attempt the script of its turn."""
    model = LARGE["model"]
    turn = model.oracle.decode(attempt.request.prompt).count("<|im_start|>assistant") - 1
    attempt.script = [*model.encode(SCRIPTS[turn]), model.eos]
    return attempt


@pytest.mark.parametrize("protocol", LOOPS)
@pytest.mark.parametrize(("stream", "group"), [(False, 1), (True, 1), (True, 7), (True, 1000)])
async def test_a_tool_loop_reads_the_same_and_its_prompt_only_grows(rig, protocol, stream, group):
    worker = await rig.add("colocated", **LARGE)
    worker.on_attempt, worker.group, worker.cached_tokens = lambda each: recite(each).finish(), group, 32

    said = [each async for each in LOOPS[protocol](rig.url, "key", NAME, "Be good.", stream)]

    assert [each[:3] for each in said] == EXPECTED
    prompts = [attempt.request.prompt for attempt in worker.attempts]
    counts = [(len(each.request.prompt), 32, len(each.script)) for each in worker.attempts]
    assert [each[3:] for each in said] == counts
    assert all(later[: len(earlier)] == earlier for earlier, later in pairwise(prompts))
    last = worker.model.oracle.decode(prompts[-1])
    assert (last.count("sunny"), 'A "city" 🙂' in last, "billing" in last) == (3, True, False)


@pytest.mark.parametrize("protocol", LOOPS)
@pytest.mark.parametrize("cut", [12, 26, 68])  # inside a character of the reasoning, the text and a call
async def test_a_worker_killed_in_mid_stream_changes_nothing(rig, protocol, cut):
    doomed = await rig.add("colocated", manual=True, **LARGE)

    async def loop():
        return [each async for each in LOOPS[protocol](rig.url, "key", NAME, "Be good.", stream=True)]

    running = asyncio.create_task(loop())
    recite(await doomed.next_attempt()).emit(cut)
    heir = await rig.add("colocated", **LARGE)
    heir.on_attempt = lambda each: recite(each).finish()
    await doomed.kill()

    said = await running
    assert [each[:3] for each in said] == EXPECTED
    assert (len(heir.attempts[0].request.emitted), said[0].output_tokens) == (
        cut,
        len(heir.attempts[0].script),
    )


@pytest.mark.parametrize("name", ["qwen3", "glm_moe_dsa"])
async def test_broken_markup_still_makes_well_formed_streams(rig, name):
    model, draw = family(name), random.Random(name)
    worker = await rig.add("colocated", **LARGE | {"model": model.model})
    calls = asking([("weather", {"city": "é"}), ("patch", {"input": 'a"'})], content="Hi")
    whole = model.model.encode(model.reply_in_history(calls, tools=TOOLS, reasoning_effort="none"))
    tools = [*RESPONSE_TOOLS, {"type": "custom", "name": "patch"}]
    for _ in range(25):
        cuts = [sorted(draw.sample(range(len(whole)), 2)) for _ in range(2)]
        worker.script = [*whole[: cuts[0][1]], *whole[cuts[1][0] :], *whole[: cuts[0][0]], model.model.eos]
        worker.group = draw.choice([1, 5, 50])
        await respond(rig.client, True, model=NAME, input="hi", tools=tools, reasoning={"effort": "none"})
        body = {"messages": [QUESTION], "tools": MESSAGE_TOOLS, "max_tokens": 999, "stream": True}
        async with rig.http.post("/v1/messages", json=body) as response:
            lines = (await response.text()).split("\n")
        kinds = "".join(line.rpartition("_")[2] + " " for line in lines if line.startswith("event: "))
        assert re.fullmatch("start (start (delta )*stop )+delta stop ", kinds)


def messages_request(turns):
    """As Claude Code sends them, with a tool that the first turn's search has loaded."""
    late = {"name": "late", "description": "Found late", "input_schema": CITY, "defer_loading": True}
    messages = [QUESTION, {"role": "system", "content": "Reminder 0"}]
    for turn in range(1, turns):
        call = {"type": "tool_use", "id": f"c{turn}", "name": "weather", "input": {"city": "Oslo"}}
        found = [{"type": "tool_reference", "tool_name": "late"}]
        messages += [
            {"role": "assistant", "content": [call]},
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": f"c{turn}", "content": found}],
            },
            {"role": "system", "content": [{"type": "text", "text": f"Reminder {turn}"}]},
        ]
    system = [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: {turns}", "Be good.")]
    body = {"system": system, "messages": messages, "tools": MESSAGE_TOOLS + [late] * (turns > 1)}
    return parse_messages(json.dumps(body | {"max_tokens": 9, "thinking": {"type": "adaptive"}}).encode())


def responses_request(turns):
    """As Codex sends them."""
    late = {"type": "function", "name": "late", "description": "Found late", "parameters": CITY}
    items = [QUESTION, {"role": "developer", "content": "Reminder 0"}]
    for turn in range(1, turns):
        items += [
            {"type": "tool_search_call", "call_id": f"c{turn}", "arguments": {"city": "Oslo"}},
            {"role": "developer", "content": f"Reminder {turn}"},
            {"type": "tool_search_output", "call_id": f"c{turn}", "tools": [late]},
        ]
    tools = [*RESPONSE_TOOLS, {"type": "tool_search", "execution": "client", "parameters": CITY}]
    body = {"instructions": "Be good.", "input": items, "tools": tools, "reasoning": {"effort": "high"}}
    return parse_response(json.dumps(body).encode())


@pytest.mark.parametrize("request_of", [messages_request, responses_request])
@pytest.mark.parametrize("name", FAMILIES)
def test_in_every_format_reminders_and_late_tools_leave_the_prefix_alone(name, request_of):
    model = family(name)
    prepared = [model.codec.prepare_chat(request_of(turns).call.prompt, 10**6) for turns in (1, 2, 3)]
    prompts = [model.model.oracle.decode(each.tokens) for each in prepared]

    for turn, (earlier, later) in enumerate(pairwise(prompts)):
        head, reminder, opening = earlier.rpartition(f"Reminder {turn}")
        assert later.startswith(head + reminder)
        assert (bool(reminder), len(opening) < 100) == (True, True)  # only the reply's opening follows it
    assert [prompt.count("Found late") for prompt in prompts] == [0, 1, 2]
    assert "late" in [tool.name for tool in prepared[-1].layout.tools]


def test_a_template_that_refuses_a_later_system_message_gets_it_from_the_user():
    model, body = models.pieces(), {"system": "the", "max_tokens": 1}
    body["messages"] = [{"role": "user", "content": "fox"}, {"role": "system", "content": "dog"}]
    prompt = Codec(model.files).encode_chat(parse_messages(json.dumps(body).encode()).call.prompt, 512)
    assert prompt == model.chat_prompt(
        [{"role": "system", "content": "the"}, {"role": "user", "content": "fox\ndog"}]
    )
