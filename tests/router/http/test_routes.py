"""The tokenizer's routes, the OpenAPI document, keys, request ids and the request log."""

import json
import logging

import jsonschema
import pytest

from pdserve_router.json_log import JsonFormatter
from tests.router import models
from tests.router.agents import MESSAGE_TOOLS, RESPONSE_TOOLS
from tests.router.protocols.test_tool_calls import SCRIPT, TOOLS
from tests.router.rig import HELLO, NAME, TEXT, eventually

CHAT = "/v1/chat/completions"


async def post(rig, path, **body):
    async with rig.http.post(path, json=body) as response:
        return response.status, await response.json()


def registered_routes(rig):
    return {(route.method, route.resource.canonical) for route in rig.router.app.router.routes()}


@pytest.mark.parametrize("load", [models.smollm2, models.pieces])
async def test_tokenize_and_detokenize_agree_with_transformers(rig, load):
    oracle = (await rig.add("colocated", model=load())).model.oracle
    for special in (True, False):
        tokens = oracle.encode(TEXT, add_special_tokens=special)
        _, reply = await post(rig, "/tokenize", model=NAME, prompt=TEXT, add_special_tokens=special)
        assert reply == {"tokens": tokens, "count": len(tokens), "max_model_len": 512, "token_strs": None}
        tokens.append(oracle.eos_token_id)
        assert await post(rig, "/detokenize", tokens=tokens) == (200, {"prompt": oracle.decode(tokens)})
    _, chat = await post(rig, "/tokenize", messages=HELLO, add_generation_prompt=True, return_token_strs=True)
    assert (chat["tokens"], len(chat["token_strs"])) == (load().chat_prompt(HELLO), chat["count"])
    assert (await post(rig, "/tokenize", prompt="a " * 600))[1]["count"] > 512
    assert (await rig.get("/tokenizer_info"))[1]["eos_token"] == oracle.eos_token


async def test_the_tokenizer_s_routes_name_a_bad_field(rig):
    await rig.add("colocated")
    for path, body, field in [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "a", "messages": HELLO}, "prompt"),
        ("/tokenize", {"prompt": "a", "tools": TOOLS}, "prompt"),
        ("/tokenize", {"messages": HELLO, "add_special_tokens": True}, "add_special_tokens"),
        ("/tokenize", {"messages": HELLO, "add_generation_prompt": False}, "add_generation_prompt"),
        ("/detokenize", {"tokens": [10**6]}, "tokens"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
    ]:
        status, reply = await post(rig, path, **body)
        assert (status, reply["error"]["param"]) == (400, field)


async def test_the_openapi_document_describes_every_route_and_real_exchanges(rig):
    await rig.add("colocated", model=models.smollm2(), text=SCRIPT, max_context=2048)
    _, document = await rig.get("/openapi.json")
    paths = document["paths"]
    described = {(method.upper(), path) for path, operations in paths.items() for method in operations}
    assert described == {route for route in registered_routes(rig) if route[0] != "HEAD"}

    def is_valid(value, part):
        schema = part["content"]["application/json"]["schema"] | {"components": document["components"]}
        return jsonschema.Draft202012Validator(schema).is_valid(value)

    for path, body, status in [
        (CHAT, {"messages": HELLO, "tools": TOOLS, "logprobs": True, "top_logprobs": 1, "seed": None}, 200),
        (CHAT, {"messages": HELLO, "user": "me", "store": False, "return_token_ids": True}, 200),
        (CHAT, {"messages": HELLO, "best_of": 2}, 400),
        (CHAT, {"messages": HELLO, "tools": [{"function": {}}]}, 400),
        ("/v1/completions", {"prompt": [[1, 2], [3]], "echo": True, "logprobs": 1, "model": NAME}, 200),
        ("/v1/completions", {"prompt": 7}, 400),
        ("/v1/completions", {"prompt": "a", "temprature": 1}, 400),
        ("/v1/responses", {"input": HELLO, "tools": RESPONSE_TOOLS, "next_years_field": 1}, 200),
        ("/v1/responses", {"input": 7}, 400),
        ("/v1/messages", {"messages": HELLO, "tools": MESSAGE_TOOLS, "max_tokens": 99}, 200),
        ("/v1/messages", {"messages": HELLO}, 400),
        ("/v1/messages/count_tokens", {"messages": HELLO}, 200),
        ("/tokenize", {"prompt": "a"}, 200),
        ("/detokenize", {"tokens": [1]}, 200),
    ]:
        operation, (found, reply) = paths[path]["post"], await post(rig, path, **body)
        assert (found, is_valid(body, operation["requestBody"])) == (status, status == 200), body
        assert is_valid(reply, operation["responses"]["200" if status == 200 else "default"]), reply
    for path in ("/v1/models", "/workers", "/health", "/tokenizer_info"):
        assert is_valid((await rig.get(path))[1], paths[path]["get"]["responses"]["200"]), path


