"""Requests that are nearly right get further than random ones. None may end in a server error."""

import json
import random

import pytest

from tests.router import models

TEXTS = [
    "",
    " ",
    "hi",
    "\n\n",
    "\0",
    "안녕 🙂",
    "</think>",
    "<tool_call>",
    '"',
    "{{ x }}",
    "\ufdd0",
    '{"a": 1}',
]
SCHEMAS = [
    {},
    {"type": "object"},
    {"type": "object", "properties": {"a": {"type": "integer"}, '"': {"enum": TEXTS}}, "required": ["a"]},
    {"type": "object", "properties": {"a": True, "b": {"type": ["string", "null"]}, "c": {"$ref": "#"}}},
    {"type": "object", "properties": [], "required": 7},
    {"type": "object", "properties": {"a": None, "b": {"type": {}}, "c": {"anyOf": 1}}, "required": [[]]},
    {"type": "array", "items": {"const": 10**30}},
    {"$ref": 5},
]


def request(draw):
    def some(make, least=0):
        return [make() for _ in range(draw.randint(least, 2))]

    def text():
        return draw.choice(TEXTS)

    def maybe(share, **fields):
        return {name: value for name, value in fields.items() if draw.random() < share}

    def turns():
        content = draw.choice([text(), some(lambda: {"type": "text", "text": text()})])
        role = draw.choice(["user", "user", "system", "assistant", "calls"])
        if role != "calls":
            return [{"role": role, "content": content} | maybe(0.2, name=text())]
        function = {
            "name": draw.choice(["f", text()]),
            "arguments": draw.choice([text(), "[1]", {"a": [None]}]),
        }
        call = {"role": "assistant", "tool_calls": [{"id": "1", "function": function}]}
        result = {"role": "tool", "tool_call_id": draw.choice("1112"), "content": content}
        return [call | maybe(0.5, content=content, reasoning_content=text()), result]

    def tool(name):
        details = maybe(0.7, parameters=draw.choice(SCHEMAS), description=text(), strict=draw.random() < 0.5)
        return {"type": "function", "function": {"name": name} | details}

    body = {"messages": [turn for each in some(turns, least=1) for turn in each], "max_tokens": 60}
    if draw.random() < 0.6:
        choice = draw.choice(["auto", "none", "required", {"type": "function", "function": {"name": "f"}}])
        body |= {"tools": [tool("f"), tool("g")], "tool_choice": choice} | maybe(
            0.3, parallel_tool_calls=False
        )
    schema = {"type": "json_schema", "json_schema": {"schema": draw.choice(SCHEMAS)}}
    options = {"stream": True, "n": 2, "stop": text(), "logprobs": True, "response_format": schema}
    return body | maybe(0.25, reasoning_effort=draw.choice(["none", "low"]), **options)


@pytest.mark.parametrize("family", ["smollm2", "deepseek_v41", "glm_moe_dsa", "kimi_k3"])
async def test_odd_chats_and_odd_replies_cause_no_server_error(rig, family):
    model = models.smollm2() if family == "smollm2" else models.tiny(family)
    worker = await rig.add("colocated", model=model, max_context=8192, pool_tokens=8192)
    worker.group, draw, served = 7, random.Random(family), 0
    markers = list(model.oracle.get_added_vocab().values())
    for _ in range(150):
        pieces = [
            [draw.choice(markers)] if draw.random() < 0.4 else model.encode(draw.choice(TEXTS))
            for _ in range(9)
        ]
        worker.script = [token for piece in pieces for token in piece] + [model.eos]
        body = request(draw)
        async with rig.http.post("/v1/chat/completions", json=body) as response:
            reply = await response.text()
        assert response.status in (200, 400), json.dumps(body)
        assert "server_error" not in reply, json.dumps(body)
        served += response.status == 200
    assert 40 < served < 150