async def test_the_key_guards_every_route_but_health_and_metrics(unstarted, caplog):
    rig = unstarted
    caplog.set_level(logging.DEBUG, "pdserve")
    await rig.start(api_key="sesame")
    await rig.add("colocated")
    strays = {("GET", "/elsewhere"), ("OPTIONS", CHAT), ("POST", "/health"), ("GET", "/health/../workers")}
    for header in ["", "Bearer", "Bearer sesamex", "Basic sesame", "Bearer sésame"]:
        for method, path in registered_routes(rig) | strays:
            is_open = method != "POST" and path in ("/health", "/metrics")
            url = path.replace("{name}", NAME)
            async with rig.http.request(method, url, headers={"Authorization": header}) as response:
                assert response.status == (200 if is_open else 401), (method, path)
    assert (await rig.chat()).choices[0].message.content == TEXT
    assert "missing or wrong API key" in caplog.text
    assert "sesame" not in caplog.text


async def test_request_ids(rig):
    await rig.add("colocated")
    reply = await rig.chat()
    assert reply.id == f"chatcmpl-{reply._request_id}"
    for body in ({"messages": HELLO}, {"messages": HELLO, "stream": True}, {}):
        for given, is_kept in [("trace-7:a/b", True), ('"quoted"', False), ("x" * 129, False)]:
            async with rig.http.post(CHAT, json=body, headers={"X-Request-Id": given}) as response:
                found = response.headers["X-Request-Id"]
                assert found == given if is_kept else len(found) == 32


async def test_each_request_logs_one_record_without_its_text(rig, caplog):
    caplog.set_level(logging.INFO, "pdserve.requests")
    prefill, decode = await rig.add_pair(manual=True, model=models.smollm2(), text="a b c d e f g")
    decode.cached_tokens, decode.group = 4, 3
    private = [{"role": "user", "content": "private words"}]

    call = rig.chat(private, extra_headers={"X-Request-Id": "mine"})
    attempt = await decode.next_attempt()
    attempt.emit(1)
    attempt.give_back("prefill_lost")
    (await decode.next_attempt()).finish()
    reply = await call
    await post(rig, CHAT, messages=private, private=1)
    stream, _ = await rig.open_stream(decode)
    await stream.close()

    def records():
        return [
            json.loads(JsonFormatter().format(each)) for each in caplog.records if hasattr(each, "fields")
        ]

    async def has_three():
        return len(records()) == 3

    await eventually(has_three)
    served, refused, left = records()
    assert 0 < served.pop("first_token_seconds") <= served.pop("seconds")
    assert served.pop("time").endswith("+00:00")
    assert served == {
        "tenant": None,
        "prefix_miss": None,
        "changed_message": None,
        "level": "info",
        "message": "answered",
        "request_id": "mine",
        "id": reply.id,
        "route": CHAT,
        "status": 200,
        "error": None,
        "workers": [prefill.address.url, decode.address.url],
        "worker_names": ["prefill worker", "decode worker"],
        "choices": 1,
        "finish_reasons": {"stop": 1},
        "prompt_tokens": reply.usage.prompt_tokens,
        "completion_tokens": 8,
        "cached_tokens": 4,
        # The stand-in's figures, for two fills and four outputs of 1, 3, 3 and 1 tokens.
        "queue_seconds": 2,
        "prefill_seconds": 4,
        "transfer_seconds": 6,
        "decode_seconds": 2,
        "retractions": 2,
        "spec_steps": 3,
        "spec_accepted": 4,
        "acceptance_length": 2.333,
        "failovers": 1,
    }
    details = reply.usage.completion_tokens_details
    assert (details.speculative_steps, details.accepted_prediction_tokens) == (3, 4)
    assert (refused["status"], refused["error"], left["status"]) == (400, "unknown_parameter", 499)
    assert "private" not in str(records())


@pytest.mark.parametrize(
    ("body", "code", "message"),
    [
        ({"messages": HELLO, "temperature": "private"}, "invalid_request", "invalid request (temperature)"),
        ({"messages": HELLO, "max_tokens": 999}, "context_length_exceeded", "This model's maximum context"),
        ({"messages": HELLO, "model": "private"}, "model_not_found", "this deployment serves"),
    ],
)
async def test_a_refusal_is_logged_with_its_error(rig, caplog, body, code, message):
    caplog.set_level(logging.INFO, "pdserve.requests")
    await rig.add("colocated")
    await post(rig, CHAT, **body)
    (line,) = [JsonFormatter().format(each) for each in caplog.records if hasattr(each, "fields")]
    assert json.loads(line)["error"] == code and message in line and "private" not in line
